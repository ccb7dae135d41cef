"""Very large or unusual input works, or is refused by name before any work."""

from typing import Any

import jax
import numpy as np
import pytest

import mcjax as mc
from mcjax.sweeps.grid import position, read_grid
from tests.small_tasks import random_task
from tests.test_bad_input import rollout, sized, train

# The least that JAX's integers cannot hold.
TOO_LARGE = 2**63 if jax.config.jax_enable_x64 else 2**31

REFUSALS = {
    "num_episodes is 10,000,.*above the limit": lambda: train(num_episodes=10**400),
    "episodes_per_pair is .* above the limit": lambda: train(mc.MCBasic(TOO_LARGE)),
    "stop.rounds is .* bits": lambda: train(stop=mc.stop.QChange(0.1, TOO_LARGE)),
    r"epsilon is 1e\+23": lambda: mc.OnPolicyControl(10**23),
    "episodes holds a number too large": lambda: mc.schedules.Linear(1, 0, 10**400),
    "num_actions is 17,179,869,184": lambda: mc.check_env(sized(num_states=2**33)),
    "num_actions is 2,147,483,648": lambda: train(env=sized(num_states=np.int32(2**30))),
    "max_steps is .* bits": lambda: rollout(env=sized(max_steps=TOO_LARGE)),
    "horizon is .* above the limit": lambda: mc.solve(random_task(), horizon=10**23),
    "2,147,483,648 states x 1 actions": lambda: mc.evaluate(
        mc.Episodes.from_lists([[(2**31 - 1, 0, 1, 0.5)]]), lambda state: 0
    ),
    "overflows int32": lambda: mc.sample_average_update(0.0, np.int32(2**31 - 1), 1.0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_is_too_large_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()


def test_the_largest_batch_can_be_traced():
    jax.eval_shape(lambda: train(mc.OnPolicyControl(), batch_size=2**30))


def test_large_whole_numbers_serve_as_floats():
    assert mc.schedules.Linear(1, 0, 10**23).episodes == 1e23
    assert mc.sample_average_update(0, 1, np.int64(2**33))[0] == 2.0**32


@pytest.mark.parametrize("dtype", ["M8[D]", "M8[ns]", "m8[s]", complex, bytes])
def test_an_axis_of_any_numpy_type_has_labels_that_can_be_saved(dtype):
    values = np.array([1, 2]).astype(dtype)
    axes, settings = read_grid({"x": values}, lambda x: None)
    assert [type(label) for label in axes["x"]] == [str, str]
    assert type(settings[1]["x"]) is values.dtype.type and position(axes, "x", values[1]) == 1


@mc.struct
class Memory:
    q: Any
    rule: Any = mc.static()


@mc.struct
class KeepsAFunction(mc.Algorithm):
    def init(self, env):
        return Memory(np.zeros((env.num_states, env.num_actions)), abs)

    def behavior(self, state):
        return mc.greedy(state.q)

    def update(self, state, episodes):
        return state, episodes.metrics

    def estimates(self, state):
        return mc.Estimates(state.q)


def test_a_state_that_cannot_be_saved_is_refused_before_the_run(tmp_path):
    with pytest.raises(TypeError, match=r"state\.rule .* cannot be saved"):
        train(KeepsAFunction(), num_episodes=10**15, checkpoint=tmp_path)
