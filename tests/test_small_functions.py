"""The small public functions can be called in a student's loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mcjax as mc
from tests.compilations import no_compilation

CALLS = {
    "greedy": lambda: mc.greedy([[1, 2]]),
    "epsilon_greedy": lambda: mc.epsilon_greedy([[1, 2]], 0.1),
    "sample_average_update": lambda: mc.sample_average_update(0.0, 1, 2.0),
    "Episodes.returns": lambda: mc.Episodes.from_lists([[(0, 0, 1), (1, 0, 2)]]).returns(0.5),
    "mapped returns": lambda: jax.vmap(mc.returns, (None, 0))(np.ones(3), jnp.array([0.5, 1])),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_equal_call_compiles_nothing(name):
    CALLS[name]()
    with no_compilation():
        CALLS[name]()


@pytest.mark.parametrize("kind", [list, np.array, lambda x: jax.device_put(np.array(x))])
def test_episodes_of_other_lengths_compile_nothing(kind):
    def check(length, discount):
        ones, left = kind([1] * length), np.arange(length, 0, -1)
        expected = (1 - discount**left) / (1 - discount)
        assert_allclose(mc.returns(ones, discount), expected, rtol=1e-5)
        assert_allclose(mc.importance_ratios(ones, kind([0.5] * length)), 2.0**left, rtol=1e-4)
        for_v, for_q = mc.importance_returns(ones, ones, discount)
        assert_allclose([*for_v, *for_q], [expected, left, expected, left - 1], rtol=1e-5)

    check(3, 0.9)
    with no_compilation():
        for length in (1, 2, 17, 64):
            check(length, 1 / (1 + length))


@pytest.mark.parametrize(("length", "used"), [(4, 3), (70, 1), (128, 65), (200, 0)])
def test_rows_past_num_rows_are_not_read(length, used):
    rewards = np.where(np.arange(length) < used, 1, np.nan)
    expected = np.maximum(used - np.arange(length), 0)
    traced = jax.jit(lambda rewards, used: mc.returns(rewards, 1.0, num_rows=used))
    for found in (mc.returns(rewards, 1.0, num_rows=used), traced(rewards, used)):
        np.testing.assert_array_equal(found, expected)
    for_v, _ = mc.importance_returns(rewards, rewards, 1.0, num_rows=used)
    np.testing.assert_array_equal(for_v, [expected, expected])
