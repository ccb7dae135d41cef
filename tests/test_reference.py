"""The exact solvers on the well-known tasks.

Figures of eight digits or more come from a separate float64 dynamic program; the shorter ones
beside them are as published.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.tasks import icu_sepsis
from mcjax.envs import Blackjack, GridWorld, InfiniteVariance, from_gymnasium
from mcjax.exact import exact_values, solve
from tests import published

ONE_DECIMAL = 0.05 + 1e-9


def close_to(value):
    return pytest.approx(value, abs=1e-9)


def assert_sticks_from(env, policy, thresholds):
    sticks = np.arange(12, 22)[:, None] >= np.array(thresholds)[:, None]
    assert_array_equal(env.as_table(policy.argmax(-1)) == 0, sticks)


def printing_errors(env, values, printed):
    return np.abs(env.as_table(values.v) - printed)


@pytest.mark.parametrize(
    ("rules", "optimum", "stick_on_20"),
    [("book", -0.0431131054, -0.3501111461), ("totals", -0.0465559771, -0.3535540177)],
)
def test_blackjack_values_and_the_policy_of_figure_5_2(rules, optimum, stick_on_20):
    env = Blackjack(rules)
    best, cautious = solve(env), exact_values(env, env.stick_on(20))
    assert best.start_value == close_to(optimum)
    assert cautious.start_value == close_to(stick_on_20)
    assert env.as_table(best.v).mean() == close_to(0.0942386067)
    assert env.as_table(cautious.v).mean() == close_to(-0.2497018304)
    assert_sticks_from(env, best.policy, published.BLACKJACK_THRESHOLDS)
    stick, hit = best.q[env.state_index(12, 4, False)]
    assert stick - hit == close_to(0.0024734443)


def test_blackjack_example_5_4():
    # The book's -0.27726 is the mean of a sample.
    for env in (Blackjack(), Blackjack(start=(13, 2, True))):
        values = exact_values(env, env.stick_on(20))
        assert values.v[env.state_index(13, 2, True)] == close_to(-0.2772041918)
    assert values.start_value == close_to(-0.2772041918)


def test_a_natural_is_worth_more_than_a_drawn_21():
    env = Blackjack()
    stick = solve(env).q[:, 0]
    assert stick[env.state_index(21, 10, True, natural=True)] == close_to(12 / 13)
    assert stick[env.state_index(21, 10, True)] == close_to(0.8885756615)


@pytest.mark.parametrize(
    ("epsilon", "value", "hard", "soft"),
    [
        (0.05, -0.0581357829, [17, 13, 13, 12, 12, 12, 17, 17, 17, 16], [19, *[18] * 7, 19, 19]),
        (0.1, -0.0729440440, [17, 13, 12, 12, 12, 12, 17, 17, 17, 16], [19, *[18] * 7, 19, 19]),
        (0.2, -0.1026408932, [17, 12, 12, 12, 12, 12, 17, 17, 16, 16], [*[18] * 8, 19, 18]),
    ],
)
def test_best_epsilon_greedy_blackjack(epsilon, value, hard, soft):
    env = Blackjack()
    best = solve(env, epsilon=epsilon)
    assert best.start_value == close_to(value)
    assert_sticks_from(env, best.policy, [hard, soft])


@pytest.mark.parametrize(("penalty", "discount"), published.ZHAO_BY_PENALTY_AND_DISCOUNT)
def test_grid_optima_of_figure_3_4(penalty, discount):
    env = GridWorld(forbidden_reward=penalty, discount=discount)
    printed = published.ZHAO_BY_PENALTY_AND_DISCOUNT[penalty, discount]
    assert printing_errors(env, solve(env), printed).max() <= ONE_DECIMAL


def test_one_improvement_solves_the_grid_of_figure_5_3():
    env = GridWorld("3x3", forbidden_reward=-1)
    first, best = exact_values(env, env.read_policy(published.ZHAO_INITIAL_POLICY)), solve(env)
    assert_allclose(first.q[0], [-10, 7.29, 7.29, -10, -9])
    assert_allclose(env.as_table(best.v), [[7.29, 8.1, 8], [8.1, 9, 10], [9, 10, 10]])
    assert_allclose(exact_values(env, first.q.argmax(-1)).v, best.v)


@pytest.mark.parametrize("length", published.ZHAO_BY_EPISODE_LENGTH)
def test_grid_values_by_episode_length_of_figure_5_4(length):
    env, printed = GridWorld(), published.ZHAO_BY_EPISODE_LENGTH[length]
    assert printing_errors(env, solve(env, horizon=length), printed).max() <= ONE_DECIMAL


@pytest.mark.parametrize("epsilon", published.ZHAO_CONSISTENT_BY_EPSILON)
def test_consistent_soft_policies_of_figure_5_6(epsilon):
    env, printed = GridWorld(both_penalties=True), published.ZHAO_CONSISTENT_BY_EPSILON[epsilon]
    policy = (1 - epsilon) * env.read_policy(published.ZHAO_GREEDY_POLICY) + epsilon / 5
    assert printing_errors(env, exact_values(env, policy), printed).max() <= ONE_DECIMAL


@pytest.mark.parametrize("epsilon", published.ZHAO_OPTIMAL_BY_EPSILON)
def test_best_soft_policies_of_figure_5_7(epsilon):
    env, printed = GridWorld(both_penalties=True), published.ZHAO_OPTIMAL_BY_EPSILON[epsilon]
    best = solve(env, epsilon=epsilon)
    misses = np.argwhere(printing_errors(env, best, printed) > ONE_DECIMAL).tolist()
    # One cell is printed as -1.2, and is -1.134.
    assert misses == ([[2, 0]] if epsilon == 0.2 else [])
    arrows = published.ZHAO_POLICY_BY_EPSILON.get(epsilon, published.ZHAO_GREEDY_POLICY)
    assert_allclose((best.q * env.read_policy(arrows)).sum(-1), best.q.max(-1))


def test_the_stated_grid_rules_miss_figure_5_7():
    env, printed = GridWorld(), published.ZHAO_OPTIMAL_BY_EPSILON[0.5]
    assert printing_errors(env, solve(env, epsilon=0.5), printed).max() == close_to(1.4331684652)


def test_infinite_variance_values():
    env = InfiniteVariance()
    assert_allclose(exact_values(env, env.target_policy).q, [[1, 0]])
    assert_array_equal(solve(env).policy, env.target_policy)
    # v = (0.1 + 0.9 v) / 2
    assert exact_values(env, env.behavior_policy).start_value == close_to(1 / 11)


@pytest.mark.parametrize(
    ("name", "discount", "optimum"),
    [
        ("FrozenLake-v1", 1, 14 / 17),
        ("FrozenLake-v1", 0.99, 0.5420259320),
        ("FrozenLake8x8-v1", 1, 1),
        ("FrozenLake8x8-v1", 0.99, 0.4146403618),
        ("Taxi-v4", 1, 7.93),
        ("Taxi-v4", 0.99, 6.3274643149),
        ("CliffWalking-v1", 1, -13),
        ("CliffWalking-v1", 0.99, -12.2478977001),
        ("CliffWalking-v1", 0.9, -(1 - 0.9**13) / 0.1),
        ("CliffWalkingSlippery-v1", 1, -64.7091759100),
        ("CliffWalkingSlippery-v1", 0.99, -46.3526721817),
    ],
)
def test_gymnasium_optima_are_earned(name, discount, optimum):
    env = from_gymnasium(name, discount=discount)
    best = solve(env)
    assert best.start_value == close_to(optimum)
    assert exact_values(env, best.policy, horizon=10**9).start_value == close_to(optimum)


@pytest.mark.parametrize(
    ("name", "limit", "optimum", "discounted_policy"),
    [
        ("FrozenLake-v1", 100, 0.7441902878, 0.7401648978),
        ("FrozenLake8x8-v1", 200, 0.9132201502, 0.8629553800),
        ("Taxi-v4", 200, 7.93, 7.93),
    ],
)
def test_gymnasium_optima_within_the_time_limit(name, limit, optimum, discounted_policy):
    env, policy = from_gymnasium(name), solve(from_gymnasium(name, discount=0.99)).policy
    assert solve(env, horizon=limit).start_value == close_to(optimum)
    assert exact_values(env, policy, horizon=limit).start_value == close_to(discounted_policy)


def test_a_time_limit_lowers_the_value_of_the_best_frozen_lake_policy():
    env, policy = from_gymnasium("FrozenLake-v1"), [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
    assert exact_values(env, policy).start_value == close_to(14 / 17)
    assert exact_values(env, policy, horizon=100).start_value == close_to(0.7401648978)


def test_a_greedy_policy_can_be_worthless_on_the_large_frozen_lake():
    env = from_gymnasium("FrozenLake8x8-v1")
    assert exact_values(env, solve(env).q.round(9).argmax(-1)).start_value == 0


def test_icu_sepsis_survival():
    # Choudhary, Gupta and Thomas (2024) give 0.78, 0.78 and 0.88.
    env, clinicians = icu_sepsis()
    results = (
        exact_values(env, np.full((716, 25), 1 / 25)),
        exact_values(env, clinicians),
        solve(env),
    )
    survival = [result.start_value for result in results]
    assert_allclose(survival, [0.780071, 0.781845, 0.875142], atol=1e-6)
