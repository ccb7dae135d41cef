"""JAX's checks for debugging find the faults of a step function, and none of mcjax's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mcjax as mc
from tests.small_tasks import KEY, UNIFORM, random_task
from tests.test_threads import SETTINGS

GUARDS = ["nans", "ranks", "types", "transfers", "mesh"]


@mc.struct
class Walk(mc.Env):
    """It is never seen in state 3, whose values stay NaN."""

    mistake: str = ""
    num_states, num_actions, max_steps = 4, 2, 8

    def reset(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        reward = jax.random.uniform(key)
        if self.mistake == "nans":
            reward = jnp.log(reward - 0.5)
        if self.mistake == "ranks":
            reward += (jnp.ones((2, 2)) * jnp.ones(2)).sum()
        if self.mistake == "types":
            reward += action
        return state + 1, reward, state == 1


def everything(table):
    learned = mc.train(KEY, Walk(), mc.OffPolicyControl(), num_episodes=500)
    swept = mc.sweep(
        KEY,
        lambda epsilon: (Walk(), mc.OnPolicyControl(epsilon)),
        {"epsilon": [0.1]},
        num_seeds=2,
        num_episodes=300,
    )
    log = mc.rollout(KEY, table, UNIFORM, num_episodes=100)
    algorithm = mc.ExploringStarts()
    mc.check_env(Walk())
    return [
        learned.q,
        swept.v,
        algorithm.estimates(algorithm.update(algorithm.init(table), log)[0]).q,
        mc.fit(log, mc.Prediction(UNIFORM), discount=0.9).v,
        mc.evaluate(log, UNIFORM, discount=0.9).value,
        mc.returns([1, 2, 3], 0.5),
        mc.epsilon_greedy([[1, np.nan, 0]], 0.3),
        mc.weighted_update(np.zeros(2), np.ones(2), np.ones(2), np.arange(2))[0],
        str(learned).splitlines()[2:],
    ]


@pytest.mark.parametrize("name", GUARDS)
def test_a_check_changes_no_result(name):
    table = random_task(max_steps=128)
    expected = everything(table)
    with SETTINGS[name]():
        found = everything(table)
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "message"),
    [("nans", r"\(nan\) encountered in log"), ("ranks", "rank_promotion"), ("types", "promotion")],
)
def test_a_check_finds_the_mistake_in_a_step_function(name, message):
    with SETTINGS[name](), pytest.raises(Exception, match=message):
        mc.train(KEY, Walk(name), mc.OffPolicyControl(), num_episodes=500)
