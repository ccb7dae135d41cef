"""Each notebook runs from a clean kernel, and the numbers behind its figures are right."""

import importlib.util
import json
from pathlib import Path

import nbformat
import pytest

from tests import published

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))

# Figure 5.4's billion episodes would take as long as all the rest.
SHORTER = {
    "1_blackjack": ("3_000_000_000", "50_000_000"),
    "2_importance_sampling": ("longest = 10**8", "longest = 10**7"),
}

PREAMBLE = f"""
import runpy
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
published = runpy.run_path({published.__file__!r})
"""

# These run in the notebook's kernel, after its last cell.
CHECKS = {
    "1_blackjack": """
assert_allclose([exact.start_value, best.start_value], [-0.35011115, -0.04311311], atol=1e-8)
assert_allclose(exact.v[hand], -0.2772041918, atol=1e-9)
assert np.nanmax(env.as_table(abs(many.v - exact.v) / many.v_stderr)) < 4.5
errors = [np.nanmean(env.as_table(run.v - exact.v) ** 2) for run in (few, many)]
assert 20 < errors[0] / errors[1] < 125
sticks = env.as_table(best.policy)[..., 0]
assert_array_equal(12 + sticks.argmax(1), published["BLACKJACK_THRESHOLDS"])
assert 0 <= loss < 5e-4
""",
    # The ranges hold 98% of the means of 100 runs, and 90% of single runs, in a plain simulation.
    "2_importance_sampling": """
curve = errors.curve("start_squared_error")
at = dict(zip(curve.episodes.tolist(), curve.mean.T))
for episodes, low, high in [
    (1, [1.86, 0.119], [47.9, 0.282]),
    (10, [0.561, 0.394], [2.29, 0.636]),
    (100, [0.069, 0.063], [0.150, 0.123]),
    (10_000, [0.00071, 0.00067], [0.00137, 0.00129]),
]:
    assert (0.85 * np.array(low) < at[episodes]).all(), (episodes, at[episodes])
    assert (at[episodes] < 1.15 * np.array(high)).all(), (episodes, at[episodes])
curve = wild.curve("start_estimate")
assert_allclose(curve.reference, 1)
for episodes, low, high in [(100, 0.16, 1.78), (10**4, 0.526, 1.48), (10**6, 0.742, 1.29)]:
    assert low < np.median(curve.runs[0, :, abs(curve.episodes - episodes).argmin()]) < high
assert np.median(curve.runs[..., -1]) < 1
miss = {name: abs(each.value - half_greedy.start_value) for name, each in report.estimates.items()}
plain = min(miss.pop("ordinary"), miss.pop("weighted"))
assert max(miss.values()) < plain and not report.reliable
""",
    "3_grid_world": """
assert_allclose(mc.exact_values(small, basic.policy).v, mc.solve(small).v)
assert_array_equal(first, small.read_policy(published["ZHAO_INITIAL_POLICY"]))
assert_array_equal(arrows, grid.read_policy(published["ZHAO_GREEDY_POLICY"]))
for name, run in by_length.items():
    assert_allclose(grid.as_table(run.v), printed["figure 5.4"][name], atol=0.0501)
assert abs(loss) < 0.01

def gaps(solutions, figure):
    tables = [grid.as_table(solution.v) for solution in solutions.values()]
    return abs(np.array(tables) - list(printed[figure].values()))

assert_allclose(gaps(consistent, "figure 5.6").max(), 1.46, atol=0.005)
refitted = {name: mc.exact_values(fitted, policy) for name, policy in softened.items()}
assert (np.array([gaps(refitted, "figure 5.6"), gaps(soft, "figure 5.7")]) < 0.0501).sum() == 199
""",
    "4_racetrack": """
assert_allclose(best.start_value, -11.6946, atol=1e-4)
assert steps["Default"] < -1.05 * best.start_value < steps["Textbook, pessimistic"]
assert steps["Textbook"] > 500 and "could use only" in repr(textbook)
assert gloomy.history.mean_length[-1] < 200
inner = track.state_index(31, 8)
assert track.path(best.policy, start=inner) == [inner]
""",
    "5_your_own": """
assert_allclose(exact.v[1:-1], np.arange(-2, 3) / 3, atol=1e-12)
assert_allclose(sampled.v, exact.v, atol=0.02)
first, every = visits.curve("rms_error").mean[:, -1]
assert 0.025 < first < every < 0.045
assert race.best("rms_error")["method"] == "TD(0)"
""",
    "6_treatment_logs": """
assert_allclose([truths[0], best.start_value], [0.781845, 0.875142], atol=1e-6)
assert cautious.reliable and not bold.reliable
assert abs(cautious.value - truth) < cautious.interval[1] - cautious.interval[0]
assert cautious.bound[0] < truth < cautious.bound[1]
assert (np.diff(truths) > 0).all() and not reports["100% handed over"].reliable
""",
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_runs_and_its_numbers_are_right(path, monkeypatch):
    spec = importlib.util.spec_from_file_location("execute", ROOT / "notebooks" / "execute.py")
    spec.loader.exec_module(runner := importlib.util.module_from_spec(spec))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)

    notebook = nbformat.read(path, as_version=4)
    committed = count_pictures(notebook)
    if path.stem in SHORTER:
        long, short = SHORTER[path.stem]
        (cell,) = (cell for cell in notebook.cells if long in cell.source)
        cell.source = cell.source.replace(long, short)
    notebook.cells.append(nbformat.v4.new_code_cell(PREAMBLE + CHECKS[path.stem]))
    runner.execute(notebook)
    assert count_pictures(notebook) == committed > 0


def count_pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


def test_the_committed_files_are_small():
    assert [path.stem for path in NOTEBOOKS] == list(CHECKS)
    assert max(path.stat().st_size for path in NOTEBOOKS) < 300_000
    assert (ROOT / "docs" / "images" / "blackjack.png").stat().st_size < 150_000


def test_the_picture_in_the_readme_has_the_optimal_action_in_every_cell():
    assert "The charts differ in 0 of 200 cells." in NOTEBOOKS[0].read_text()


def test_the_notebook_has_the_printed_tables():
    printed = json.loads((ROOT / "notebooks" / "zhao_printed.json").read_text())
    for figure, word, tables in [
        ("figure 5.4", "length", published.ZHAO_BY_EPISODE_LENGTH),
        ("figure 5.6", "epsilon", published.ZHAO_CONSISTENT_BY_EPSILON),
        ("figure 5.7", "epsilon", published.ZHAO_OPTIMAL_BY_EPSILON),
    ]:
        assert printed[figure] == {f"{word} {key:g}": table for key, table in tables.items()}
