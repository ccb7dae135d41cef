"""Long control runs, whose stages are shared between two cores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from mcjax.backend import threads
from mcjax.training import train as training
from tests.compilations import compilations
from tests.small_tasks import KEY, UNIFORM, random_policy, random_task
from tests.workloads import assert_identical, build, sweep, train

# Stages begin after about 500,000 episodes of this task.
LONG = 1_500_000


@pytest.fixture(scope="module")
def long_run():
    return train(num_episodes=LONG)


@pytest.mark.parametrize("algorithm", [mc.OnPolicyControl, mc.OffPolicyControl])
def test_joining_two_shares_equals_learning_from_one_after_the_other(algorithm):
    env = random_task()
    learner = algorithm(at_cut="keep", visits="every", initial_policy=random_policy(0))
    evaluate, behavior = jax.jit(learner.accumulate), mc.Behavior(UNIFORM, follow_tails=False)
    old, first, second = (
        mc.rollout(key, env, behavior, num_episodes=256) for key in jax.random.split(KEY, 3)
    )
    base = evaluate(learner.init(env), old)
    earlier, later = evaluate(base, first), evaluate(learner.fork(base, jnp.int32(256)), second)
    joined, in_turn = jax.jit(learner.join)(base, earlier, later), evaluate(earlier, second)

    assert joined.num_episodes.exact() == 768
    assert_array_equal(joined.q.visits.exact(), in_turn.q.visits.exact())
    assert jax.tree.leaves(joined.steps_used) == jax.tree.leaves(in_turn.steps_used)
    for name in ("estimate", "total_weight", "stderr", "effective_size"):
        assert_allclose(getattr(joined.q, name), getattr(in_turn.q, name), rtol=1e-4, atol=1e-6)
    assert_allclose(joined.smoothed[1], in_turn.smoothed[1], rtol=1e-4)


def test_stages_count_each_episode_once_and_find_the_optimum():
    env, algorithm = build()[0], mc.ExploringStarts(visits="initial")
    result = mc.train(KEY, env, algorithm, num_episodes=LONG + 1)
    assert result.visits.sum() == result.num_episodes == result.history.episodes[-1] == LONG + 1
    lengths = result.history.mean_length * np.diff(result.history.episodes, prepend=0)
    assert_allclose(lengths.sum(), result.num_steps, rtol=1e-5)
    assert_array_equal(result.policy, mc.solve(env).policy)


def test_only_a_run_that_has_stages_compiles_their_fork_and_join(long_run, monkeypatch):
    env, algorithm = build()[0], mc.OnPolicyControl(ties="keep")
    mc.train(KEY, env, algorithm, num_episodes=10)
    with compilations() as compiled:
        mc.train(KEY, env, algorithm, num_episodes=LONG)
    assert [name for name in compiled if "readings" not in name] == ["jit(fork)", "jit(join)"]
    monkeypatch.setattr(training, "_join", lambda *_: pytest.fail("it has no stages"))
    in_turn = mc.train(KEY, env, mc.OnPolicyControl(0.1, lag=0), num_episodes=LONG)
    assert in_turn.num_episodes == LONG and in_turn.num_steps != long_run.num_steps


def test_the_number_of_threads_changes_nothing(long_run, monkeypatch):
    monkeypatch.setattr(threads, "num_threads", lambda: 1)
    assert_identical(train(num_episodes=LONG), long_run)


def test_a_traced_run_has_the_same_stages(long_run):
    env, algorithm = build()
    traced = jax.jit(lambda key: mc.train(key, env, algorithm, num_episodes=LONG))(KEY)
    assert_array_equal(traced.visits, long_run.visits)
    assert_allclose(traced.q, long_run.q, rtol=1e-4)


def test_extending_a_checkpoint_that_ends_inside_a_stage_changes_nothing(long_run, tmp_path):
    for num_episodes in (900_000, 950_000, LONG):
        result = train(num_episodes=num_episodes, checkpoint=tmp_path / "run")
    assert_identical(result, long_run)


def test_the_points_of_a_sweep_may_fall_anywhere_in_a_stage():
    points = range(900_000, 1_100_000, 20_000)
    runs = sweep({"epsilon": [0.1]}, num_seeds=2, num_episodes=LONG, points=points)
    alone = [mc.train(runs.keys[0, 1], *build(), num_episodes=n) for n in (*points, LONG)]
    assert_identical(runs.result(1), alone[-1])
    starts = [result.v @ build()[0].start_probs for result in alone]
    assert_allclose(runs.curve("start_estimate").runs[0, 1], starts, rtol=1e-6)


def test_a_rule_stops_a_run_between_stages():
    result = train(num_episodes=10**9, stop=mc.stop.StandardError(0.01))
    assert LONG < result.num_episodes < 10**8
    assert 0.007 < result.q_stderr.max() < 0.01


@pytest.mark.parametrize("batch_size", [None, 64])
def test_a_rule_never_ends_a_share_early(batch_size):
    algorithm, rule = mc.ExploringStarts(visits="initial", lag=1), mc.stop.StablePolicy(300)
    options = {"num_episodes": 2_000_000, "batch_size": batch_size, "stop": rule}
    result = mc.train(KEY, mc.envs.Blackjack(), algorithm, **options)
    assert result.visits.sum() == result.num_episodes


def test_without_smoothing_the_reported_q_has_the_returns_of_both_shares():
    result = mc.train(KEY, build()[0], mc.OnPolicyControl(0.1, smoothing=0), num_episodes=LONG)
    assert_allclose(result.q, result.state.q.mean, rtol=1e-6)


def test_a_fault_inside_a_stage_is_raised():
    algorithm = mc.OnPolicyControl(lambda episodes: jnp.where(episodes > LONG, jnp.nan, 0.1))
    with pytest.raises(ValueError, match="epsilon"):
        mc.train(KEY, build()[0], algorithm, num_episodes=2 * LONG)


def test_threads_keep_a_scoped_setting():
    for wide in (True, False):
        with jax.enable_x64(wide), threads.Threads(1) as pool:
            assert pool.submit(jnp.zeros, 1).result().dtype.itemsize == (8 if wide else 4)
