"""A step function's keys are distinct and independent of the action, and rare draws are fair."""

import jax
import jax.numpy as jnp
import numpy as np

import mcjax as mc
from mcjax.sampling.actor import Actor, Transitions
from tests.sampling_error import assert_frequencies
from tests.small_tasks import KEY


@mc.struct
class Coin(mc.Env):
    num_states: int = 1
    num_actions: int = 1000
    max_steps = 1

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return 0, jax.random.bernoulli(key).astype(float), True


@mc.struct
class TwoWords(Coin):
    """Two steps, each of which pays 24 bits of the draw from the first step's key."""

    num_states: int = 2
    num_actions: int = 2
    max_steps = 2

    def reset(self, key):
        return 0, jnp.uint32(0)

    def observe(self, state):
        return state[0]

    def step(self, key, state, action):
        first, second = jax.random.bits(key, (2,), jnp.uint32) >> 8
        return (1, second), jnp.where(state[0], state[1], first).astype(float), state[0] == 1


def test_keys_do_not_repeat_as_keys_of_32_bits_would():
    # Those would give 128 repeats among 2^20, and draws of 48 bits give 0.002.
    episodes = mc.rollout(KEY, TwoWords(), np.full((2, 2), 0.5), num_episodes=2**20)
    draws = episodes.steps().rewards.astype(np.int64).reshape(-1, 2) @ [2**24, 1]
    assert len(draws) - len(np.unique(draws)) <= 1


def test_a_step_has_the_same_draws_whichever_action_is_taken_and_others_under_another_seed():
    def draws(key, policy):
        return mc.rollout(key, TwoWords(), policy, num_episodes=2**20).steps()

    steps = draws(KEY, np.full((2, 2), [0.999, 0.001]))
    rare = steps.rewards[::2][steps.actions[::2] == 1].astype(int)
    assert_frequencies(np.bincount(rare >> 21, minlength=8), np.full(8, 1 / 8))
    assert (steps.rewards == draws(KEY, [0, 0]).rewards).all()
    assert (steps.rewards == draws(jax.random.key(1), [0, 0]).rewards).mean() < 1e-4


def test_intervals_cover_a_fair_coin_after_each_of_many_actions():
    result = mc.train(KEY, Coin(), mc.Prediction(np.full((1, 1000), 0.001)), num_episodes=2**23)
    covered = (np.abs(result.q - 0.5) < 1.96 * result.q_stderr).sum()
    assert_frequencies([covered, 1000 - covered], [0.95, 0.05])


def test_a_rare_action_is_weighed_by_the_share_of_draws_that_choose_it():
    for common in (0, 500, 999):
        policy = np.full((1, 1000), 1e-7)
        policy[0, common] = 1 - 999e-7
        actor = Actor(Coin(), mc.Behavior(policy))
        first_draws = np.append(np.asarray(actor._thresholds, np.int64), 2**31)
        shares, zeros = np.diff(first_draws) / 2**31, jnp.zeros(1000, jnp.int32)
        for draws in (first_draws[:-1], first_draws[1:] - 1):
            assert (actor._choose(jnp.uint32(2 * draws), zeros) == np.arange(1000)).all()
        recorded = actor.probability(Transitions(zeros, jnp.arange(1000), zeros, zeros, zeros))
        np.testing.assert_allclose(recorded, shares, rtol=1e-5)
        np.testing.assert_allclose(shares, policy[0], rtol=0.01)
