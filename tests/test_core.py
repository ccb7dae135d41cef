"""Policies, schedules, exact counts, random draws and tables."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from mcjax.core import draws
from mcjax.core.counts import Count
from mcjax.core.schedules import as_schedule, value_at
from mcjax.estimation.table import Table


def test_importing_starts_no_backend_and_changes_no_setting():
    program = """
import jax
from jax._src import xla_bridge
settings = dict(jax.config.values)
import mcjax
assert not xla_bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in settings.items())
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_tied_actions_share_the_greedy_probability():
    assert_allclose(mc.epsilon_greedy([[1, 1, 0, 0]], 0.2), [[0.45, 0.45, 0.05, 0.05]], rtol=1e-6)


def test_illegal_actions_get_nothing_even_when_they_look_best():
    policy = mc.epsilon_greedy([[-1, -2, 0]], 0.3, action_mask=[[True, True, False]])
    assert_allclose(policy, [[0.85, 0.15, 0]], rtol=1e-6)


def test_an_untried_action_is_greedy_only_where_all_are():
    assert_array_equal(mc.greedy([[np.nan, -5], [np.nan, np.nan]]), [[0, 1], [0.5, 0.5]])


@pytest.mark.parametrize("seed", range(5))
def test_any_epsilon_greedy_policy_is_a_soft_distribution_over_legal_actions(seed):
    rng = np.random.default_rng(seed)
    q = rng.choice([-np.inf, -1, 0, 0, 2, np.nan], (200, 4))
    legal, epsilon = rng.random(q.shape) < 0.7, rng.random()
    policy, some = np.asarray(mc.epsilon_greedy(q, epsilon, action_mask=legal)), legal.any(-1)
    assert_allclose(policy.sum(-1), 1, rtol=1e-6)
    assert not policy[some][~legal[some]].any()
    assert (policy * legal.sum(-1, keepdims=True))[legal].min() >= epsilon - 1e-6


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (0.25, [0.25, 0.25, 0.25]),
        (mc.schedules.Linear(1, 0.2, 200), [1, 0.6, 0.2]),
        (mc.schedules.Exponential(0.8, 50, floor=0.1), [0.8, 0.2, 0.1]),
        (mc.schedules.Power(scale=100 / 3, floor=0.01), [1, 0.5, 0.01]),
        (optax.linear_schedule(1, 0.2, 200), [1, 0.6, 0.2]),
        (optax.cosine_decay_schedule(1, 200), [1, 0.5, 0]),
        (optax.piecewise_constant_schedule(1, {50: 0.5, 500: 0.5}), [1, 0.5, 0.25]),
        (lambda count: 1 - count / 200, [1, 0.5, np.nan]),
    ],
)
def test_a_schedule_gives_its_values_also_past_2_to_the_32(schedule, expected):
    at = jax.jit(jax.vmap(value_at, (None, 0)))
    values = at(as_schedule("epsilon", schedule), Count.of([0, 100, 2**33]))
    assert_allclose(values, expected, atol=1e-6)


def test_counts_add_and_subtract_exactly():
    rng = np.random.default_rng(0)
    edges = [0, 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32]
    first, second = rng.choice([*edges, *(2 ** rng.uniform(0, 60, 20)).astype(np.int64)], (2, 2000))
    total = Count.of(first) + Count.of(second)
    assert_array_equal(total.exact(), first + second)
    assert_array_equal(Count.of(first).until(total), np.minimum(second, 2**31 - 1))
    assert_allclose(total.approximate(), first + second, rtol=2e-7)


def test_a_bounded_draw_is_the_high_half_of_the_product():
    rng = np.random.default_rng(0)
    bits, bounds = rng.integers(0, 2**32, 5000), (2 ** rng.uniform(0, 31, 5000)).astype(np.int64)
    bits[:50] = 2**32 - 1
    drawn = draws.below(jnp.asarray(bits.astype(np.uint32)), bounds.astype(np.uint32))
    assert_array_equal(drawn, bits * bounds >> 32)


@jax.jit
def merge_in_turn(values, log_weights):
    def add(table, new):
        return table.merge(Table.empty(()).with_return(*new)), None

    return jax.lax.scan(add, Table.empty(()), (values, log_weights))[0]


@pytest.mark.parametrize(("centre", "log_scale"), [(0, 0), (1000, 0), (0, 500), (1000, -500)])
def test_tables_merge_to_the_weighted_mean_in_any_order(centre, log_scale):
    rng = np.random.default_rng(centre)
    values, logs = np.float32(rng.normal([[centre], [log_scale]], 1, (2, 1000))).astype(float)
    weights = np.exp(logs - log_scale)
    weights /= weights.sum()
    mean, square = weights @ values, weights @ weights
    stderr = np.sqrt(((weights * (values - mean)) ** 2).sum() / (1 - square))
    for halves in (rng.permutation(1000).reshape(2, -1), np.argsort(logs).reshape(2, -1)):
        table = Table.merge(*(merge_in_turn(values[half], logs[half]) for half in halves))
        assert_allclose(table.estimate, mean, rtol=1e-7, atol=1e-6)
        assert_allclose([table.stderr, table.effective_size], [stderr, 1 / square], rtol=1e-4)
