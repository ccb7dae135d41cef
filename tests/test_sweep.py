"""`sweep`: its runs, its curves, and its labelled result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mcjax as mc
from mcjax.backend import threads
from mcjax.sweeps.curves import Judge, affordable_points, choose_points
from mcjax.sweeps.grid import label_of
from mcjax.sweeps.groups import Group
from tests.compilations import compilations, no_compilation
from tests.small_tasks import (
    KEY,
    UNIFORM,
    Corridor,
    Misbehaving,
    always,
    random_task,
    stay_or_leave,
)
from tests.workloads import GRID, assert_identical, build, sweep


@pytest.fixture(scope="module")
def runs():
    return sweep()


@pytest.fixture(scope="module")
def mixed():
    """Tasks of two sizes, one of them without tables, and prediction beside control."""
    settings = {
        "corridor": (Corridor(), mc.OnPolicyControl()),
        "prediction": (random_task(), mc.Prediction(UNIFORM)),
        "control": build(),
    }
    options = {"num_seeds": 2, "num_episodes": 3000, "points": [1, 300, 1024]}
    return settings, mc.sweep(KEY, lambda job: job, {"job": settings}, **options)


def test_every_run_is_what_train_gives_with_its_key(runs):
    assert runs.shape == (2, 3, 3) and runs.q.shape == (2, 3, 3, 6, 3)
    for place in np.ndindex(runs.shape):
        setting = {name: values[i] for (name, values), i in zip(GRID.items(), place, strict=False)}
        alone = mc.train(runs.keys[place], *build(**setting), num_episodes=3000)
        assert_identical(runs.result(place[-1], **setting), alone)
        assert_array_equal(runs.q[place], alone.q)
    assert len(np.unique(runs.num_steps[0, 0])) == 3


def test_a_run_does_not_depend_on_the_others(runs, monkeypatch):
    monkeypatch.setattr(threads, "num_threads", lambda: 5)
    with no_compilation():
        other = sweep({"epsilon": [0.3, 0.7], "discount": [0.9]}, num_seeds=40, points=3)
    for seed in range(3):
        assert_identical(
            other.result(seed, epsilon=0.3), runs.result(seed, epsilon=0.3, discount=0.9)
        )


def test_tables_and_schedules_are_mapped_with_one_compilation():
    def build(table, scale):
        return random_task(table), mc.OnPolicyControl(mc.schedules.Power(scale=scale))

    with compilations() as compiled:
        grid = {"table": range(3), "scale": np.float32([0.1, 10])}
        runs = mc.sweep(KEY, build, grid, num_seeds=1, num_episodes=500)
    assert compiled.count("jit(advance)") == 1
    assert_identical(
        runs.result(table=2, scale=0.1),
        mc.train(runs.keys[2, 0, 0], *build(2, 0.1), num_episodes=500),
    )
    assert_allclose(runs.optimum[:, 0], [mc.solve(random_task(i)).start_value for i in range(3)])
    assert np.isnan(runs.curve().low).all()


def test_static_choices_and_tasks_of_other_sizes_are_axes_too(mixed):
    settings, runs = mixed
    assert runs.q.shape == (3, 2, 8, 3) and runs.select(job="control").q.shape == (2, 6, 3)
    assert np.isnan(runs.q[0, :, :, 2]).all() and not runs.visits[1, :, 6:].any()
    for name, job in settings.items():
        alone = mc.train(runs.select(job=name).keys[1], *job, num_episodes=3000)
        assert_identical(runs.result(1, job=name), alone)
    defaults = [runs.select(job=name).curve().metric for name in settings]
    assert defaults == ["sampled_return", "rms_error", "exact_value"]
    assert np.isnan(runs.curve("exact_value").mean[0]).all() and np.isnan(runs.optimum[0])
    with pytest.raises(ValueError, match="states of different kinds"):
        _ = runs.state
    with pytest.raises(ValueError, match="needs a task with tables"):
        runs.select(job="corridor").curve("exact_value")


@pytest.mark.parametrize("name", ["prediction", "control"])
def test_a_curve_at_n_episodes_measures_a_run_of_n_episodes(mixed, name):
    (env, algorithm), runs = mixed[0][name], mixed[1].select(job=name)
    assert_array_equal(runs.episodes, [1, 300, 1024, 3000])
    for point, count in enumerate(runs.episodes):
        short = mc.train(runs.keys[1], env, algorithm, num_episodes=count)
        exact, v = mc.exact_values(env, short.policy), np.nan_to_num(short.v)
        expected = {
            "exact_value": exact.start_value,
            "start_estimate": v.mean(),
            "rms_error": np.sqrt(np.mean((v - exact.v) ** 2)),
            "start_squared_error": (v.mean() - exact.start_value) ** 2,
        }
        for metric, value in expected.items():
            assert_allclose(runs.curve(metric).runs[1, point], value, rtol=1e-4, atol=1e-6)


def test_the_sampled_return_is_that_of_the_latest_episodes(mixed):
    (env, algorithm), runs = mixed[0]["prediction"], mixed[1].select(job="prediction")
    history, curve = runs.result().history, runs.curve("sampled_return")
    late = history.episodes > 1024
    weights = np.diff(history.episodes, prepend=0)[late]
    assert_allclose(curve.runs[0, -1], np.average(history.mean_return[late], weights=weights), 1e-4)
    assert_allclose(curve.reference, mc.exact_values(env, algorithm.policy).start_value, 1e-6)


def test_the_band_is_students_interval_for_the_mean(runs):
    curve = runs.curve("sampled_return", level=0.9)
    values = curve.runs[1, 2, :, -1].astype(float)
    expected = stats.t.interval(0.9, 2, values.mean(), stats.sem(values))
    assert_allclose([curve.low[1, 2, -1], curve.high[1, 2, -1]], expected)
    assert_allclose(curve.reference[:, 0], [mc.solve(build(d)[0]).start_value for d in (0.5, 0.9)])


def test_policies_are_judged_together_as_one_by_one():
    env = stay_or_leave()
    policies = np.array([always(1), always(0), [[0.75, 0.25, 0]] * 6, always(1)])
    found = Judge(env).measure(policies, np.zeros((4, 6)))
    assert_allclose(found["exact_value"], [-1, -np.inf, -4, -1])


def test_points_are_spaced_as_asked():
    assert_array_equal(choose_points(4, "log", 10_000), [10, 100, 1000, 10_000])
    assert_array_equal(choose_points(4, "even", 1000), [250, 500, 750, 1000])
    assert_array_equal(choose_points(50, "even", 3), [1, 2, 3])
    assert [affordable_points([random_task(states=5000)], n) for n in (1, 300, 10**6)] == [
        2,
        10,
        20,
    ]
    assert_array_equal(choose_points(1, "log", 7), [7])
    assert_array_equal(choose_points([5, 2, 5], "log", 7), [2, 5, 7])


def test_selection_is_by_value(runs):
    chosen = runs.select(epsilon=[0.3, np.float32(0.05)], discount=3 * 0.3)
    assert chosen.axes == {"epsilon": (0.3, 0.05)}
    assert_array_equal(chosen.v, runs.v[1, [2, 0]])
    assert_array_equal(chosen.state.q.mean, runs.state.q.mean[1, [2, 0]])
    assert_array_equal(chosen.history.episodes, runs.history.episodes[1, [2, 0]])
    assert runs.select(**runs.best()).shape == (3,)
    for wrong, message in [
        ({"epsilon": 0.2}, "has no 0.2: it has 0.05, 0.1, 0.3"),
        ({"epsilom": 0.1}, "did you mean epsilon"),
        ({"epsilon": 0.1}, "one label for discount"),
    ]:
        with pytest.raises(ValueError, match=message):
            runs.result(**wrong)


def test_the_best_setting_has_the_highest_value_or_the_lowest_error(runs):
    assert runs.best("sampled_return") == {"discount": 0.9, "epsilon": 0.05}
    errors = runs.curve("rms_error").mean[..., -1]
    assert runs.select(**runs.best("rms_error")).curve("rms_error").mean[-1] == errors.min()
    assert "discount=0.9" in repr(runs).splitlines()[2]


def test_frames_are_tidy(runs):
    final = runs.to_frame().set_index(["discount", "epsilon", "seed"])
    assert len(final) == 18 and final.num_steps[0.9, 0.1, 2] == runs.num_steps[1, 1, 2]
    means = (
        runs.to_frame(curves=True).groupby(["discount", "epsilon", "episodes"]).exact_value.mean()
    )
    assert_allclose(means.to_numpy().reshape(2, 3, -1), runs.curve().mean, rtol=1e-5)


def test_objects_on_an_axis_get_labels_that_differ(runs):
    tasks = [random_task(0), random_task(0, discount=0.9), random_task(0)]
    grid = {"env": tasks, "kind": [mc.OnPolicyControl]}
    same = mc.sweep(KEY, lambda env, kind: (env, kind(0.1)), grid, num_seeds=1, num_episodes=3000)
    assert len(set(same.axes["env"])) == 3 and same.axes["kind"] == ("OnPolicyControl",)
    assert_array_equal(same.select(kind=mc.OnPolicyControl).q[2, 0], runs.q[1, 1, 0])


def test_a_rule_stops_each_run_where_train_would():
    options = {"num_episodes": 10**7, "stop": mc.stop.StablePolicy(3)}
    runs = sweep({"epsilon": [0.2]}, **options)
    assert len(np.unique(runs.num_episodes)) > 1
    assert_identical(runs.result(2), mc.train(runs.keys[0, 2], *build(epsilon=0.2), **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {}}, "grid is empty"),
        ({"grid": [0.1]}, "grid must be a dict"),
        ({"grid": {"epsilon": []}}, "epsilon has 0 values"),
        ({"grid": {"epsilon": 0.1}}, "epsilon must be a list"),
        ({"grid": {"epsilon": [0.1, 0.1]}}, "0.1 twice"),
        ({"grid": {"epsilon": [np.nan]}}, "nan as a value"),
        ({"grid": {"epsilom": [0.1]}}, "did you mean epsilon"),
        ({"grid": {"seed": [1]}}, "cannot be called 'seed'"),
        ({"grid": {**GRID, "epsilon": [0.1, 1.5]}}, "discount=0.5, epsilon=1.5: epsilon is 1.5"),
        ({"grid": {"discount": [0.9, -1]}}, "discount is -1"),
        ({"grid": {"discount": range(999), "epsilon": range(999)}}, "above the limit"),
        ({"num_seeds": 0}, "num_seeds must be"),
        ({"num_seeds": 2**20, "grid": {"epsilon": np.linspace(0, 1, 99)}}, "GB of memory"),
        ({"points": [5000]}, "A point is 5,000"),
        ({"spacing": "linear"}, "spacing must be one of"),
        ({"checkpoint": 3}, "checkpoint must be the path"),
    ],
)
def test_bad_input_fails_before_any_run_starts(options, message, monkeypatch):
    monkeypatch.delattr(Group, "work")
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**options)


def test_a_bad_build_fails_before_any_run_starts(monkeypatch):
    @mc.struct
    class Untyped(Corridor):
        def step(self, key, state, action):
            return state, jnp.zeros(2), False

    monkeypatch.delattr(Group, "work")
    for build_with, message in [
        (lambda x, y: None, "missing a required argument: 'y'"),
        (lambda x: build()[0], r"must return \(env, algorithm\)"),
        (lambda x: (Untyped(), mc.OnPolicyControl()) if x else build(), "With x=1: .*reward"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mc.sweep(KEY, build_with, {"x": [0, 1]}, num_seeds=1, num_episodes=1)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(sweep)()


def test_a_fault_during_a_run_names_its_setting():
    def build(goes_to):
        return Misbehaving(goes_to=goes_to), mc.Prediction(np.zeros(4, int), at_cut="keep")

    with pytest.raises(
        ValueError, match="With goes_to=9 and seed 0: step went to state 9"
    ) as error:
        mc.sweep(KEY, build, {"goes_to": [2, 9]}, num_seeds=1, num_episodes=10)
    assert error.value.result.shape == (2, 1)
    assert "curve() has the earlier points" in repr(error.value.result)


def test_a_function_that_leaves_its_range_fails_before_any_run(monkeypatch):
    monkeypatch.setattr(Group, "work", None)
    with pytest.raises(ValueError, match=r"With epsilon='wrong': epsilon is outside \[0, 1\]"):
        sweep({"epsilon": {"right": 0.1, "wrong": lambda episodes: episodes / 2000}})


def test_build_may_change_one_array_for_each_setting():
    env, policy = random_task(), np.zeros(UNIFORM.shape)

    def build(action):
        policy[:] = always(action)
        return env, mc.Prediction(policy)

    runs = mc.sweep(KEY, build, {"action": [0, 2]}, num_seeds=1, num_episodes=10)
    assert_array_equal(runs.policy[:, 0], [always(0), always(2)])
    assert runs.select(action=np.array([2])).axes == {"action": (2,)}


def test_labels_are_the_same_in_every_process():
    assert label_of(functools.partial(build)) == "functools.partial(<function build>)"
