"""The sequential loop: its episodes have the right law, and it learns as the oracle does."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from benchmarks.tasks import Stepped, random_mdp
from tests import oracle
from tests.sampling_error import assert_frequencies, assert_within_error
from tests.small_tasks import (
    KEY,
    MAX_STEPS,
    UNIFORM,
    Misbehaving,
    always,
    listed_task,
    random_mask,
    random_policy,
    random_task,
)
from tests.workloads import assert_identical

assert_close = functools.partial(assert_allclose, rtol=2e-5, atol=2e-5)
EPISODES = 200


@mc.struct
class Recording(mc.Algorithm):
    """Another algorithm, with a record `[episode, time, 4]` of all that it was given."""

    inner: mc.Algorithm
    traits = mc.Traits(sequential=True)

    def init(self, env):
        return self.inner.init(env), jnp.full((EPISODES, MAX_STEPS, 4), -1.0), jnp.zeros(EPISODES)

    def behavior(self, state):
        return self.inner.behavior(state[0])

    def action_probs(self, state, where, uniform):
        return self.inner.action_probs(state[0], where, uniform)

    def learn(self, state, episode):
        inner, record, rests = state
        number = inner.num_episodes.low

        def note(step, record):
            row = jnp.array([step.state, step.action, step.reward, step.behavior_prob])
            return (record.at[number, step.time].set(row),)

        (record,) = episode.backward(note, record)
        return self.inner.learn(inner, episode), record, rests.at[number].set(episode.rest)

    def estimates(self, state):
        return self.inner.estimates(state[0])


def recorded(result):
    for rows, rest in zip(*map(np.asarray, result.state[1:]), strict=True):
        states, actions, rewards, probs = rows[rows[:, 0] >= 0].T
        steps = {"states": states.astype(int), "actions": actions.astype(int), "rewards": rewards}
        yield types.SimpleNamespace(**steps, behavior_probs=probs, tail_return=float(rest))


@pytest.mark.parametrize(
    ("algorithm", "epsilon"),
    [
        (mc.ExploringStarts.textbook(), 0),
        (mc.OnPolicyControl.textbook(0.3), 0.3),
        (mc.OffPolicyControl.textbook(0.3), 0.3),
    ],
    ids=["exploring starts", "on-policy", "off-policy"],
)
def test_control_acts_and_learns_as_the_loop_does_in_every_episode(algorithm, epsilon):
    for seed in range(3):
        env = random_task(seed, action_mask=random_mask(seed))
        result = mc.train(jax.random.key(seed), env, Recording(algorithm), num_episodes=EPISODES)
        loop, episodes = oracle.Learner(env.action_mask, 0.9, algorithm.visits), [*recorded(result)]
        for episode in episodes:
            chosen = slice(0 if epsilon else 1, None)  # an exploring start is not
            probs = loop.policy(epsilon)[episode.states, episode.actions]
            assert_close(episode.behavior_probs[chosen], probs[chosen])
            assert env.action_mask[episode.states, episode.actions].all()
            off_policy = isinstance(algorithm, mc.OffPolicyControl)
            (loop.learn_off_policy if off_policy else loop.learn_on_policy)(episode)
        assert_close(result.state[0].q.mean, loop.q)
        assert_close(result.state[0].q.total_weight, loop.weights)
        assert result.num_steps == sum(len(episode.states) for episode in episodes)
        returns = [e.rewards @ 0.9 ** np.arange(len(e.rewards)) for e in episodes]
        sizes = np.diff(result.history.episodes, prepend=0)
        assert_allclose(result.history.mean_return @ sizes, sum(returns), atol=1e-3)


def test_prediction_with_constant_steps_equals_the_loop_with_its_tails():
    algorithm = Recording(mc.Prediction.textbook(UNIFORM, step_size=0.1))
    result = mc.train(KEY, random_task(), algorithm, num_episodes=EPISODES)
    episodes = list(recorded(result))
    assert result.num_cut == sum(episode.tail_return != 0 for episode in episodes) > 0
    for values in (result.v, result.q):
        assert_close(values, oracle.predict(episodes, values.shape, 0.9, "first", 0.1))


@mc.struct
class InOrder(mc.Algorithm):
    """First-visit Q of a fixed policy, on the public names."""

    policy: jax.Array
    traits = mc.Traits(sequential=True, predicts=True)

    def init(self, env):
        return mc.Table.empty(self.policy.shape)

    def behavior(self, q):
        return self.policy

    def action_probs(self, q, where, uniform):
        return self.policy[where]

    def learn(self, q, episode):
        def visit(step, g, q):
            g = episode.discount * g + step.reward
            return g, mc.only_if(step.is_new_pair, lambda q: mc.add_return(q, step.pair, g), q)

        return episode.backward(visit, episode.rest, q)[1]

    def estimates(self, q):
        return mc.Estimates(q.estimate, policy=self.policy, visits=q.visits, q_stderr=q.stderr)


@pytest.mark.parametrize("form", [lambda env: env, Stepped.like], ids=["tables", "step function"])
def test_the_episodes_have_the_exact_values_although_most_are_cut(form):
    env, policy = random_task(max_steps=2), random_policy(0)
    result = mc.train(KEY, form(env), InOrder(policy), num_episodes=200_000)
    assert_frequencies([result.num_cut, 200_000 - result.num_cut], [0.64, 0.36])
    assert_within_error(result.q, result.q_stderr, mc.exact_values(env, policy).q)


def test_many_actions_are_drawn_by_their_probabilities():
    rng = np.random.default_rng(0)
    policy = rng.dirichlet(np.ones(40), 3) * (rng.random((3, 40)) < 0.7)
    policy /= policy.sum(-1, keepdims=True)
    result = mc.train(KEY, random_mdp(0, 3, 40, stop=1), InOrder(policy), num_episodes=300_000)
    assert_frequencies(result.visits, policy)


def test_a_batch_size_or_a_loop_of_ones_own_uses_the_same_learn():
    env, algorithm = random_task(), InOrder(UNIFORM)
    episodes = mc.rollout(KEY, env, UNIFORM, num_episodes=256)
    q, _ = jax.jit(algorithm.update)(algorithm.init(env), episodes)
    assert episodes.metrics.num_cut > 0
    assert_close(q.estimate, oracle.predict(list(episodes), UNIFORM.shape, 0.9, "first"))
    result = mc.train(KEY, env, algorithm, num_episodes=50_000, batch_size=256)
    assert_within_error(result.q, result.q_stderr, mc.exact_values(env, UNIFORM).q)


def test_resuming_tracing_and_sweeping_change_nothing(tmp_path):
    env, algorithm = random_task(), mc.OnPolicyControl.textbook()
    runs = mc.sweep(KEY, lambda _: (env, algorithm), {"_": [0]}, num_seeds=2, num_episodes=5000)
    train = functools.partial(mc.train, env=env, algorithm=algorithm, num_episodes=5000)
    alone = train(key := runs.keys[0, 1])
    assert_identical(runs.result(1), alone)
    train(key, num_episodes=1001, checkpoint=tmp_path)
    assert_identical(train(key, checkpoint=tmp_path), alone)
    assert_array_equal(jax.jit(train)(key).visits, alone.visits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start": 9}, "starts in state 9"),
        ({"goes_to": -3}, "went to state -3 from state 1"),
        ({"pays": np.inf}, "reward inf in state 1"),
        ({"when": 2, "goes_to": 3, "pays": np.nan}, "reward nan in state 2"),
        ({"blocked": 1}, "has to act in state 1"),
        ({"goes_to": 0}, "never ends"),
    ],
)
def test_a_misbehaving_task_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        mc.train(KEY, Misbehaving(**settings), InOrder(np.ones((4, 1))), num_episodes=100)


def test_a_schedule_that_goes_wrong_inside_a_batch_is_named():
    algorithm = mc.OnPolicyControl.textbook(lambda count: jnp.where(count == 5, 2, 0.1))
    with pytest.raises(ValueError, match="epsilon stays in"):
        mc.train(KEY, random_task(), algorithm, num_episodes=10)


def test_a_discount_ends_the_tail_of_an_episode_that_never_does():
    env = listed_task({(0, 0): [(1, 0, -1, False)]}, discount=0.9)
    assert_close(mc.train(KEY, env, InOrder(always(0)), num_episodes=10).q[0, 0], -10)
