"""Learning from logs."""

import jax
import numpy as np
import pytest

import mcjax as mc
from benchmarks.tasks import random_mdp

UNIFORM = np.full((6, 3), 1 / 3)


def sample(num_episodes=20_000, **options):
    env = random_mdp(0, discount=0.9, **options)
    log = mc.rollout(jax.random.key(1), env, UNIFORM, num_episodes=num_episodes)
    return env, mc.read_episodes(mc.to_frame(log))


@pytest.fixture(scope="module")
def whole():
    return sample(stop=0.4)


@pytest.fixture(scope="module")
def cut():
    return sample(max_steps=3)


def assert_close(result, exact, errors=4.5):
    np.testing.assert_array_less(np.abs(result.q - exact.q), errors * result.q_stderr)


def test_a_worked_example():
    log = {"episode": [0, 0, 1, 1, 2], "state": [0, 1, 0, 1, 0], "action": [0, 0, 0, 1, 1]}
    episodes = mc.read_episodes({**log, "reward": [1, 2, 1, 5, 7]})
    policies = [[1, 0], [0.75, 0.25]], [[0.5, 0.5], [0.25, 0.75]]
    for estimator, v, q in (("ordinary", 22 / 3, 5.5), ("weighted", 3.3, 3.3)):
        result = mc.fit(episodes, mc.OffPolicyPrediction(*policies, estimator=estimator))
        np.testing.assert_allclose([result.v[0], *result.q[0]], [v, q, 7], rtol=1e-5)


def test_prediction_finds_the_values_of_the_logging_policy_only(whole):
    env, log = whole
    assert_close(mc.fit(log, mc.Prediction(UNIFORM), discount=0.9), mc.exact_values(env, UNIFORM))
    with pytest.raises(ValueError, match=r"row 0, column 'action'.*OffPolicyPrediction"):
        mc.fit(log, mc.Prediction([0] * 6))


def test_control_reaches_the_optimum_and_counts_each_episode_once():
    # Short episodes keep the weights even enough to settle this task's two close calls.
    env, log = sample(stop=0.6)
    result = mc.fit(log, mc.OffPolicyControl(), discount=0.9)
    assert_close(result, mc.solve(env))
    once = mc.fit(log, mc.OffPolicyPrediction(result.policy, UNIFORM), discount=0.9)
    np.testing.assert_allclose(result.q_stderr, once.q_stderr, rtol=1e-3)
    assert result.num_episodes == len(log) and (result.visits <= once.visits).all()
    assert not result.diagnosis and "20,000" in str(result)


def test_a_policy_that_does_not_settle_is_reported(whole):
    result = mc.fit(whole[1], mc.OffPolicyControl(), discount=0.9, max_passes=1)
    assert "keeps changing" in result.diagnosis[0]


def test_on_policy_control_says_that_it_makes_one_step(whole):
    env, log = whole
    result = mc.fit(log, mc.ExploringStarts(), discount=0.9)
    assert_close(result, mc.exact_values(env, UNIFORM))
    assert "one step" in result.diagnosis[0]


def test_unfinished_episodes_are_completed_from_their_last_states(cut):
    env, log = cut
    exact = mc.exact_values(env, UNIFORM)
    # The errors leave out that of the completing values, which at most doubles them here.
    assert_close(result := mc.fit(log, mc.Prediction(UNIFORM), discount=0.9), exact, errors=8)
    assert "unfinished" in result.diagnosis[0]
    assert_close(mc.fit(log, mc.OffPolicyControl(), discount=0.9), mc.solve(env), errors=8)
    kept = mc.fit(log, mc.Prediction(UNIFORM, at_cut="keep"), discount=0.9)
    assert "lack the rewards" in kept.diagnosis[0]
    assert np.max(np.abs(kept.q - exact.q) / kept.q_stderr) > 8


def test_unfinished_episodes_that_cannot_be_completed_are_refused(cut):
    blind = mc.Episodes.from_arrays(*cut[1].steps()[:6])
    for episodes, algorithm in ((blind, mc.Prediction(UNIFORM)), (cut[1], mc.OffPolicyControl())):
        with pytest.raises(ValueError, match=r"unfinished.*at_cut='keep'"):
            mc.fit(episodes, algorithm)


def test_results_come_back_under_the_labels_and_avoid_untried_actions():
    episodes = mc.read_episodes(
        {
            "episode": [0, 0, 1, 2, 2],
            "state": ["ill", "well", "ill", "ill", "gone"],
            "action": ["treat", "wait", "wait", "wait", None],
            "reward": [-1, -1, -5, -3, None],
        }
    )
    with pytest.raises(ValueError, match="estimate_behavior"):
        mc.fit(episodes, mc.OffPolicyControl())
    result = mc.fit(episodes, mc.OffPolicyControl(), estimate_behavior=True)
    table = result.to_frame().set_index(["state", "action"])
    assert table.loc["ill", "q"].to_dict() == pytest.approx({"treat": -2, "wait": -4})
    assert table.loc["well", "probability"].to_dict() == {"treat": 0, "wait": 1}
    assert not table.loc["gone", "v"].any()
    np.testing.assert_allclose(mc.read_policy(table, episodes), result.policy)


def test_an_algorithm_of_the_user_gets_one_update(whole):
    @mc.struct
    class CountEpisodes(mc.Algorithm):
        def init(self, env):
            return np.zeros((env.num_states, env.num_actions))

        def update(self, state, episodes):
            return state + len(episodes), None

        def estimates(self, state):
            return mc.Estimates(state)

    np.testing.assert_allclose(mc.fit(whole[1], CountEpisodes()).v, 20_000)
