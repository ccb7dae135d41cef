"""On the same episodes, the updates equal the line-by-line loops of `oracle`."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from mcjax.core.pytree import replace
from mcjax.core.rows import as_arrays
from mcjax.estimation import visits as visit_rules
from mcjax.estimation.importance import ESTIMATORS
from tests import oracle
from tests.small_tasks import KEY, SHAPE, UNIFORM, random_mask, random_policy, random_task

assert_close = functools.partial(assert_allclose, rtol=2e-5, atol=2e-5)


def finished(episodes):
    """The episodes packed afresh, as if each had ended where its record does."""
    return mc.Episodes.from_lists([list(zip(*episode[:4], strict=True)) for episode in episodes])


def learn_in_batches(algorithm, env, episodes, size):
    state = algorithm.init(env)
    for first in range(0, len(episodes), size):
        state, _ = algorithm.update(state, finished(episodes[first : first + size]))
    return algorithm.estimates(state)


@pytest.fixture(scope="module")
def few_episodes():
    """Few enough for one block of one lane, so that batches of every size compile once."""
    sampled = mc.rollout(KEY, random_task(), UNIFORM, num_episodes=1024)
    episodes = list(finished(list(sampled)[:20]))
    assert sum(len(episode.states) for episode in episodes) <= 128
    return episodes


@pytest.mark.parametrize("visits", ["first", "every", "initial"])
def test_prediction_equals_the_loop_on_many_lanes_with_tails(visits):
    env, algorithm = random_task(), mc.Prediction.textbook(UNIFORM, visits=visits)
    episodes = mc.rollout(KEY, env, UNIFORM, num_episodes=1024)
    assert episodes.metrics.num_cut > 0
    found = algorithm.estimates(algorithm.update(algorithm.init(env), episodes)[0])
    listed = list(episodes)
    for values, stderr in ((found.v, found.v_stderr), (found.q, found.q_stderr)):
        assert_close(values, oracle.predict(listed, values.shape, 0.9, visits))
        assert_close(stderr, oracle.clustered_stderr(listed, values.shape, 0.9, visits))


@pytest.mark.parametrize(
    ("visits", "step_size"), [("first", None), ("every", None), ("every", 0.3)]
)
def test_prediction_equals_the_loop_at_any_batch_size(few_episodes, visits, step_size):
    algorithm = mc.Prediction.textbook(UNIFORM, visits=visits, step_size=step_size)
    for size in (1, 7, 20):
        found = learn_in_batches(algorithm, random_task(), few_episodes, size)
        for values in (found.v, found.q):
            assert_close(values, oracle.predict(few_episodes, values.shape, 0.9, visits, step_size))
        if step_size is None:
            assert_close(found.q_stderr, oracle.clustered_stderr(few_episodes, SHAPE, 0.9, visits))


@pytest.mark.parametrize(
    ("estimator", "visits"),
    list(zip(ESTIMATORS, ["every", "first"] * 2 + ["initial"], strict=True)),
)
def test_off_policy_prediction_equals_the_sums_at_any_batch_size(few_episodes, estimator, visits):
    for seed, (discount, size) in enumerate([(1, 1), (0.9, 7), (0.5, 20), (0, 20)]):
        # Some ratios are 0, which must end a product but not the pass.
        target = random_policy(seed) * random_mask(seed)
        target /= target.sum(-1, keepdims=True)
        algorithm = mc.OffPolicyPrediction.textbook(
            target, UNIFORM, estimator=estimator, visits=visits
        )
        found = learn_in_batches(algorithm, random_task(discount=discount), few_episodes, size)
        for values in (found.v, found.q):
            expected = oracle.predict_off_policy(
                few_episodes, values.shape, target, discount, visits, estimator
            )
            # The sums give 0 where all weights are 0, and mcjax NaN.
            assert_close(np.where((expected == 0) & np.isnan(values), 0, values), expected)


@pytest.mark.parametrize(
    ("algorithm", "epsilon"),
    [
        (mc.ExploringStarts.textbook(), 0),
        (mc.OnPolicyControl.textbook(0.3, visits="every"), 0.3),
        (mc.OnPolicyControl.textbook(0.3, step_size=0.25), 0.3),
        (mc.OffPolicyControl.textbook(0.3), 0.3),
    ],
    ids=["exploring starts", "on-policy, every visit", "on-policy, constant step", "off-policy"],
)
def test_textbook_control_equals_the_loop_after_every_episode(algorithm, epsilon):
    @jax.jit
    def iterate(state, key, env):
        episodes = mc.rollout(key, env, algorithm.behavior(state), num_episodes=1)
        state, _ = algorithm.update(state, episodes)
        return state, episodes, algorithm.behavior(state).policy

    off_policy = isinstance(algorithm, mc.OffPolicyControl)
    for seed in range(3):
        env = random_task(seed, action_mask=random_mask(seed))
        state = algorithm.init(env)
        loop = oracle.Learner(env.action_mask, 0.9, algorithm.visits, algorithm.step_size)
        for key in jax.random.split(jax.random.key(seed), 60):
            state, episodes, behavior = iterate(state, key, env)
            (loop.learn_off_policy if off_policy else loop.learn_on_policy)(episodes[0])
            assert_close(state.q.mean, loop.q)
            assert_close(behavior, loop.policy(epsilon))
        if algorithm.step_size is None:
            assert_close(state.q.total_weight, loop.weights)


def test_textbook_control_keeps_its_action_on_a_tie_and_else_takes_the_lowest():
    algorithm = mc.ExploringStarts.textbook()
    episodes = [[(0, 2, 1)], [(0, 1, 1)], [(1, 0, -1)], [(2, 2, 0)]]
    state, _ = algorithm.update(algorithm.init(random_task()), mc.Episodes.from_lists(episodes))
    assert_array_equal(state.policy[:3], np.eye(3)[[2, 1, 0]])
    assert_close(state.policy[3:], UNIFORM[3:])


def test_mc_basic_equals_the_loop_after_every_iteration():
    env, algorithm = random_task(action_mask=random_mask(0)), mc.MCBasic.textbook(2)
    state, loop = algorithm.init(env), oracle.Learner(env.action_mask, 0.9, "initial")
    size = 2 * int(env.action_mask.sum())
    for key in jax.random.split(KEY, 4):
        episodes = mc.rollout(key, env, algorithm.behavior(state), num_episodes=size)
        state, _ = algorithm.update(state, episodes)
        loop.iterate(list(episodes))
        assert_array_equal(state.q.visits.exact(), 2 * env.action_mask)
        assert_close(state.q.estimate, loop.q)
        assert_array_equal(state.policy, loop.policy())


@pytest.mark.parametrize(
    "strategy",
    [
        visit_rules._by_lane_tables,
        visit_rules._by_one_table,
        visit_rules._by_sorting,
    ],
    ids=["lane tables", "one table", "sorting"],
)
def test_every_way_of_finding_first_occurrences_agrees_with_a_search(strategy, monkeypatch):
    monkeypatch.setattr(visit_rules, "_ROWS_A_TURN", 7)
    find = jax.jit(lambda log: strategy(log.flags, log.states, SHAPE[0], log.num_rows))
    for seed in range(2):
        # Unrecorded steps leave gaps between a lane's episodes.
        behavior = mc.Behavior(UNIFORM, least_steps=24, follow_tails=False)
        episodes = mc.rollout(KEY, random_task(seed), behavior, num_episodes=1024)
        states, starts, lags = map(np.asarray, (episodes.states, episodes.starts, find(episodes)))
        for lane, row in zip(*np.nonzero(np.asarray(episodes.mask).T), strict=True):
            if starts[row, lane]:
                seen = {}
            first_row = seen.setdefault(states[row, lane], row)
            assert lags[row, lane] == row - first_row


@pytest.mark.parametrize(
    "shape", [(1,), (33,), (256,), (257,), (9, 3), (16, 16), (65, 4), (40, 16), (5, 17)], ids=str
)
def test_first_visits_agree_with_a_search_for_tables_around_a_word_of_bits(shape):
    episodes, rng = (
        mc.rollout(KEY, random_task(), UNIFORM, num_episodes=512),
        np.random.default_rng(0),
    )
    states, actions = (
        rng.choice([0, 7, 15, 31, 32, size - 1], episodes.flags.shape).astype(np.int32) % size
        for size in (*shape, 1)[:2]
    )
    find = jax.jit(visit_rules.find_visits, static_argnums=(1, 2))
    visits = find(replace(episodes, states=states, actions=actions), shape, "first")
    new_pair, new_state = jax.device_get(as_arrays((visits.counted, visits.counted_for_state)))
    starts = np.asarray(episodes.starts)
    for lane, row in zip(*np.nonzero(np.asarray(episodes.mask).T), strict=True):
        if starts[row, lane]:
            seen = set()
        state, pair = int(states[row, lane]), (states[row, lane], actions[row, lane])
        assert new_pair[row, lane] == (pair not in seen)
        assert new_state[row, lane] == (state not in seen)
        seen |= {state, pair}


@pytest.mark.parametrize("shift", [0, 10**4])
def test_one_pass_finds_a_small_spread_beside_a_large_mean_and_none_where_there_is_none(shift):
    episodes = mc.rollout(KEY, random_task(), UNIFORM, num_episodes=20_000)
    noise = np.random.default_rng(0).normal(size=episodes.flags.shape)
    returns = np.float32(shift + 0.1 + noise * (np.asarray(episodes.states) > 0))
    tables = mc.Table.empty(SHAPE[:1]), mc.Table.empty(SHAPE)
    v, q = jax.jit(mc.add_returns, static_argnames="visits")(
        tables, episodes, returns, visits="initial"
    )
    for state in range(SHAPE[0]):
        own = np.float64(returns[np.asarray(episodes.starts & (episodes.states == state))])
        assert_allclose(np.float64(v.mean[state]) + v.mean_error.tolist()[state], own.mean(), 1e-11)
        assert_allclose(v.stderr[state], own.std(ddof=1) / np.sqrt(len(own)), 1e-4, 1e-13)
    assert_array_equal(q.stderr[0], 0)
    assert_array_equal(q.visits.exact().sum(1), v.visits.exact())
