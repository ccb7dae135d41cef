"""`train`, and its parts inside a user's own transformations."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from mcjax.backend import threads
from mcjax.core.counts import Count
from mcjax.core.episodes import Metrics
from mcjax.results.result import NUM_POINTS
from mcjax.training import books, scheduler
from tests.compilations import no_compilation
from tests.small_tasks import (
    KEY,
    UNIFORM,
    Corridor,
    listed_task,
    pick,
    random_policy,
    random_task,
)


def predict(num_episodes, **options):
    return mc.train(
        KEY, random_task(), mc.Prediction(UNIFORM), num_episodes=num_episodes, **options
    )


def assert_same_run(first, second):
    for name in ("visits", "num_episodes", "num_steps", "num_cut"):
        assert_array_equal(getattr(first, name), getattr(second, name))
    for name in ("q", "v", "policy", "q_stderr"):
        assert_allclose(getattr(first, name), getattr(second, name), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("num_episodes", [1, 255, 257, 1e4, 300_001])
def test_a_run_has_exactly_its_episodes(num_episodes):
    for algorithm in (mc.Prediction(UNIFORM), mc.OnPolicyControl()):
        result = mc.train(KEY, random_task(), algorithm, num_episodes=num_episodes)
        assert result.num_episodes == result.history.episodes[-1] == num_episodes
        assert result.state.num_episodes.exact() == num_episodes
        assert result.visits.dtype == result.num_steps.dtype == np.int64


def test_a_step_function_is_learned_and_its_terminal_state_is_worth_zero():
    result = mc.train(KEY, Corridor(), mc.OnPolicyControl(), num_episodes=2**14)
    assert_array_equal(result.policy[:7, 1], 1)
    assert result.v[7] == result.v_stderr[7] == result.visits[7].sum() == 0
    assert_array_equal(result.q[7], 0)


def test_a_task_and_episodes_may_be_constants_of_a_users_jit():
    env = mc.envs.Blackjack()
    algorithm = mc.Prediction(env.stick_on(20))

    def run():
        state = algorithm.init(env)
        episodes = mc.rollout(KEY, env, algorithm.behavior(state), num_episodes=256)
        return jax.lax.fori_loop(0, 2, lambda _, old: algorithm.update(old, episodes)[0], state)

    assert_allclose(jax.jit(run)().q.estimate, run().q.estimate, atol=1e-6)


def test_the_parts_compose_in_a_users_scan_and_vmap():
    def run(key, slip):
        env, algorithm = Corridor(slip), mc.OnPolicyControl()

        def iterate(state, key):
            episodes = mc.rollout(key, env, algorithm.behavior(state), num_episodes=1024)
            return algorithm.update(state, episodes)

        return jax.lax.scan(iterate, algorithm.init(env), jax.random.split(key, 100))

    state, metrics = jax.vmap(run)(jax.random.split(KEY, 2), jnp.array([0.1, 0.9]))
    assert_array_equal(state.policy[:, :7].argmax(-1), [[1] * 7, [0] * 7])
    assert_array_equal(metrics.num_episodes, np.full((2, 100), 1024))
    assert (metrics.mean_return[:, -1] > metrics.mean_return[:, 0]).all()


def test_mapped_control_runs_equal_eager_ones():
    def run(key, slip):
        return mc.train(key, Corridor(slip), mc.OnPolicyControl(), num_episodes=3000)

    keys, slips = jax.random.split(KEY, 2), [0.0, 0.25]
    runs = jax.vmap(run)(keys, jnp.array(slips))
    assert "(2, 8, 2)" in repr(runs)
    for index, slip in enumerate(slips):
        assert_same_run(pick(runs, index), run(keys[index], slip))


def test_prediction_is_the_same_traced_and_on_any_number_of_threads(monkeypatch):
    traced = jax.jit(lambda: predict(50_000))()
    assert not traced.fault and "50,000" in repr(traced)
    for count in (1, 3):
        monkeypatch.setattr(threads, "num_threads", lambda count=count: count)
        assert_same_run(traced, eager := predict(50_000))
    chex.assert_trees_all_close(traced.history.trimmed(), eager.history, atol=1e-5)


def test_the_key_changes_a_run_and_the_clock_does_not(monkeypatch):
    def run(seed):
        return mc.train(
            jax.random.key(seed), random_task(), mc.OnPolicyControl(), num_episodes=5000
        )

    usual = run(0)
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)
    assert_array_equal(run(0).q, usual.q)
    assert not np.array_equal(run(1).q, usual.q)


def test_changing_numbers_compiles_nothing():
    def run(seed, discount, scale, num_episodes):
        env, key = random_task(seed, discount=discount), jax.random.key(seed)
        control = mc.OnPolicyControl(mc.schedules.Power(scale=scale), initial_q=scale)
        for algorithm in (control, mc.Prediction(random_policy(seed))):
            mc.train(key, env, algorithm, num_episodes=num_episodes)
        mc.train(key, env, mc.OnPolicyControl(discount, warm_up=None), num_episodes=num_episodes)
        mc.train(key, Corridor(1 - discount), control, num_episodes=num_episodes)
        mc.rollout(key, env, random_policy(seed), num_episodes=37)

    run(0, 0.9, 2.5, 1000)
    with no_compilation():
        run(1, 1, 7, 20_000)


def test_memory_does_not_grow_with_the_number_of_episodes():
    def program(num_episodes):
        return jax.jit(lambda: predict(num_episodes)).lower().as_text()

    def shapes(text):
        return re.findall(r"tensor<[^>]*>", text)

    assert set(shapes(program(10))) == set(shapes(program(2**40)))


def test_history_thins_out_and_accounts_for_every_episode():
    result = mc.train(KEY, random_task(), mc.OnPolicyControl(), num_episodes=2**18)
    course, sizes = result.history, np.diff(result.history.episodes, prepend=0)
    assert 18 < len(course) <= 16 * 18 and (sizes > 0).all()
    assert_allclose(sizes @ course.mean_length, result.num_steps, rtol=1e-5)
    assert_allclose(sizes @ course.cut_share, result.num_cut, rtol=1e-5)
    assert course.mean_return[-1] > course.mean_return[0]


def test_history_has_a_place_for_the_longest_run():
    batch = books.Totals.of(Metrics(*jnp.array([5, 9, 0]), 1.0, 0.0))
    sums = books.add_to_point(jnp.zeros((NUM_POINTS, 4)), batch.as_row(), Count.of(2**62))
    assert_array_equal(sums[-1], [5, 5, 9, 0])


def test_a_run_stops_once_its_standard_errors_are_small():
    result = predict(10**9, stop=mc.stop.StandardError(0.02))
    # The parts of a run double, so it may overshoot by that much.
    assert 0.02 / 1.5 < result.q_stderr.max() < 0.02
    assert predict(3000, stop=mc.stop.StandardError(1e-6)).num_episodes == 3000


def test_a_run_stops_once_q_has_settled():
    loose, tight = (predict(10**9, stop=mc.stop.QChange(size)) for size in (0.3, 0.03))
    assert loose.num_episodes < tight.num_episodes < 10**7


def test_a_run_stops_once_the_policy_is_stable_but_not_before_any_reward():
    def run(reward, rounds):
        env = listed_task({(0, 0): [(1, 1, 0, True)], (0, 1): [(1, 1, reward, True)]})
        algorithm, stop = mc.MCBasic.textbook(5), mc.stop.StablePolicy(rounds)
        return mc.train(KEY, env, algorithm, num_episodes=1000, batch_size=4, stop=stop)

    # An iteration is ten episodes in three batches. The first one changes the policy.
    assert [run(1, rounds).num_episodes for rounds in (1, 3)] == [20, 40]
    assert run(0, 1).num_episodes == 1000


def test_the_bar_shows_when_asked_and_not_in_a_pipe(capsys):
    predict(5000, progress=True)
    assert "5.00k/5.00k" in capsys.readouterr().err
    predict(5000)
    predict(5000, progress=False)
    assert capsys.readouterr() == ("", "")


def test_the_bar_shows_by_itself_on_a_long_run_in_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("mcjax.training.supervisor._BAR_DELAY_SECONDS", 0)
    predict(5000)
    assert "episodes" in capsys.readouterr().err


def test_a_result_prints_a_short_summary():
    result = predict(5000)
    summary = str(result)
    assert summary.startswith("Prediction on MDP") and len(summary.splitlines()) < 10
    for expected in ("5,000", f"{result.num_steps:,}", "18 pairs", "standard error"):
        assert expected in summary
    assert "standard error" not in str(predict(1))


def test_an_optax_schedule_serves_as_epsilon_and_as_step_size():
    algorithm = mc.OnPolicyControl(
        optax.linear_schedule(1.0, 0.3, 1000), step_size=optax.exponential_decay(0.1, 1000, 0.5)
    )
    result = mc.train(KEY, random_task(), algorithm, num_episodes=2000)
    assert np.isfinite(result.q).all()
    assert_allclose(algorithm.behavior(result.state).policy.min(-1), 0.1, rtol=1e-5)


@mc.struct
class TemporalDifference(mc.Algorithm):
    """Batch TD(0) for the Q of "always action 1", as a user would write it."""

    wrapped: bool = mc.static(False)

    def init(self, env):
        shape = env.num_states, env.num_actions
        return {"q": jnp.zeros(shape), "visits": jnp.zeros(shape, jnp.int32)}

    def behavior(self, state):
        actions = jnp.ones(len(state["q"]), int)
        return mc.Behavior(actions, follow_tails=False) if self.wrapped else actions

    def update(self, state, episodes):
        q, pairs = state["q"], (episodes.states, episodes.actions)
        later = jnp.where(episodes.terminated, 0, q[episodes.next_states, 1])
        errors = episodes.mask * (episodes.rewards + episodes.discount * later - q[pairs])
        visits = jnp.zeros_like(state["visits"]).at[pairs].add(episodes.mask)
        q += jnp.zeros_like(q).at[pairs].add(errors) / jnp.maximum(visits, 1)
        return {"q": q, "visits": state["visits"] + visits}, episodes.metrics

    def estimates(self, state):
        q = jnp.where(state["visits"] > 0, state["q"], jnp.nan)
        return mc.Estimates(q, visits=state["visits"] if self.wrapped else None)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_users_own_algorithm_trains(wrapped):
    result = mc.train(KEY, Corridor(0), TemporalDifference(wrapped), num_episodes=3000)
    assert_allclose(result.v, np.arange(-7, 1))
    assert_array_equal(result.policy[:7, 1], 1)
    assert result.num_steps == 7 * 3000
    assert result.visits.sum() == wrapped * 7 * 3000
    assert str(result).startswith("TemporalDifference on Corridor")
