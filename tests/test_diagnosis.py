"""A run that has gone wrong names the cause, and the remedy that it gives works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcjax as mc
from benchmarks.collection import as_step_function, chance, exploration
from benchmarks.judging import loss_of
from benchmarks.tasks import random_mdp, shifted_lake
from tests.small_tasks import KEY, listed_task


def diagnosis(env, algorithm, num_episodes):
    result = mc.train(KEY, env, algorithm, num_episodes=num_episodes)
    assert all(line in str(result) for line in result.diagnosis)
    return " ".join(result.diagnosis)


def assert_healthy(env, algorithm, num_episodes, task=None):
    result = mc.train(KEY, task or env, algorithm, num_episodes=num_episodes)
    assert result.diagnosis == () and loss_of(env, result.policy) < 0.02


@pytest.mark.parametrize("algorithm", [mc.OnPolicyControl, mc.OffPolicyControl])
@pytest.mark.parametrize("build", [exploration.chain, exploration.river_swim])
def test_a_reward_that_was_never_reached_is_put_down_to_exploration(algorithm, build):
    task = as_step_function(env := build())
    found = diagnosis(task, algorithm(warm_up=0.0), 2**16)
    assert "Exploration is incomplete" in found and "warm_up=0.5" in found
    assert_healthy(env, algorithm(warm_up=0.5), 2**18, task)


def test_noise_is_named_until_there_are_episodes_enough():
    env = chance.gambler(goal=16, max_steps=8)
    assert "too noisy to rank" in diagnosis(env, mc.ExploringStarts(), 2**13)
    assert_healthy(env, mc.ExploringStarts(), 2**20)


def test_mc_basic_on_a_large_lake_points_to_exploring_starts():
    env = mc.from_gymnasium("FrozenLake8x8-v1", discount=0.99)
    assert "use ExploringStarts" in diagnosis(env, mc.MCBasic(), 2**21)
    assert_healthy(env, mc.ExploringStarts(), 2**21)


def test_news_of_a_reward_that_is_still_on_its_way_is_noticed():
    env = exploration.chain()
    assert "still rising" in diagnosis(env, mc.MCBasic(20), 4000)
    assert_healthy(env, mc.MCBasic(20), 2**17)


def slow_stages():
    """Quit for 1, or pass five stages of 5,000 steps each for 10."""
    outcomes = {(stage, 0): [(1, 5, 1, True)] for stage in range(5)}
    for stage in range(5):
        onward = 0.0002, stage + 1, 10 * (stage == 4), stage == 4
        outcomes[stage, 1] = [(0.9998, stage, 0, False), onward]
    return listed_task(outcomes)


@pytest.mark.parametrize("algorithm", [mc.ExploringStarts, mc.OnPolicyControl, mc.OffPolicyControl])
@pytest.mark.parametrize("num_episodes", [2**16, 2**18])
def test_a_policy_as_poor_as_random_play_does_not_pass_in_silence(algorithm, num_episodes):
    # With far fewer episodes, no run would see a second stage or the prize.
    result = mc.train(KEY, env := slow_stages(), algorithm(), num_episodes=num_episodes)
    assert result.diagnosis or loss_of(env, result.policy) < 0.1


def test_rounding_is_named_and_64_bits_mend_it():
    env = shifted_lake(1e6)
    if not jax.config.jax_enable_x64:
        assert "jax_enable_x64" in diagnosis(env, mc.ExploringStarts(), 2**19)
    with jax.enable_x64():
        assert_healthy(env, mc.ExploringStarts(), 2**19)


def test_textbook_control_that_never_arrives_points_to_the_defaults():
    env = mc.from_gymnasium("CliffWalking-v1")
    found = diagnosis(env, mc.OffPolicyControl.textbook(), 1000)
    assert "were cut at max_steps=128" in found and "at_cut" not in found
    assert "defaults in place of textbook()" in found
    assert_healthy(env, mc.OffPolicyControl(), 2**17)


def test_a_few_cuts_are_reported_if_they_are_many_for_one_state():
    outcomes = {
        (0, 0): [(0.995, 3, 0, True), (0.005, 1, 0, False)],
        (1, 0): [(0.99, 1, 1, False), (0.01, 3, 1, True)],
    }
    env = listed_task(outcomes)
    assert "at_cut='continue'" in diagnosis(env, mc.Prediction([0] * 6, at_cut="keep"), 10_000)
    assert diagnosis(env, mc.Prediction([0] * 6), 10_000) == ""


def test_the_cost_of_exploring_is_named():
    env = mc.from_gymnasium("CliffWalking-v1")
    assert "cost of exploring with epsilon=0.1" in diagnosis(env, mc.OnPolicyControl(0.1), 2**17)


def test_a_task_without_an_end_needs_a_discount():
    env = listed_task({(0, 0): [(1, 0, 1, False)], (0, 1): [(1, 0, 2, False)]})
    assert "discount below 1" in diagnosis(env, mc.ExploringStarts(), 2**14)


@mc.struct
class Hidden(mc.Env):
    """One number stands for two states. Only `reset_to` gives the one that pays."""

    num_states, num_actions, max_steps = 1, 2, 1

    def reset(self, key):
        return jnp.bool(False)

    def reset_to(self, key, index):
        return jnp.bool(True)

    def observe(self, state):
        return 0

    def step(self, key, state, action):
        return state, 1.0 * action * state, True


def test_a_policy_that_does_not_earn_what_v_claims_is_noticed():
    found = diagnosis(Hidden(), mc.ExploringStarts(), 1000)
    assert "the policy earned 0 " in found and "v claims 1" in found and "observe" in found


def test_states_beyond_the_recorded_steps_are_reported():
    states = np.arange(6).reshape(6, 1, 1)
    ones = np.ones_like(states)
    env = mc.MDP(ones, np.minimum(states + 1, 5), ones, states == 5, np.eye(6)[0], max_steps=2)
    assert "4 states were never recorded" in diagnosis(env, mc.Prediction([0] * 6), 10)


def test_untried_pairs_are_named():
    found = diagnosis(mc.envs.GridWorld(), mc.ExploringStarts(initial_policy=[4] * 25), 30)
    assert "Exploration is incomplete" in found and ", such as " in found


def test_a_run_that_saw_no_reward_says_so():
    env = mc.envs.GridWorld(target_reward=0, forbidden_reward=0, wall_reward=0)
    assert "No reward was ever seen" in diagnosis(env, mc.OnPolicyControl(), 1000)


def test_off_policy_control_reports_how_little_of_each_episode_it_used():
    found = diagnosis(mc.envs.GridWorld(), mc.OffPolicyControl(0.8, warm_up=None), 10_000)
    assert "could use only the last" in found
    assert "of 100 steps" in found


def test_uneven_weights_are_reported_and_even_ones_are_not():
    uniform = np.full((6, 3), 1 / 3)
    algorithm = mc.OffPolicyPrediction(np.eye(3)[[0] * 6], uniform)
    assert "too uneven to trust" in diagnosis(random_mdp(0, stop=0.02), algorithm, 100_000)
    assert diagnosis(random_mdp(0, stop=0.8), algorithm, 100_000) == ""


def test_an_unfinished_first_iteration_is_reported():
    assert "No iteration was finished" in diagnosis(mc.envs.GridWorld(), mc.MCBasic(), 100)


def test_exploring_starts_in_an_undeclared_terminal_state_are_reported():
    @mc.struct
    class Line(mc.Env):
        num_states, num_actions, max_steps = 4, 1, 8

        def reset(self, key):
            return 0

        def reset_to(self, key, index):
            return index

        def step(self, key, state, action):
            return jax.numpy.minimum(state + 1, 3), -1.0, state >= 2

    assert "began in state 3" in diagnosis(Line(), mc.ExploringStarts(), 1000)
