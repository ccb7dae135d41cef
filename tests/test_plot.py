"""What the plots draw, read back from their artists."""

import dataclasses
import subprocess
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.patches import Circle, FancyArrow, Rectangle
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from benchmarks.tasks import random_mdp
from tests import published

KEY = jax.random.key(0)
# As a formula this is an error, and a legend would drop it for its underscore.
AWKWARD = r"_cost $\nonsense$"


@pytest.fixture(autouse=True)
def every_figure_renders():
    plt.switch_backend("agg")
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()
    finally:
        plt.close("all")


def image(ax):
    return np.ma.filled(ax.images[-1].get_array().astype(float), np.nan)


def texts(artists):
    return [artist.get_text().replace(r"\$", "$") for artist in artists]


def legend(ax):
    return texts(ax.get_legend().get_texts())


def arrows(ax):
    """Each arrow's length, by its cell's row and column and its direction (down, right)."""
    found = {}
    for patch in ax.patches:
        if isinstance(patch, FancyArrow):
            tip, tail = patch.get_xy()[0][::-1], patch.get_xy()[3:5].mean(0)[::-1]
            length = np.linalg.norm(tip - tail)
            found[*np.round([*tail, *(tip - tail) / length]).astype(int).tolist()] = length
    return found


def unvisited(solution, states):
    v, q = solution.v.copy(), solution.q.copy()
    v[states] = q[states] = np.nan
    return dataclasses.replace(solution, v=v, q=q)


def test_matplotlib_is_imported_only_on_use(monkeypatch):
    code = "import sys, mcjax; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib.pyplot", None)
        with pytest.raises(ModuleNotFoundError, match="plot extra"):
            mc.plot.policy(mc.envs.GridWorld(), [0] * 25)


def test_the_blackjack_chart_is_figure_5_2():
    env = mc.envs.Blackjack()
    soft, hard = mc.plot.policy(env, mc.solve(env).policy)
    assert (soft.get_title(), hard.get_title()) == ("Usable ace", "No usable ace")
    lowest = [12 + image(ax).argmax(0) for ax in (hard, soft)]
    assert_array_equal(lowest, published.BLACKJACK_THRESHOLDS)
    assert texts(soft.get_yticklabels())[0] == "12"
    assert not soft.yaxis_inverted()
    assert legend(hard) == ["stick", "hit"]


def test_blackjack_values_are_surfaces_or_maps_with_blanks():
    env = mc.envs.Blackjack()
    found = unvisited(mc.solve(env), env.state_index(13, 5, True))
    assert [ax.name for ax in mc.plot.values(env, {"a": found, "b": found.v})] == ["3d"] * 4
    host = plt.subplots()[1]
    soft, hard = mc.plot.values(env, found, ax=host)
    assert soft in host.child_axes
    assert_array_equal([image(hard), image(soft)], env.as_table(found.v))
    assert np.argwhere(np.isnan(image(mc.plot.policy(env, found)[0]))).tolist() == [[1, 4]]


def test_grid_values_are_printed_on_one_scale():
    env, table = mc.envs.GridWorld(), published.ZHAO_BY_EPISODE_LENGTH[100]
    exact, printed = mc.plot.values(env, {AWKWARD: mc.solve(env), "half": np.array(table) / 2})
    assert texts(exact.texts) == [f"{value:.1f}" for value in np.ravel(table)]
    assert_allclose([exact.images[-1].get_clim(), printed.images[-1].get_clim()], [[1.15, 10]] * 2)
    assert texts([exact.title]) == [AWKWARD]


def test_arrows_show_probabilities_and_ties():
    env = mc.envs.GridWorld(["...T"])
    policy = [[0, 0.5, 0.5, 0, 0], [0.1, 0.9, 0, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 1]]
    given = plt.subplots()[1]
    assert mc.plot.policy(env, policy, ax=given) is given
    drawn = arrows(given)
    assert len(drawn) == 5
    assert drawn[0, 0, 0, 1] == pytest.approx(drawn[0, 0, 1, 0])
    assert drawn[0, 1, -1, 0] < drawn[0, 0, 0, 1] < drawn[0, 1, 0, 1] < drawn[0, 2, 0, -1]
    assert [patch.center for patch in given.patches if isinstance(patch, Circle)] == [(3, 0)]


@pytest.mark.parametrize(
    ("name", "shape", "live", "first_move", "danger"),
    [
        ("FrozenLake-v1", (4, 4), 11, (0, 0, 0, -1), "hole"),
        ("CliffWalking-v1", (4, 12), 37, (3, 0, -1, 0), "cliff"),
    ],
)
def test_gymnasium_tasks_are_grids(name, shape, live, first_move, danger):
    env = mc.from_gymnasium(name, discount=0.99)
    best = mc.solve(env)
    ax = mc.plot.policy(env, best.policy)
    assert len(arrows(ax)) == live
    assert first_move in arrows(ax)
    assert legend(ax) == [danger, "goal", "start"]
    table = image(mc.plot.values(env, best.v))
    assert (table.shape, np.isfinite(table).sum()) == (shape, live)


def test_a_large_grid_has_a_scale_in_place_of_numbers():
    env = mc.envs.GridWorld(["." * 19 + "T"] * 8)
    ax = mc.plot.values(env, np.arange(160))
    assert not ax.texts
    assert ax.images[-1].colorbar is not None


def test_racetrack_paths_finish_crash_or_run_out_of_estimates():
    env = mc.envs.Racetrack(["..F", "..#", "S##"], noise=0)
    best, start = mc.solve(env), env.state_index(2, 0)
    (line,) = mc.plot.paths(env, best.policy).lines
    assert line.get_xydata()[0].tolist() == [0, 2]
    assert len(line.get_xydata()) == 1 - best.start_value
    assert line.get_xydata()[-1, 0] >= 2

    crashing = best.policy.argmax(-1)
    crashing[start] = env.action_index("up +0, right +1")
    assert "crashes or stops" in legend(mc.plot.policy(env, crashing))
    assert "no estimate here" in legend(
        mc.plot.paths(env, unvisited(best, env.path(best.policy)[1]))
    )
    table = image(mc.plot.values(env, best))
    assert table[2, 0] == best.start_value
    assert np.isnan(table[2, 1])


def test_any_other_task_is_drawn_by_state_number():
    env = random_mdp(0)
    found = unvisited(mc.solve(env), 2)
    assert_array_equal(mc.plot.values(env, found).lines[0].get_ydata(), found.v)
    ax = mc.plot.policy(env, found)
    assert_array_equal(image(ax).T, np.where(np.isnan(found.q), np.nan, found.policy))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("state", "action")
    for constant in (np.nan, 0, 3):
        mc.plot.values(env, np.full(6, constant))


@pytest.fixture(scope="module")
def runs():
    def build(loop, epsilon):
        env = mc.envs.InfiniteVariance(loop_prob=loop, discount=0.9)
        return env, mc.OnPolicyControl.textbook(epsilon)

    grid = {"loop": {AWKWARD: 0.2, "long": 0.8}, "epsilon": [0.1, 0.5, 1.0]}
    return mc.sweep(KEY, build, grid, num_seeds=4, num_episodes=100, points=5)


def test_curves_have_means_bands_and_the_optimum(runs):
    curve, ax = runs.curve("sampled_return"), mc.plot.curves(runs, "sampled_return")
    assert_allclose([line.get_ydata() for line in ax.lines[:6]], curve.mean.reshape(6, -1))
    assert_allclose([line.get_ydata()[0] for line in ax.lines[6:]], runs.optimum.ravel())
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([band.min(), band.max()], [curve.low[0, 0].min(), curve.high[0, 0].max()])
    assert legend(ax)[0] == f"{AWKWARD}, epsilon 0.1"
    assert legend(ax)[-2:] == ["95% band of the mean", "exact optimum"]
    assert len({(line.get_color(), line.get_linestyle()) for line in ax.lines[:6]}) == 6
    assert mc.plot.curves(runs, "rms_error").get_yscale() == "log"


def test_curves_of_each_seed_and_of_one_result(runs):
    one = runs.select(loop="long", epsilon=0.5)
    ax = mc.plot.curves(one, "sampled_return", each_seed=True)
    assert_allclose([line.get_ydata() for line in ax.lines[:-1]], one.curve("sampled_return").runs)
    result = one.result()
    history, exact = mc.plot.curves(result, exact=0.7).lines
    assert_allclose(history.get_ydata(), result.history.mean_return)
    assert exact.get_ydata()[0] == 0.7


def test_the_heat_map_frames_the_best(runs):
    ax = mc.plot.heatmap(runs, "sampled_return")
    final = runs.curve("sampled_return").mean[..., -1]
    assert_allclose(image(ax), final)
    assert texts(ax.get_yticklabels()) == [AWKWARD, "long"]
    (frame,) = (patch for patch in ax.patches if isinstance(patch, Rectangle))
    assert_allclose(frame.get_center()[::-1], np.unravel_index(final.argmax(), (2, 3)), atol=1e-9)
    assert image(mc.plot.heatmap(runs.select(loop="long"))).shape == (1, 3)


@pytest.fixture(scope="module")
def log():
    actions = np.arange(1000) % 4
    return mc.read_episodes(
        {
            "state": ["<b>ill</b>"] * 1000,
            "action": actions,
            "reward": np.random.default_rng(0).normal(actions),
            "behavior_prob": np.full(1000, 0.25),
        }
    )


def test_estimates_show_intervals_and_verdicts(log):
    good, unseen = mc.evaluate(log, [[0.25] * 4]), mc.evaluate(log, [[0, 0, 0, 0.5, 0.5]])
    ax = mc.plot.estimates(good, exact=1.5)
    assert texts(ax.get_yticklabels())[:2] == ["ordinary", "weighted *"]
    assert_allclose(
        [*ax.lines[2].get_xdata(), *ax.lines[3].get_xdata()], [*good.interval, good.value]
    )
    ax = mc.plot.estimates({AWKWARD: good, "b": unseen, "c": mc.evaluate(log, [[0, 0, 0, 0, 1]])})
    assert legend(ax) == ["reliable", "not reliable"]
    assert texts(ax.texts) == ["undefined"]


def test_weights_show_episodes_and_their_share_of_the_total(log):
    ax = mc.plot.weights(log, [[0.75, 0.25, 0, 0]])
    (counts, edges, _), (shares, _, _) = (patch.get_data() for patch in ax.patches)
    assert_allclose([counts[counts > 0], shares[shares > 0]], [[25, 25], [25, 75]], rtol=1e-5)
    assert_allclose(10 ** edges[:-1][counts > 0], [1, 3], rtol=0.1)
    assert "0 for 500 of 1,000" in ax.get_xlabel()
    assert not mc.plot.weights(log, [[0, 0, 0, 0, 1]]).patches


def test_a_report_in_a_notebook_escapes_the_labels(log):
    page = mc.evaluate(log, [[0, 0, 0, 0.5, 0.5]])._repr_html_()
    assert "NOT RELIABLE" in page
    assert "&lt;b&gt;ill" in page
    assert "<b>" not in page


def test_bad_input_is_named(runs, log):
    grid, zeros, report = mc.envs.GridWorld(), np.zeros(25), mc.evaluate(log, [[0.25] * 4])
    for error, message, call in [
        (ValueError, r"v has shape \(25, 5\)", lambda: mc.plot.values(grid, np.zeros((25, 5)))),
        (ValueError, "policy has shape", lambda: mc.plot.policy(grid, [0, 1])),
        (ValueError, "limits", lambda: mc.plot.values(grid, zeros, limits=(1, 0))),
        (ValueError, "empty", lambda: mc.plot.values(grid, {})),
        (ValueError, "2 axes", lambda: mc.plot.values(grid, zeros, ax=plt.subplots(2)[1])),
        (TypeError, "ax must be", lambda: mc.plot.values(grid, zeros, ax=plt.figure())),
        (TypeError, "mcjax.Env", lambda: mc.plot.values(zeros, grid)),
        (TypeError, "Racetrack", lambda: mc.plot.paths(grid, zeros)),
        (TypeError, "what sweep returns", lambda: mc.plot.curves(zeros)),
        (ValueError, "30 curves", lambda: mc.plot.curves(dict.fromkeys("abcde", runs))),
        (ValueError, "only", lambda: mc.plot.curves(runs.result(**runs.best()), "rms_error")),
        (ValueError, "one or two axes", lambda: mc.plot.heatmap(runs.select(**runs.best()))),
        (TypeError, "what evaluate returns", lambda: mc.plot.estimates(log)),
        (ValueError, "9 rows", lambda: mc.plot.estimates(report, exact=[1, 2])),
        (TypeError, "takes Episodes", lambda: mc.plot.weights(report, [0])),
    ]:
        with pytest.raises(error, match=message):
            call()
