"""Episodes from Gymnasium environments, step by step."""

import gymnasium
import jax
import numpy as np
import pytest

import mcjax as mc
from tests.sampling_error import assert_frequencies

KEY = jax.random.key(0)


def test_blackjack_under_a_coin_gives_the_value_of_sticking_on_20(tmp_path):
    log, env = mc.collect(KEY, "Blackjack-v1", num_episodes=20_000), mc.envs.Blackjack()
    assert log.labels.states[(14 * 11 + 10) * 2] == (14, 10, 0)
    report = mc.evaluate(log, lambda hand: int(hand[0] < 20))
    assert report.reliable
    assert (
        report.interval[0] < mc.exact_values(env, env.stick_on(20)).start_value < report.interval[1]
    )
    mc.write_episodes(log, tmp_path / "hands.csv")
    again = mc.evaluate(mc.read_episodes(tmp_path / "hands.csv"), lambda hand: int(hand[0] < 20))
    assert (again.value, *again.interval) == pytest.approx((report.value, *report.interval))


def test_actions_follow_their_recorded_probabilities_and_the_key():
    probs = np.array([0.6, 0.0, 0.1, 0.3])
    first, second = (
        mc.collect(KEY, "FrozenLake-v1", policy, num_episodes=200).steps()
        for policy in (np.tile(probs, (16, 1)), lambda state: probs)
    )
    np.testing.assert_array_equal(first.states, second.states)
    np.testing.assert_allclose(first.behavior_probs, probs[first.actions])
    assert_frequencies(np.bincount(first.actions), probs)


def test_truncation_is_recorded_with_the_last_state():
    for limit in ({"max_episode_steps": 2}, {"max_steps": 2}):
        log = mc.collect(KEY, "FrozenLake-v1", [2] * 16, num_episodes=1, is_slippery=False, **limit)
        assert (log[0].terminated, log[0].last_state, log[0].states.tolist()) == (False, 2, [0, 1])


def test_spaces_that_start_elsewhere_become_labels():
    class Echo(gymnasium.Env):
        observation_space = gymnasium.spaces.MultiDiscrete([2, 3], start=[5, -1])
        action_space = gymnasium.spaces.Discrete(3, start=-1)

        def reset(self, *, seed=None, options=None):
            return np.array([6, 0]), {}

        def step(self, action):
            return np.array([5, action]), action, True, False, {}

    row = mc.to_frame(mc.collect(KEY, Echo(), lambda state: -1, num_episodes=1)).iloc[0]
    assert row[["state_0", "state_1", "action", "reward"]].tolist() == [6, 0, -1, -1]


@pytest.mark.parametrize(
    ("name", "policy", "message"),
    [
        ("CartPole-v1", None, "Make them discrete"),
        ("FrozenLake-v1", {1: 0}, "no action for state 0"),
        ("FrozenLake-v1", [7] * 16, "does not exist"),
    ],
)
def test_what_cannot_be_collected_is_refused(name, policy, message):
    with pytest.raises(ValueError, match=message):
        mc.collect(KEY, name, policy, num_episodes=1)
