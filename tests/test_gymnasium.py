import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

from mcjax.envs import MDP, Blackjack, from_gymnasium
from mcjax.exact import solve
from tests.sampling_error import assert_frequencies


class Coin(gym.Env):
    """A user's own task, with rows of different lengths."""

    def __init__(self, **changes):
        self.observation_space, self.action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
        self.P = [[[(1.0, 0, 0, True)], [(0.5, 0, 2, False), (0.5, 0, -1, True)]]]
        self.initial_state_distrib = [1.0]
        vars(self).update(changes)


class WindyLake(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


class CostlyLimit(gym.wrappers.TimeLimit):
    pass


@pytest.mark.parametrize(
    ("name", "options", "max_steps"),
    [
        ("FrozenLake-v1", {}, 100),
        ("FrozenLake-v1", {"desc": ["SFH", "FFG"], "is_slippery": False}, 100),
        ("FrozenLake8x8-v1", {}, 200),
        ("CliffWalking-v1", {}, 128),
        ("CliffWalkingSlippery-v1", {}, 128),
        ("Taxi-v4", {"is_rainy": True}, 200),
    ],
)
def test_every_step_played_in_gymnasium_is_in_the_tables(name, options, max_steps):
    env, original = from_gymnasium(name, **options), gym.make(name, **options)
    assert env.max_steps == max_steps
    assert env.legal_actions.all()
    state, _ = original.reset(seed=0)
    assert env.start_probs[state] > 0
    for action in np.random.default_rng(0).integers(env.num_actions, size=500).tolist():
        next_state, reward, terminated, truncated, _ = original.step(action)
        same = (env.next_states == next_state) & (env.rewards == reward)
        assert (env.probs * same * (env.terminated == terminated))[state, action].any()
        state = original.reset()[0] if terminated or truncated else next_state


def test_a_goal_ends_the_episode_though_it_is_not_absorbing():
    env = from_gymnasium("CliffWalking-v1")
    goal = env.state_index(3, 11)
    assert env.terminated[env.state_index(2, 11), env.action_index("down")].all()
    assert env.next_states[goal, env.action_index("up"), 0] != goal
    assert np.flatnonzero(env.terminal_states).tolist() == [goal]


def test_a_next_state_listed_twice_keeps_both_rewards():
    env = from_gymnasium("CliffWalkingSlippery-v1")
    assert set(env.rewards[36, 0]) == {-1, -100}
    assert env.probs[36, 0] @ env.rewards[36, 0] == pytest.approx(-34)


def test_taxi_starts_in_300_of_its_400_live_states():
    env = from_gymnasium("Taxi-v4")
    assert np.count_nonzero(env.start_probs) == 300
    assert (env.live_states.sum(), env.terminal_states.sum()) == (400, 4)


def test_taxi_names_its_states_as_gymnasium_numbers_them():
    env, state = from_gymnasium("Taxi-v4"), gym.make("Taxi-v4").unwrapped.encode(3, 1, 2, 0)
    assert env.state_index(3, 1, "yellow", "red") == env.state_index(3, 1, 2, 0) == state
    assert env.as_table(np.arange(500))[3, 1, 2, 0] == state
    assert env.describe_state(state) == "row 3, column 1, passenger at yellow for red"
    assert "aboard for blue\nP P P P P" in env.format_policy(np.full(500, 4))
    with pytest.raises(ValueError, match="destination must be one of"):
        env.state_index(0, 0, "red", "taxi")


def test_frozen_lake_is_drawn_with_its_own_action_order():
    chart = from_gymnasium("FrozenLake-v1", desc=["SFH", "FFG"]).format_policy([0, 1, 0, 2, 3, 0])
    assert chart.splitlines()[:2] == ["S<  v  H", " >  ^  G"]


def test_a_users_own_table_is_padded():
    env = from_gymnasium(Coin(), discount=0.5)
    assert (type(env), env.discount) == (MDP, 0.5)
    assert env.probs.tolist() == [[[1, 0], [0.5, 0.5]]]


def test_recorders_pass_and_the_shortest_time_limit_counts():
    recorded = gym.wrappers.RecordEpisodeStatistics(gym.make("FrozenLake-v1", max_episode_steps=30))
    assert from_gymnasium(gym.wrappers.TimeLimit(recorded, 50)).max_steps == 30
    assert from_gymnasium(recorded, max_steps=500).max_steps == 500


@pytest.mark.parametrize(
    ("wrapper", "arguments"),
    [
        (gym.wrappers.TransformReward, [abs]),
        (gym.wrappers.TransformAction, [abs, None]),
        (gym.wrappers.FlattenObservation, []),
        (gym.wrappers.StickyAction, [0.25]),
        (CostlyLimit, [10]),
    ],
)
def test_a_wrapper_that_may_change_the_task_is_refused_by_name(wrapper, arguments):
    buried = gym.wrappers.TimeLimit(wrapper(gym.make("FrozenLake-v1"), *arguments), 10)
    with pytest.raises(ValueError, match=f"wrapper {wrapper.__name__} "):
        from_gymnasium(buried)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: "Blackjack-v1", "use mcjax.envs.Blackjack"),
        (lambda: "CartPole-v1", "CartPoleEnv has no transition table"),
        (WindyLake, "WindyLake overrides FrozenLakeEnv.step"),
        (lambda: Coin(action_space=gym.spaces.Discrete(2, start=1)), "starting from 0"),
        (lambda: Coin(P={0: {0: [(1.0, 0, 0, True)]}}), r"Coin.P\[0\]\[1\] must be"),
        (lambda: Coin(P=[[[(1.0, 0, 0)]] * 2]), r"Coin.P\[0\]\[0\] must be"),
    ],
)
def test_what_the_table_cannot_show_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        from_gymnasium(make())


def test_only_an_id_takes_options_and_only_one_environment_is_read():
    with pytest.raises(TypeError, match="is_slippery cannot change"):
        from_gymnasium(gym.make("FrozenLake-v1"), is_slippery=False)
    with pytest.raises(TypeError, match="not a vector environment"):
        from_gymnasium(gym.make_vec("FrozenLake-v1"))


def test_a_missing_gymnasium_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ImportError, match="install mcjax with its gymnasium extra"):
        from_gymnasium("FrozenLake-v1")


def test_hitting_on_a_natural_differs_from_gymnasium_as_the_manual_says():
    env, cards = Blackjack(), np.array([1] * 9 + [4]) / 13
    q, dealers = solve(env).q[:, 1], range(1, 11)
    natural, soft = (
        cards @ [q[env.state_index(21, dealer, True, natural)] for dealer in dealers]
        for natural in (True, False)
    )
    assert [natural, soft] == pytest.approx([0.953, 0.172], abs=5e-4)
    game = gym.make("Blackjack-v1", sab=True).unwrapped
    game.reset(seed=0)
    game.player = [1, 10]
    assert not game.step(1)[2]


@pytest.mark.parametrize("rules", ["book", "totals"])
def test_blackjack_agrees_with_games_played_in_gymnasium(rules):
    env, game = Blackjack(rules), gym.make("Blackjack-v1", sab=rules == "book").unwrapped
    rng = np.random.default_rng(0)
    game.reset(seed=0)
    # A result is the next state, or one of three more numbers for a loss, a draw and a win.
    size = env.num_states
    starts, results = np.zeros(size), np.zeros((size, 2, size + 3))
    for _ in range(8000):
        seen, done = game.reset()[0], False
        while seen[0] < 12:
            seen = game.step(1)[0]
        natural = sorted(game.player) == [1, 10]
        state = env.state_index(*seen, natural=natural)
        starts[state] += 1
        while not done:
            # Gymnasium would let a natural hit.
            action = 0 if natural else int(rng.integers(2))
            seen, reward, done, *_ = game.step(action)
            result = size + 1 + int(reward) if done else env.state_index(*seen)
            results[state, action, result] += 1
            state = result

    codes = np.where(env.terminated, size + 1 + env.rewards, env.next_states).astype(int)
    probs = (env.probs[..., None] * np.eye(size + 3)[codes]).sum(2)
    assert not results[probs == 0].any()
    # One state has too few games, so pool the dealer's cards, and then the player's hands.
    states, visits = np.arange(size), results.sum(-1, keepdims=True)
    for group in (states // 10, states % 10):
        assert_frequencies(np.bincount(group, starts), np.bincount(group, env.start_probs))
        members = np.eye(group.max() + 1)[group]
        pool = np.eye(members.shape[1] + 3)[np.append(group, members.shape[1] + np.arange(3))]
        counts, expected = (
            np.einsum("sg,sar->gar", members, table) @ pool for table in (results, visits * probs)
        )
        assert_frequencies(counts, expected / np.maximum(counts.sum(-1, keepdims=True), 1))
