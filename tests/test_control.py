"""Control reaches the answers of the books and of the exact solvers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from benchmarks.tasks import Stepped
from tests import published
from tests.sampling_error import assert_within_error
from tests.small_tasks import (
    KEY,
    SHAPE,
    always,
    listed_task,
    random_mask,
    random_task,
    stay_or_leave,
)

DEFAULTS = [mc.ExploringStarts(), mc.OnPolicyControl(), mc.OffPolicyControl(), mc.MCBasic()]
each_algorithm = pytest.mark.parametrize("algorithm", DEFAULTS, ids=lambda a: type(a).__name__)


def loss(env, result):
    return mc.solve(env).start_value - mc.exact_values(env, result.policy).start_value


def test_exploring_starts_solves_blackjack():
    env = mc.envs.Blackjack()
    result = mc.train(KEY, env, mc.ExploringStarts(), num_episodes=2**25)
    print(f"loss {loss(env, result):.3g}")
    assert loss(env, result) < 0.001


@pytest.mark.parametrize("length", published.ZHAO_BY_EPISODE_LENGTH)
def test_mc_basic_reproduces_zhaos_values_for_each_episode_length(length):
    env = mc.envs.GridWorld(max_steps=length)
    algorithm = mc.MCBasic.textbook(initial_policy=np.full(25, env.action_index("stay")))
    result = mc.train(KEY, env, algorithm, num_episodes=125 * 40)
    assert_allclose(env.as_table(result.v), published.ZHAO_BY_EPISODE_LENGTH[length], atol=0.051)


@each_algorithm
def test_control_finds_the_best_legal_actions_of_random_tasks(algorithm):
    for seed in range(3):
        env = random_task(seed, action_mask=random_mask(seed))
        result = mc.train(KEY, env, algorithm, num_episodes=2**17)
        # Confusing two actions costs no more than the error in telling them apart.
        assert loss(env, result) < 0.05
        assert not result.visits[~env.action_mask].any()
        assert_allclose(result.policy, mc.greedy(result.q, action_mask=env.action_mask))
        assert_allclose(result.v, np.nanmax(result.q, -1), rtol=1e-6)


def test_exploring_starts_works_through_a_step_function():
    env = random_task(action_mask=random_mask(0))
    result = mc.train(KEY, Stepped.like(env), mc.ExploringStarts(), num_episodes=2**17)
    assert_array_equal(result.visits > 0, env.action_mask)
    assert loss(env, result) < 0.05


@each_algorithm
def test_control_leaves_a_loop_that_never_ends(algorithm):
    result = mc.train(KEY, stay_or_leave(), algorithm, num_episodes=4096)
    assert_array_equal(result.policy[0], [0, 1, 0])
    assert_allclose(result.v[:2], [-1, 0], atol=1e-6)


def test_a_soft_policy_earns_less_than_the_greedy_one_that_is_returned():
    env = listed_task({(0, 0): [(1, 1, 1, True)], (0, 1): [(1, 1, 0, True)]})
    algorithm = mc.OnPolicyControl(0.2, warm_up=None)
    result = mc.train(KEY, env, algorithm, num_episodes=2**16)
    assert_allclose(algorithm.behavior(result.state).policy[0], [0.9, 0.1, 0], rtol=1e-6)
    assert_within_error(result.visits[0, 0] / 2**16, 0.3 / 2**8, 0.9)
    assert_allclose(mc.solve(env, epsilon=0.2).start_value, 0.9)
    assert result.v[0] == mc.exact_values(env, result.policy).start_value == 1


def test_a_fixed_epsilon_gives_the_values_of_the_best_soft_policy():
    env = random_task()
    result = mc.train(KEY, env, mc.OnPolicyControl(0.5, warm_up=None), num_episodes=2**19)
    assert_within_error(result.q, result.q_stderr, mc.solve(env, epsilon=0.5).q)


def test_off_policy_control_solves_a_corridor_that_costs_at_every_step():
    moves = np.eye(11)[np.clip(np.arange(11)[:, None] + [-1, 1], 0, 10)]
    env = mc.MDP.from_dense(moves, -np.ones((11, 2)), np.eye(11)[0], terminal=np.arange(11) == 10)
    result = mc.train(KEY, env, mc.OffPolicyControl(), num_episodes=2**14)
    assert_array_equal(result.policy[:10, 1], 1)
    assert_allclose(result.v, np.arange(-10, 1), atol=0.05)


@pytest.mark.parametrize("kind", [type(algorithm) for algorithm in DEFAULTS])
def test_control_starts_from_the_given_values_and_policy(kind):
    env, values = random_task(), np.arange(18).reshape(SHAPE)
    state = kind.textbook(initial_q=values, initial_policy=np.ones(6, int)).init(env)
    assert_array_equal(state.q.mean, values)
    assert_array_equal(state.policy, always(1))


def test_optimistic_values_are_tried_but_never_reported():
    algorithm = mc.ExploringStarts.textbook(initial_q=5)
    state, _ = algorithm.update(
        algorithm.init(random_task()), mc.Episodes.from_lists([[(0, 0, 1)]])
    )
    found = algorithm.estimates(state)
    assert_array_equal(state.policy[0], [0, 1, 0])
    assert_array_equal(found.q[0], [1, np.nan, np.nan])
    assert_array_equal(found.policy[0], [1, 0, 0])
