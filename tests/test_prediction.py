"""Prediction agrees with the exact values, and its error bars are honest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mcjax as mc
from benchmarks.tasks import Stepped
from mcjax.estimation.importance import ESTIMATORS
from tests.sampling_error import assert_within_error
from tests.small_tasks import (
    KEY,
    MAX_STEPS,
    UNIFORM,
    always,
    listed_task,
    random_mask,
    random_policy,
    random_task,
    stay_or_leave,
    with_rewards,
)


def assert_exact(result, exact, where=True):
    where = np.broadcast_to(where, exact.q.shape)
    for name, chosen in (("q", where), ("v", where.any(-1))):
        found = getattr(result, name), getattr(result, f"{name}_stderr"), getattr(exact, name)
        assert_within_error(*(np.asarray(table)[chosen] for table in found))


def on_tables_and_through_a_step_function(algorithm, env):
    """Estimates from each form of `env`. The two share a compiled update."""
    for task in (env, Stepped.like(env)):
        state = algorithm.init(task)
        episodes = mc.rollout(KEY, task, algorithm.behavior(state), num_episodes=2**15)
        yield algorithm.estimates(algorithm.update(state, episodes)[0])


@pytest.mark.parametrize("visits", ["first", "every", "initial"])
def test_prediction_is_right_on_random_tasks(visits):
    for seed, discount in enumerate([1, 0.9, 0.5, 0]):
        env = random_task(seed, discount=discount, action_mask=random_mask(seed))
        policy = mc.epsilon_greedy(random_policy(seed), 0.5, action_mask=env.action_mask)
        algorithm = mc.Prediction(policy, visits=visits)
        for found in on_tables_and_through_a_step_function(algorithm, env):
            assert_exact(found, mc.exact_values(env, policy), env.action_mask)
            assert np.isnan(found.q[~env.action_mask]).all()
            assert found.v_stderr.max() < 0.1


def off_policy_problems():
    # With no way to stop, every episode is cut, and its tail holds a fifth of the value.
    for seed, (discount, stop) in enumerate([(1, 0.2), (0.5, 0.2), (0.9, 0)]):
        env = random_task(seed, discount=discount, stop=stop)
        yield with_rewards(env, env.rewards + 1), random_policy(seed)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_off_policy_prediction_is_right_on_random_and_continuing_tasks(estimator):
    for env, target in off_policy_problems():
        algorithm = mc.OffPolicyPrediction(target, UNIFORM, estimator=estimator)
        for found in on_tables_and_through_a_step_function(algorithm, env):
            assert_exact(found, mc.exact_values(env, target))
            assert found.v_stderr.max() < 0.3


def test_the_parts_of_a_long_off_policy_run_pool_to_the_exact_values():
    for env, target in off_policy_problems():
        algorithm = mc.OffPolicyPrediction(target, UNIFORM, estimator="ordinary")
        result = mc.train(KEY, env, algorithm, num_episodes=300_000)
        assert_exact(result, mc.exact_values(env, target))
        assert result.v_stderr.max() < 0.1


@mc.struct
class ShortOrLong(mc.Env):
    """Half the episodes last one step and return 0; the others last ten and return 1."""

    num_states, num_actions, max_steps = 10, 1, 10

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        short = (state == 0) & jax.random.bernoulli(key)
        return jnp.minimum(state + 1, 9), state == 9, short | (state == 9)


@pytest.mark.parametrize("batch_size", [1, 100, None])
def test_long_episodes_count_as_often_as_short_ones(batch_size):
    algorithm, size = mc.Prediction(np.zeros(10, int)), 10_000 if batch_size == 1 else 400_000
    result = mc.train(KEY, ShortOrLong(), algorithm, num_episodes=size, batch_size=batch_size)
    assert result.visits[0, 0] == result.num_episodes == size
    assert_within_error(result.v[0], 0.5 / np.sqrt(size), 0.5)
    assert result.num_steps == size + 9 * result.visits[9, 0]


def test_one_step_episodes_are_all_run_however_many():
    env = random_task(max_steps=1)
    result = mc.train(KEY, env, mc.Prediction(UNIFORM, at_cut="keep"), num_episodes=10**6)
    assert result.num_episodes == result.num_steps == result.visits.sum() == 10**6
    assert_exact(result, mc.exact_values(env, UNIFORM, horizon=1))


def test_keeping_cut_returns_gives_the_values_of_the_limited_task():
    env = random_task(stop=0, discount=1)
    algorithm = mc.Prediction(UNIFORM, visits="initial", at_cut="keep")
    result = mc.train(KEY, env, algorithm, num_episodes=50_000)
    assert result.num_cut == 50_000
    assert_exact(result, mc.exact_values(env, UNIFORM, horizon=MAX_STEPS))


@pytest.mark.parametrize("visits", ["first", "every"])
def test_the_continuing_grid_is_not_biased_by_the_cut(visits):
    env = mc.envs.GridWorld()
    policy = mc.epsilon_greedy(mc.solve(env).q, 0.5)
    result = mc.train(KEY, env, mc.Prediction(policy, visits=visits), num_episodes=20_000)
    assert_exact(result, mc.exact_values(env, policy))
    assert np.median(result.v_stderr) < 0.1


def test_frozen_lake_is_not_biased_by_its_time_limit():
    env = mc.from_gymnasium("FrozenLake8x8-v1")
    policy = mc.solve(mc.from_gymnasium("FrozenLake8x8-v1", discount=0.999)).policy
    result = mc.train(KEY, env, mc.Prediction(policy), num_episodes=20_000)
    exact = mc.exact_values(env, policy)
    assert exact.start_value - mc.exact_values(env, policy, horizon=200).start_value > 0.05
    assert_exact(result, exact, result.visits >= 1000)


def test_a_uniform_walk_along_the_cliff_is_followed_to_its_end():
    env = mc.from_gymnasium("CliffWalking-v1")
    policy = mc.uniform_policy(env.legal_actions)
    result = mc.train(KEY, env, mc.Prediction(policy), num_episodes=2000)
    assert_exact(result, mc.exact_values(env, policy), result.visits >= 500)
    assert result.v_stderr[36] < 0.03 * -result.v[36]


def test_a_policy_that_never_ends_is_named_as_such():
    with pytest.raises(ValueError, match=r"never ends.*state 0.*at_cut='keep'"):
        mc.train(KEY, stay_or_leave(), mc.Prediction(always(0)), num_episodes=16)
    with pytest.raises(ValueError, match="never end"):
        mc.exact_values(stay_or_leave(), always(0))


def test_terminal_states_are_worth_zero_and_unvisited_ones_nan():
    env = listed_task(
        {(0, 0): [(1, 1, 2, True)], (0, 1): [(1, 2, 0, False)], (2, 0): [(1, 1, 0, True)]}
    )
    result = mc.train(KEY, env, mc.Prediction(always(0)), num_episodes=10)
    assert_allclose(result.v[:3], [2, 0, np.nan])
    assert_allclose(result.v_stderr[:3], [0, 0, np.nan], atol=2e-7)  # one rounding of 2
    assert_allclose(result.q[:2], [[2, np.nan, np.nan], [0, 0, 0]])
    assert_allclose(result.policy.sum(-1), 1)


@pytest.mark.parametrize("visits", ["first", "every"])
def test_95_percent_intervals_cover_95_percent(visits):
    @jax.jit
    def repeat(env):
        def run(key):
            algorithm = mc.Prediction(UNIFORM, visits=visits)
            return mc.train(key, env, algorithm, num_episodes=1024, batch_size=512)

        # Even if a run's entries all moved together, 2% would be three standard errors.
        return jax.vmap(run)(jax.random.split(KEY, 1000))

    for offset in (0, 1000):
        env = random_task(discount=1)
        env = with_rewards(env, env.rewards + offset * env.terminated)
        runs, exact = jax.device_get(repeat(env)), mc.exact_values(env, UNIFORM)
        for errors, stderr in (
            (runs.v - exact.v, runs.v_stderr),
            (runs.q - exact.q, runs.q_stderr),
        ):
            coverage = np.mean(np.abs(errors) < 1.96 * stderr)
            print(f"{visits} visit, returns near {offset}, {errors.shape[1:]}: {coverage:.4f}")
            assert 0.93 < coverage < 0.97
