"""The branches and sizes for an accelerator. Without one, they run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from benchmarks.tasks import Stepped
from mcjax.backend import batching, placement, sizes
from mcjax.sampling import lanes
from tests import oracle
from tests.sampling_error import assert_within_error
from tests.small_tasks import KEY, UNIFORM, Misbehaving, pick, random_task


@pytest.fixture(scope="module", autouse=True)
def accelerator():
    """It takes every job, and has few enough lanes for a CPU to stand in."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(sizes, "WIDE", sizes.Sizes(512, 1, 128, 2**18, 512, state_room=8))
        patch.setattr(sizes, "ACCELERATED_BATCH", 0)
        patch.setattr(sizes, "ACCELERATED_RUNS", 0)
        yield
    jax.clear_caches()


@pytest.mark.parametrize(("states", "visits"), [(6, "first"), (6, "every"), (400, "first")])
def test_means_and_errors_are_those_of_the_plain_loop(states, visits):
    env = random_task(states=states)
    algorithm = mc.Prediction(np.full((states, 3), 1 / 3), visits=visits)
    episodes = mc.rollout(KEY, env, algorithm.policy, num_episodes=2000)
    found = algorithm.estimates(algorithm.update(algorithm.init(env), episodes)[0])
    for name in ("v", "q"):
        task = list(episodes), getattr(found, name).shape, env.discount, visits
        assert_allclose(getattr(found, name), oracle.predict(*task), atol=1e-5)
        assert_allclose(getattr(found, f"{name}_stderr"), oracle.clustered_stderr(*task), atol=1e-4)


def test_a_long_run_is_exact_and_resumes_to_the_same_result(tmp_path):
    env, algorithm = random_task(), mc.Prediction(UNIFORM)
    whole = mc.train(KEY, Stepped.like(env), algorithm, num_episodes=300_001)
    assert whole.num_episodes == 300_001
    assert_within_error(whole.q, whole.q_stderr, mc.exact_values(env, UNIFORM).q)
    for count in (100_000, 300_001):
        options = {"num_episodes": count, "checkpoint": tmp_path / "run.npz"}
        resumed = mc.train(KEY, Stepped.like(env), algorithm, **options)
    assert_array_equal(resumed.q, whole.q)


def test_runs_side_by_side_learn_as_they_do_alone_and_are_judged_exactly():
    def build(stop):
        return random_task(stop=stop), mc.OnPolicyControl()

    # The episodes of the second task are all cut, and those of the first seldom are.
    runs = mc.sweep(KEY, build, {"stop": [0.4, 0.0]}, num_seeds=3, num_episodes=4000, points=3)
    values = runs.curve("exact_value").runs[..., -1]
    for row, stop in enumerate([0.4, 0.0]):
        env = build(stop)[0]
        exact = [mc.exact_values(env, policy).start_value for policy in runs.policy[row]]
        assert_allclose(values[row], exact, atol=1e-5)
        assert_allclose(exact, mc.solve(env).start_value, atol=0.1)
    alike = mc.sweep(KEY, build, {"stop": [0.4, 0.5]}, num_seeds=3, num_episodes=4000, points=3)
    assert_allclose(alike.q[0], runs.q[0], atol=1e-5)


def test_a_mapped_train_takes_its_runs_in_groups_and_keeps_their_faults_apart(monkeypatch):
    def learn(pays):
        return mc.train(KEY, Misbehaving(pays=pays), mc.Prediction([0] * 4), num_episodes=50)

    monkeypatch.setattr(sizes, "ACCELERATOR_GROUP_RUNS", 2)
    results = jax.vmap(learn)(jnp.array([1, jnp.nan, 3, 4]))
    assert_array_equal(results.fault, [False, True, False, False])
    assert_allclose(results.v[:, 0], [3, np.nan, 5, 6])
    assert pick(results, 3).num_episodes == 50


def test_a_rare_branch_is_taken_only_if_some_run_needs_it():
    taken = []

    def halve(x):
        def compute():
            jax.debug.callback(lambda: taken.append(True))
            return x / 2

        return batching.seldom(x > 5, compute, lambda: x)

    assert_array_equal(jax.vmap(halve)(jnp.array([1.0, 2])), [1, 2])
    jax.effects_barrier()
    assert not taken
    assert_array_equal(jax.vmap(jax.vmap(halve))(jnp.array([[1.0, 2], [8, 3]])), [[1, 2], [4, 3]])
    jax.effects_barrier()
    assert taken


@pytest.mark.parametrize("count", [64, 1024])
def test_episodes_are_dealt_to_idle_lanes_first(count):
    rng = np.random.default_rng(count)
    busy, waiting = rng.random(count) < 0.5, rng.integers(0, 3, count)
    dealt = np.zeros(count, int)
    np.add.at(dealt, np.resize(np.argsort(busy, kind="stable"), waiting.sum()), 1)
    assert_array_equal(
        lanes._share_again(jnp.int32(busy + waiting), jnp.asarray(busy)), busy + dealt
    )


def test_small_work_goes_to_the_host_unless_the_user_has_placed_it():
    def platform(arguments, fills):
        with placement.placed(arguments, fills_accelerator=fills):
            return placement.platform()

    host = jax.devices("cpu")[0]
    assert platform(KEY, False) == "cpu"
    assert platform(KEY, True) == "gpu"
    assert platform(jax.device_put(KEY, host), True) == "cpu"
    with jax.default_device("gpu"):
        assert platform(KEY, False) == "gpu"
    with jax.default_device(host):
        assert platform(KEY, True) == "cpu"
