"""Paths and values on a racetrack."""

from typing import Any

import numpy as np

from mcjax.envs.arguments import cells_of
from mcjax.envs.racetrack import CHANGES, Racetrack, motion
from mcjax.plot import canvas
from mcjax.plot.grids import draw_map

_COLORS = {".": "#ebebeb", "S": (canvas.ORANGE, 0.6), "F": (canvas.PINK, 0.8)}


def draw_values(env: Racetrack, tables: canvas.Tables, scale: Any, ax: canvas.Where) -> np.ndarray:
    axes = _panels(env, tables, ax)
    for each, table in zip(axes, tables.values(), strict=True):
        best = np.fmax.reduce(env.as_table(table), axis=(2, 3))
        image = each.imshow(best, cmap=canvas.COLOR_MAP, norm=scale, interpolation="nearest")
    canvas.color_bar(axes[-1], image, "value at the best speed")
    return axes


def draw_policies(env: Racetrack, tables: canvas.Tables, ax: canvas.Where) -> np.ndarray:
    axes, moves = _panels(env, tables, ax), motion(env.track)
    samples = {"start": canvas.patch(_COLORS["S"]), "finish": canvas.patch(_COLORS["F"])}
    for each, table in zip(axes, tables.values(), strict=True):
        unknown = np.isnan(table[:, 0])
        actions = np.where(unknown[:, None], env.legal_actions, table).argmax(-1)
        for start in moves.starts[~unknown[moves.starts]]:
            states = np.array(env.path(actions, start=start))
            samples |= _draw_path(each, moves.cars, states, actions, unknown)
    canvas.legend(axes[-1], samples)
    return axes


def _draw_path(
    ax: Any, cars: np.ndarray, states: np.ndarray, actions: np.ndarray, unknown: np.ndarray
) -> dict[str, "canvas.Artist"]:
    """Draw one drive, and return its line and its last mark by their meanings."""
    finished, states = states[-1] == len(cars), states[states < len(cars)]
    if lost := unknown[states].any():
        finished, states = False, states[: unknown[states].argmax() + 1]
    places = cars[states, :2]
    if finished:
        up, right = cars[states[-1], 2:] + CHANGES[actions[states[-1]]]
        places = np.vstack([places, places[-1] + (-up, right)])
    rows, columns = places.T
    # The last move may overshoot the map, which must not widen the picture.
    fixed = {"scalex": False, "scaley": False}
    color = canvas.BLUE if finished else canvas.RED
    (line,) = ax.plot(columns, rows, "o-", color=color, markersize=3, linewidth=1.2, **fixed)
    if finished:
        return {"path, a dot a step": line}
    mark = {"color": canvas.INK, "markerfacecolor": "white", "markeredgewidth": 1.3, "zorder": 3}
    (end,) = ax.plot(columns[-1], rows[-1], "o" if lost else "x", **mark, **fixed)
    return {"no estimate here" if lost else "crashes or stops": end}


def _panels(env: Racetrack, tables: canvas.Tables, ax: canvas.Where) -> np.ndarray:
    cells = cells_of(env.track)
    cell = min(3.8 / max(cells.shape), 0.4)
    size = cells.shape[1] * cell + 0.7, cells.shape[0] * cell + 0.8
    axes = canvas.panels(ax, list(tables), size, margin=1.5)
    for each in axes:
        draw_map(each, cells, _COLORS, "white")
    return axes
