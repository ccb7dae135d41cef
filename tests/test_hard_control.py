"""Ordinary tasks on which Monte Carlo control easily goes wrong, with the default settings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mcjax as mc
from benchmarks.collection import as_step_function, chance, exploration
from benchmarks.collection.forms import END, tabulate
from benchmarks.judging import loss_of
from benchmarks.tasks import shifted_lake
from tests.sampling_error import assert_within_error
from tests.small_tasks import KEY, listed_task

RUNNING = [mc.ExploringStarts, mc.OnPolicyControl, mc.OffPolicyControl]
CONTROL = [*RUNNING, mc.MCBasic]


def train(env, algorithm, num_episodes):
    return mc.train(KEY, env, algorithm, num_episodes=num_episodes)


def assert_greedy(env, result):
    assert_array_equal(result.policy, mc.greedy(result.q, action_mask=env.legal_actions))


@pytest.mark.parametrize("algorithm", RUNNING)
@pytest.mark.parametrize("heads", [0.4, 0.55])
def test_the_gambler_is_solved_and_q_is_what_was_measured(algorithm, heads):
    # Timid play, which the kind coin rewards, takes many times max_steps.
    env = chance.gambler(heads, goal=16, max_steps=8)
    result = train(env, algorithm(), 2**20)
    assert loss_of(env, result.policy) < 0.02
    assert_greedy(env, result)
    tried = result.visits > 0
    assert_within_error(result.q[tried], result.q_stderr[tried] + 0.002, mc.solve(env).q[tried])


@pytest.mark.parametrize("algorithm", RUNNING)
@pytest.mark.parametrize(
    "form", [lambda env: env, functools.partial(as_step_function, reset_to=True)]
)
def test_a_gambler_who_may_pass_does_not_pass_for_ever(algorithm, form):
    env = chance.gambler(goal=16, least_stake=0)
    result = train(form(env), algorithm(), 2**19)
    assert loss_of(env, result.policy) < 0.04
    changed = (result.policy != mc.greedy(result.q, action_mask=env.legal_actions)).any(-1)
    assert (np.nanargmax(result.q[changed], -1) == 0).all()


@mc.struct
class NoisySteps(mc.Env):
    num_states, num_actions, max_steps = 11, 2, 16

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state + 1, 0.1 * action + jax.random.normal(key), state == 9


def test_a_small_gap_under_heavy_noise_is_found_in_a_step_function():
    result = train(NoisySteps(), mc.OnPolicyControl(), 2**20)
    assert (result.policy[:10, 1] == 1).all()


@mc.struct
class RareLoss(mc.Env):
    num_states, num_actions, max_steps = 1, 2, 1

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return 0, jnp.where(action, 1.1 - 1e5 * jax.random.bernoulli(key, 1e-4), 1), True


def test_a_rare_large_loss_stays_in_q():
    result = train(RareLoss(), mc.OnPolicyControl(), 2**21)
    assert_within_error(result.q[0], result.q_stderr[0], [1, -8.9])
    assert result.q[0, 1] < -3 and result.policy[0, 0] == 1


@pytest.mark.parametrize("algorithm", CONTROL)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_far_beyond_max_steps_is_found(algorithm, sign):
    outcomes = {(0, 0): [(1, 2, sign * 7000, True)], (0, 1): [(1, 1, sign, False)]}
    env = listed_task(outcomes | {(1, 1): [(1, 1, sign, False)]}, discount=0.9999)
    result = train(env, algorithm(), 2**14)
    assert result.policy[0, int(sign > 0)] == 1
    assert_within_error(result.q[0, 1], result.q_stderr[0, 1], sign * 10_000)
    assert result.q_stderr[0, 1] < 100


@pytest.mark.parametrize("algorithm", CONTROL)
def test_long_episodes_in_a_few_of_the_starts_are_valued_whole(algorithm):
    outcomes = {
        (0, 0): [(0.97, 3, 0, True), (0.03, 1, 0, False)],
        (1, 0): [(1, 3, 200, True)],
        (1, 1): [(1, 2, 0, False)],
        (2, 1): [(0.999, 2, 1, False), (0.001, 3, 1, True)],
    }
    result = train(listed_task(outcomes), algorithm(), 2**16)
    assert result.policy[1, 1] == 1
    assert_within_error(result.q[1, 1], result.q_stderr[1, 1], 1000)
    assert result.q_stderr[1, 1] < 100


@pytest.mark.parametrize("algorithm", CONTROL)
def test_a_long_wait_for_a_rare_reward_is_no_free_loop(algorithm):
    waiting = [(0.999, 1, 0, False), (0.001, 3, 10, True)]
    outcomes = {
        (0, 0): [(1, 3, 8, True)],
        (0, 1): waiting,
        (1, 1): waiting,
        (1, 0): [(1, 1, 0, False)],
    }
    result = train(listed_task(outcomes), algorithm(), 2**16)
    assert result.policy[0, 1] == 1 and result.policy[1, 1] > 0
    assert abs(result.q[0, 1] - 10) < 0.5


def test_free_waiting_leaves_q_near_its_true_values():
    outcomes = {(place, 0): [(1, place, 0, False)] for place in range(5)}
    for place in range(5):
        outcomes[place, 1] = [(0.95, place + 1, place == 4, place == 4), (0.05, 5, 0, True)]
    result = train(env := listed_task(outcomes), mc.ExploringStarts(), 2**18)
    assert mc.exact_values(env, result.policy).start_value == pytest.approx(0.95**5)
    np.testing.assert_allclose(result.q[:5, :2], mc.solve(env).q[:5, :2], rtol=0.03)


def test_max_steps_changes_no_value():
    exact = mc.solve(chance.gambler(0.55, goal=8)).q
    for max_steps in (1, 1000):
        result = train(
            chance.gambler(0.55, goal=8, max_steps=max_steps), mc.ExploringStarts(), 2**18
        )
        tried = result.visits > 0
        assert_within_error(result.q[tried], result.q_stderr[tried], exact[tried])


@pytest.mark.parametrize("discount", [1, 0.9999])
def test_costly_loops_on_a_large_table_leave_no_value_too_high(discount):
    env = mc.from_gymnasium("Taxi-v4", discount=discount)
    result = train(env, mc.OffPolicyControl(), 2**17)
    assert loss_of(env, result.policy) < 0.01
    assert np.nanmax(result.v - mc.solve(env).v) < 0.01


def test_off_policy_control_values_no_state_of_the_racetrack_far_too_high():
    env = mc.envs.Racetrack()
    result, exact = train(env, mc.OffPolicyControl(), 10**6), mc.solve(env)
    assert result.v[env.state_index(21, 6, 0, 2)] < -9
    assert np.nanmax(result.v - exact.v) < 3


@pytest.mark.parametrize("algorithm", [mc.OnPolicyControl, mc.OffPolicyControl])
@pytest.mark.parametrize(
    "build", [exploration.chain, exploration.river_swim, exploration.winding_path]
)
def test_a_far_reward_is_reached_without_reset_to(algorithm, build):
    result = train(as_step_function(env := build()), algorithm(), 2**17)
    assert loss_of(env, result.policy) < 0.02


def test_standard_errors_allow_for_rounding():
    env = shifted_lake(1e5)
    exact = mc.solve(env)
    result = train(env, mc.Prediction(exact.policy), 2**21)
    seen = result.visits.any(-1)
    assert (np.abs(result.v - exact.v) < 3 * result.v_stderr)[seen].all()
    assert result.v_stderr[seen].max() < 0.5


def test_an_abandoned_action_does_not_look_precise():
    def outcomes(place, action):
        if place == 0:
            return [(1, END, 0.5) if action else (1, 1, 0)]
        return [(0.5, END, action), (0.5, END, 0)] if place == 2 else [(1, 2, 0)]

    schedule = mc.schedules.Linear(1, 0, 2000)
    env, algorithm = tabulate(outcomes, [0], 2), mc.OnPolicyControl(schedule, warm_up=None)
    result = train(env, algorithm, 2**16)
    assert result.visits[0, 0] > 100 and np.isnan(result.q_stderr[0, 0])


def test_a_value_that_has_not_left_its_initial_one_does_not_look_precise():
    env = listed_task({(0, 0): [(1, 1, 1, True)]})
    result = train(env, mc.ExploringStarts(step_size=1e-4, initial_q=5), 1000)
    assert result.q[0, 0] > 4
    assert_within_error(result.q[0, 0], result.q_stderr[0, 0], 1)
