"""The sampler: whole episodes, with the right probabilities."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from benchmarks.tasks import Stepped
from mcjax.sampling import rollout as rollout_module
from mcjax.sampling.behavior import Starts, WarmStarts
from tests.sampling_error import assert_frequencies, assert_within_error
from tests.small_tasks import (
    KEY,
    MAX_STEPS,
    SHAPE,
    UNIFORM,
    always,
    listed_task,
    pick,
    random_mask,
    random_policy,
    random_task,
)

MANY = 2**15


def tally(shape, *indices):
    counts = np.zeros(shape, int)
    np.add.at(counts, indices, 1)
    return counts


def steps_of(episodes, chosen):
    """The states, actions, next states and behaviour probabilities of the `chosen` steps."""
    columns = episodes.states, episodes.actions, episodes.next_states, episodes.behavior_probs
    return [np.asarray(column)[np.asarray(chosen)] for column in columns]


def assert_mean(values, exact):
    values = np.asarray(values, float)
    assert_within_error(values.mean(), values.std() / np.sqrt(len(values)), exact)


@pytest.mark.parametrize("num_episodes", [1, 37, 1024])
def test_episodes_are_whole_and_exactly_as_many_as_asked(num_episodes):
    episodes = mc.rollout(KEY, random_task(), UNIFORM, num_episodes=num_episodes)
    listed = list(episodes)
    assert len(listed) == episodes.starts.sum() == episodes.ends.sum() == num_episodes
    assert all(episode.terminated or len(episode.states) == MAX_STEPS for episode in listed)
    assert episodes.metrics.num_steps == sum(len(episode.states) for episode in listed)
    assert episodes.metrics.num_cut == sum(not episode.terminated for episode in listed)
    assert_allclose(episodes.metrics.mean_return, episodes.returns().mean(), atol=1e-5)
    goes_on = np.asarray(episodes.mask & ~episodes.ends)[:-1]
    assert_array_equal(episodes.next_states[:-1][goes_on], episodes.states[1:][goes_on])


@pytest.mark.parametrize("form", [lambda env: env, Stepped.like], ids=["tables", "step function"])
def test_starts_actions_and_outcomes_have_their_probabilities(form):
    for seed in range(3):
        env = random_task(seed, action_mask=random_mask(seed))
        q = np.random.default_rng(seed).integers(0, 2, SHAPE)
        policy = np.asarray(mc.epsilon_greedy(q, 0.2, action_mask=env.action_mask))
        episodes = mc.rollout(jax.random.key(seed), form(env), policy, num_episodes=MANY)
        states, actions, next_states, recorded = steps_of(episodes, episodes.mask)
        first_states = steps_of(episodes, episodes.starts)[0]
        moves = (env.probs[..., None] * np.eye(SHAPE[0])[env.next_states]).sum(2)
        assert_frequencies(tally(SHAPE[0], first_states), env.start_probs)
        assert_frequencies(tally(SHAPE, states, actions), policy)
        assert_frequencies(tally(moves.shape, states, actions, next_states), moves)
        assert_allclose(recorded, policy[states, actions], rtol=1e-6)
        assert_mean(episodes.returns(), mc.exact_values(env, policy).start_value)


@mc.struct
class Matching(mc.Env):
    """Pays 1 if the action matches a fair coin."""

    num_states, num_actions, max_steps = 1, 2, 1

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state, jax.random.bernoulli(key) == action, True


def test_the_action_and_the_outcome_are_independent():
    coin = {(0, a): [(0.5, 1, a, True), (0.5, 1, 1 - a, True)] for a in (0, 1)}
    for env in (listed_task(coin), Matching()):
        episodes = mc.rollout(KEY, env, mc.uniform_policy(env.legal_actions), num_episodes=MANY)
        assert_mean(episodes.returns(), 0.5)


@mc.struct
class Timer(mc.Env):
    """Pays 1 a step for `length` steps, by a clock that the state's number does not show."""

    length: int
    discount: float = 1.0
    num_states, num_actions, max_steps = 1, 1, 5

    def reset(self, key):
        return 0

    def observe(self, state):
        return 0

    def step(self, key, state, action):
        return state + 1, 1, state + 1 == self.length


@pytest.mark.parametrize(("length", "discount"), [(4, 1), (5, 1), (6, 1), (1000, 1), (9, 0.5)])
def test_only_an_episode_that_outlasts_max_steps_is_cut_and_its_return_is_whole(length, discount):
    episodes = mc.rollout(KEY, Timer(length, discount), [0], num_episodes=37)
    assert_array_equal(episodes.lengths, min(length, 5))
    assert episodes.terminated.sum() == 37 - episodes.metrics.num_cut == 37 * (length <= 5)
    assert_allclose(episodes.returns(), (float(discount) ** np.arange(length)).sum(), rtol=1e-6)


def test_a_continuing_task_is_followed_until_the_rest_is_negligible():
    assert_allclose(mc.rollout(KEY, Timer(-1, 0.99), [0], num_episodes=37).returns(), 100, 1e-5)


def test_tails_can_be_left_out():
    behavior = mc.Behavior(np.ones((1, 1)), follow_tails=False)
    assert_array_equal(mc.rollout(KEY, Timer(-1), behavior, num_episodes=1).returns(), 5)


def test_exploring_starts_are_uniform_over_the_legal_pairs_of_live_states():
    # State 2 is terminal, and nothing leads to state 3.
    onward, out = [(1, 1, 0, False)], [(1, 2, 1, True)]
    env = listed_task({(0, 0): onward, (0, 2): out, (1, 1): out, (2, 0): out, (3, 0): out})
    algorithm = mc.ExploringStarts()
    episodes = mc.rollout(KEY, env, algorithm.behavior(algorithm.init(env)), num_episodes=MANY)
    firsts = steps_of(episodes, episodes.starts)[:2]
    expected = tally(SHAPE, [0, 0, 1], [0, 2, 1]) / 3
    assert_frequencies(tally(SHAPE, *firsts).ravel(), expected.ravel())


def test_exploring_starts_reach_taxi_states_that_reset_does_not():
    env, algorithm = mc.from_gymnasium("Taxi-v4"), mc.ExploringStarts()
    starts = algorithm.behavior(algorithm.init(env)).starts
    assert (env.start_probs > 0).sum() == 300
    assert len(set(np.asarray(starts.pairs)[: starts.count] // 6)) == starts.count / 6 == 400


def warm_starts():
    state = mc.train(KEY, random_task(), mc.OnPolicyControl(), num_episodes=1000).state
    assert state.reached.count == SHAPE[0]
    return WarmStarts(state.reached, 1.0)


@pytest.mark.parametrize(
    "options",
    [lambda: {"starts": warm_starts()}, lambda: {"starts": Starts.among(np.ones(SHAPE, bool))}],
    ids=["warm starts", "exploring starts"],
)
def test_an_exploring_first_step_does_not_bias_its_return(options):
    env, algorithm = random_task(), mc.Prediction(always(0), visits="initial")
    episodes = mc.rollout(KEY, env, mc.Behavior(always(0), **options()), num_episodes=MANY)
    found = algorithm.estimates(algorithm.update(algorithm.init(env), episodes)[0])
    assert found.visits.exact().sum() == MANY
    assert_within_error(found.q, found.q_stderr, mc.exact_values(env, always(0)).q)
    explored = episodes.mask & (episodes.actions != 0)
    assert not (explored & ~episodes.starts).any()
    assert_allclose(steps_of(episodes, explored)[3], 1 / 3, rtol=1e-6)


def assert_same_episodes(first, second):
    def flattened(episodes):
        return np.hstack([part for episode in episodes for part in episode])

    assert_array_equal(first.lengths, second.lengths)
    assert_allclose(flattened(first), flattened(second), rtol=1e-6)


def test_traced_and_mapped_rollouts_equal_eager_ones():
    env, keys = random_task(), jax.random.split(KEY, 2)
    policies = np.stack([random_policy(0), random_policy(1)])

    def sample(key, policy):
        return mc.rollout(key, env, policy, num_episodes=37)

    mapped = jax.jit(jax.vmap(sample))(keys, policies)
    for index, policy in enumerate(policies):
        assert_same_episodes(pick(mapped, index), sample(keys[index], policy))
    assert not np.array_equal(*mapped.rewards)


def test_an_eager_rollout_that_runs_out_of_room_gives_the_same_episodes(monkeypatch):
    env = random_task(stop=0.05)
    roomy = mc.rollout(KEY, env, UNIFORM, num_episodes=2048)
    monkeypatch.setattr(rollout_module, "_FIRST_STEP_SLOTS", 128 * 128)
    assert roomy.num_rows > 128
    assert_same_episodes(mc.rollout(KEY, env, UNIFORM, num_episodes=2048), roomy)


def test_unusual_step_functions_compile_and_sample_rightly():
    command = [sys.executable, "-m", "tests.step_functions"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=300)


def test_raw_keys_and_action_numbers_are_accepted():
    env = random_task()
    assert_same_episodes(
        mc.rollout(jax.random.PRNGKey(0), env, jnp.ones(6, int), num_episodes=37),
        mc.rollout(KEY, env, always(1), num_episodes=37),
    )


@pytest.mark.parametrize("length", [3, 4])
def test_successive_starts_are_independent_where_rows_may_share_a_draw(length):
    states = np.arange(2 * length).reshape(-1, 1, 1)
    ones, starts = np.ones(states.shape), np.eye(2 * length)[[0, length]].mean(0)
    ends = states % length == length - 1
    env = mc.MDP(ones, np.where(ends, states, states + 1), ones, ends, starts)
    episodes = mc.rollout(KEY, env, ones[:, 0], num_episodes=2**14)
    sides = np.asarray(episodes.states).T[np.asarray(episodes.starts).T] // length
    for offset in (0, 1):
        pairs = sides[offset : offset - 2].reshape(-1, 2) @ [2, 1]
        assert_frequencies(np.bincount(pairs, minlength=4), np.full(4, 1 / 4))
