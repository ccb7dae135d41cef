"""Updates on episodes small enough to work out by hand. Steps are (state, action, reward)."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from mcjax.core.counts import Count
from mcjax.core.pytree import replace
from mcjax.estimation.importance import ESTIMATORS

NAN = np.nan
COIN = np.full((2, 2), 0.5)
LOOPING = [(0, 0, 1), (1, 0, 2), (0, 1, 4), (0, 0, 8)]


def two_states(discount=1.0):
    return mc.MDP.from_dense(np.full((2, 2, 2), 0.5), COIN, COIN[0], discount=discount)


def learn(algorithm, *batches, state=None, discount=1.0):
    state = algorithm.init(two_states(discount)) if state is None else state
    for batch in batches:
        episodes = batch if isinstance(batch, mc.Episodes) else mc.Episodes.from_lists(batch)
        state, _ = algorithm.update(state, episodes)
    return state


def estimate(algorithm, *batches, **options):
    return algorithm.estimates(learn(algorithm, *batches, **options))


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(
    ("visits", "v", "q", "counts"),
    [
        ("first", [15, 14], [[15, 12], [14, NAN]], [[1, 1], [1, 0]]),
        ("every", [35 / 3, 14], [[11.5, 12], [14, NAN]], [[2, 1], [1, 0]]),
        ("initial", [15, NAN], [[15, NAN], [NAN, NAN]], [[1, 0], [0, 0]]),
    ],
)
def test_each_visit_rule_counts_its_own_returns(visits, v, q, counts, copies):
    found = estimate(mc.Prediction(COIN, visits=visits), [LOOPING] * copies)
    assert_allclose(found.v, v, rtol=1e-6)
    assert_allclose(found.q, q, rtol=1e-6)
    assert_array_equal(found.visits.exact(), copies * np.array(counts))


def test_no_count_starts_at_one():
    found = estimate(mc.Prediction(COIN), [[(0, 0, -1)]] + [[(0, 1, -0.6)]] * 9)
    assert_allclose(found.q[0], [-1, -0.6], rtol=1e-6)
    assert np.isnan(found.q_stderr[0, 0])


def test_integer_rewards_and_discounts_give_float_returns():
    assert_array_equal(mc.returns([1, 1, 1], 0.5), [1.75, 1.5, 1])
    assert_array_equal(mc.returns([1, 1, 1], 1), [3, 2, 1])
    assert_array_equal(mc.returns([1, 2, 3], 0), [1, 2, 3])
    assert_array_equal(mc.returns([1, 1, 1], 1, ends=[False, True, True]), [2, 1, 1])


@pytest.mark.parametrize(("visits", "length"), [("first", 1), ("every", 10**6)])
def test_a_million_equal_returns_keep_their_mean(visits, length):
    zeros = np.zeros(10**6, int)
    episodes = mc.Episodes.from_arrays(np.full(10**6 // length, length), zeros, zeros, zeros + 0.1)
    found = estimate(mc.Prediction(COIN, visits=visits), episodes, discount=0)
    assert abs(found.q[0, 0] - 0.1) < 1e-7
    assert found.visits.exact()[0, 0] == 10**6


def seeded(algorithm, count):
    """A state whose pair (0, 0) has had `count` returns of 0."""
    state = learn(algorithm, [[(0, 0, 0)]])
    visits = Count.of(state.q.visits.exact() * count)
    return replace(state, q=replace(state.q, visits=visits, weight=state.q.weight * float(count)))


@pytest.mark.parametrize("count", [2**24, 2**31, 2**32 - 512, 2**40])
def test_a_full_table_still_counts_and_moves(count):
    algorithm = mc.Prediction(COIN)
    found = estimate(algorithm, *[[[(0, 0, 1)]] * 100] * 10, state=seeded(algorithm, count))
    assert found.visits.exact()[0, 0] == count + 1000
    assert_allclose(found.q[0, 0], 1000 / (count + 1000), rtol=1e-5)


def test_steps_too_small_for_float32_add_up():
    algorithm = mc.Prediction(COIN)
    state, one = seeded(algorithm, 2**31), mc.Episodes.from_lists([[(0, 0, 1001)]])
    state = replace(state, q=replace(state.q, mean=state.q.mean + 1000))
    state = jax.lax.fori_loop(0, 2**12, lambda _, state: algorithm.update(state, one)[0], state)
    moved = float(state.q.mean[0, 0]) - 1000 + float(state.q.mean_error[0, 0])
    assert_allclose(moved, 2**12 / (2**31 + 2**12), rtol=1e-3)
    assert state.q.visits.exact()[0, 0] == 2**31 + 2**12


def test_constant_steps_follow_the_order_of_the_returns():
    returns = [[(0, 0, 1)], [(0, 0, 2)], [(0, 0, 6)]]
    assert estimate(mc.Prediction.textbook(COIN, step_size=0.5), returns).q[0, 0] == 3.625
    one_by_one = estimate(mc.Prediction(COIN, step_size=0.5), *([each] for each in returns))
    assert_allclose(one_by_one.q[0, 0], 3.625, rtol=1e-6)


@pytest.mark.parametrize(
    ("step_size", "count", "initial_q", "expected"),
    [(0.5, 100, 0, 1), (0.5, 2, 0, 0.75), (0.25, 1, 9, 7), (1, 3, 9, 1), (0, 3, 9, 9)],
)
def test_constant_steps_in_a_batch_never_overshoot(step_size, count, initial_q, expected):
    algorithm = mc.Prediction(COIN, step_size=step_size, initial_q=initial_q)
    found = estimate(algorithm, [[(0, 0, 1)]] * count)
    assert_allclose([found.q[0, 0], found.v[0]], expected, rtol=1e-6)
    assert min(initial_q, 1) <= found.q[0, 0] <= max(initial_q, 1)


def test_a_step_size_schedule_reads_the_count_of_episodes():
    algorithm = mc.Prediction(COIN, step_size=mc.schedules.Power(power=1))
    found = estimate(algorithm, [[(0, 0, 1)]], [[(0, 0, 2)]], [[(0, 0, 6)]])
    assert_allclose(found.q[0, 0], 3, rtol=1e-6)


def test_the_incremental_means_match_their_definitions():
    assert mc.sample_average_update(7.0, 0, 2.0) == (2, 1)
    assert mc.sample_average_update(2.0, 3, 6.0) == (3, 4)
    assert mc.weighted_update(1.0, 1.0, 5.0, 3.0) == (4, 4)
    assert mc.weighted_update(1.0, 0.0, NAN, 0.0) == (1, 0)


@pytest.mark.parametrize(
    ("estimator", "v", "q"),
    [("ordinary", 22 / 3, 5.5), ("weighted", 3.3, 3.3), ("per_decision", 58 / 9, 29 / 6)],
)
def test_importance_sampling_weighs_v_from_the_step_and_q_from_the_next(estimator, v, q):
    target, behavior = [[1.0, 0], [0.75, 0.25]], [[0.5, 0.5], [0.25, 0.75]]
    episodes = [
        [(0, 0, 1, 0.5), (1, 0, 2, 0.25)],
        [(0, 0, 1, 0.5), (1, 1, 5, 0.75)],
        [(0, 1, 7, 0.5)],
    ]
    found = estimate(mc.OffPolicyPrediction(target, behavior, estimator=estimator), episodes)
    assert_allclose([found.v[0], *found.q[0]], [v, q, 7], rtol=1e-6)
    assert_allclose(found.v_effective_size[0], 1.2195, rtol=1e-4)


def test_the_importance_recursions_match_their_sums():
    def first(estimator):
        for_v, _ = mc.importance_returns(
            [1, -2, 3], np.log([2, 0.5, 1.5]), 0.5, estimator=estimator
        )
        return for_v.returns[0], np.exp(for_v.log_weights[0])

    assert_allclose(first("ordinary"), [1.125 / 1.5, 1.5], rtol=1e-6)
    assert_allclose(first("discounting_aware"), [1.5 / 1.625, 1.625], rtol=1e-6)
    assert_allclose(first("per_decision")[0], 2.125, rtol=1e-6)
    ratios = mc.importance_ratios([0, 1, 0.25, 0.75], [0.5] * 4)
    assert_allclose(ratios, [0, 1.5, 0.75, 1.5], rtol=1e-6)


def test_off_policy_control_improves_before_it_tests_the_action():
    state = learn(mc.OffPolicyControl.textbook(), [[(0, 0, 0, 0.5), (1, 1, 1, 0.5)]])
    assert_array_equal(state.q.mean, [[1, 0], [0, 1]])
    assert_allclose(state.q.total_weight, [[2, 0], [0, 1]], rtol=1e-6)


@pytest.mark.parametrize("length", [64, 2000])
@pytest.mark.parametrize(("wanted", "taken"), [(1, 0.25), (0.125, 0.5)])
def test_weights_neither_overflow_nor_underflow(length, wanted, taken):
    algorithm = mc.OffPolicyPrediction([[wanted, 1.0 - wanted]] * 2, [[taken, 1 - taken]] * 2)
    long = [[(0, 0, 0, taken)] * (length - 1) + [(0, 0, reward, taken)] for reward in (1, 3)]
    # The short episode's weight is of another scale altogether.
    found = estimate(algorithm, [*long, [(1, 0, 5, taken)]])
    assert_allclose(found.v, [2, 5], rtol=1e-6)
    assert_allclose(found.v_effective_size, [2, 1], rtol=1e-6)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_only_zero_weights_give_nan_but_a_true_zero_does_not(estimator):
    algorithm = mc.OffPolicyPrediction(np.eye(2), COIN, estimator=estimator)
    for discount in (1, 0.5):
        found = estimate(algorithm, [[(0, 1, 7, 0.5)], [(1, 1, 0, 0.5)]] * 2, discount=discount)
        assert_array_equal(found.v, [NAN, 0])
        assert_array_equal(found.v_effective_size, [0, 2])
        assert np.isnan(found.v_stderr[0])
