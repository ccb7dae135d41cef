"""Tasks that have a map: grids (Zhao's, FrozenLake, CliffWalking) and racetracks."""

from typing import Any

import numpy as np

from mcjax.envs.arguments import cells_of
from mcjax.envs.grid import GridTask
from mcjax.envs.racetrack import CHANGES, Racetrack, motion
from mcjax.plot import canvas

_LANDMARKS = {
    "#": ("forbidden", canvas.ORANGE),
    "H": ("hole", canvas.ORANGE),
    "C": ("cliff", canvas.ORANGE),
    "T": ("target", canvas.SKY),
    "G": ("goal", canvas.SKY),
    "S": ("start", canvas.GREY),
}
# As (right, down), the directions of an image's axes.
_DIRECTIONS = {"up": (0, -1), "right": (1, 0), "down": (0, 1), "left": (-1, 0)}
_MOST_NUMBERED_CELLS = 16
_TINT = 0.55
_TRACK_COLORS = {".": "#ebebeb", "S": (canvas.ORANGE, 0.6), "F": (canvas.PINK, 0.8)}


def grid_values(env: GridTask, tables: canvas.Tables, scale: Any, ax: canvas.Where) -> np.ndarray:
    axes = _grid_panels(env, tables, ax)
    numbered = max(env.grid_shape) <= _MOST_NUMBERED_CELLS
    for each, table in zip(axes, map(env.as_table, tables.values()), strict=True):
        image = each.imshow(table, cmap=canvas.COLOR_MAP, norm=scale, interpolation="nearest")
        if numbered:
            canvas.write_numbers(each, image, table, _number_form(scale), size=8)
        for (row, column), symbol in np.ndenumerate(cells_of(env.layout)):
            if symbol in _LANDMARKS and not np.isnan(table[row, column]):
                canvas.outline(each, row, column, _LANDMARKS[symbol][1])
    if not numbered:
        # The legend has the place at the side.
        each.figure.colorbar(image, ax=list(axes), location="bottom", shrink=0.6, label="value")
    return axes


def grid_policies(env: GridTask, tables: canvas.Tables, ax: canvas.Where) -> np.ndarray:
    axes = _grid_panels(env, tables, ax)
    for each, table in zip(axes, map(env.as_table, tables.values()), strict=True):
        for row, column, action in np.argwhere(table > 0).tolist():
            probs = table[row, column]
            color = canvas.INK if np.isclose(probs[action], probs.max()) else canvas.GREY
            shape = _symbol(env.describe_action(action), column, row, probs[action], color)
            shape.set_zorder(2 + probs[action] / 10)
            # Unlike add_patch, this leaves the limits alone, which is far quicker on a large map.
            each.add_artist(shape)
    return axes


def _grid_panels(env: GridTask, tables: canvas.Tables, ax: canvas.Where) -> np.ndarray:
    cells, (rows, columns) = cells_of(env.layout), env.grid_shape
    cell = min(0.55 if len(tables) == 1 else 0.43, 7 / max(rows, columns))
    size = columns * cell + 0.55, rows * cell + 0.8
    across = min(len(tables), 4, max(int(12 / size[0]), 1))
    axes = canvas.panels(ax, list(tables), size, columns=across, margin=1.1)
    present = {symbol: mark for symbol, mark in _LANDMARKS.items() if symbol in cells}
    colors = {symbol: (color, _TINT) for symbol, (_, color) in present.items()}
    _draw_maps(axes, cells, colors, "#cccccc")
    samples = {
        name: canvas.patch((color, _TINT), edgecolor=color) for name, color in present.values()
    }
    canvas.legend(axes[across - 1], samples)
    return axes


def _symbol(action: str, x: int, y: int, probability: float, color: str) -> canvas.Artist:
    """An arrow, or a ring for an action that has no direction. Its area is about proportional."""
    patches, size = canvas.matplotlib("patches"), np.sqrt(probability)
    if action not in _DIRECTIONS:
        return patches.Circle((x, y), 0.17 * size, fill=False, color=color, lw=1.6 * size)
    step = np.array(_DIRECTIONS[action])
    # A sure action is centred in its cell; shared ones leave from the centre.
    back = 0.3 * max(2 * probability - 1, 0) ** 2
    tail, length = np.array([x, y]) - back * step, 0.45 * size + back / 2
    head = {"head_width": 0.3 * size, "head_length": 0.26 * size, "length_includes_head": True}
    return patches.FancyArrow(
        *tail, *(length * step), width=0.07 * size, color=color, linewidth=0, **head
    )


def _number_form(scale: Any) -> str:
    """A format that fits a cell."""
    largest = max(abs(scale.vmin), abs(scale.vmax))
    if not 0.05 <= largest < 10_000:
        return "z.0e"
    return "z.2f" if largest <= 1 else "z.1f" if largest < 100 else "z.0f"


def track_values(env: Racetrack, tables: canvas.Tables, scale: Any, ax: canvas.Where) -> np.ndarray:
    axes = _track_panels(env, tables, ax)
    for each, table in zip(axes, tables.values(), strict=True):
        best = np.fmax.reduce(env.as_table(table), axis=(2, 3))
        image = each.imshow(best, cmap=canvas.COLOR_MAP, norm=scale, interpolation="nearest")
    canvas.color_bar(axes[-1], image, "value at the best speed")
    return axes


def track_policies(env: Racetrack, tables: canvas.Tables, ax: canvas.Where) -> np.ndarray:
    axes, moves = _track_panels(env, tables, ax), motion(env.track)
    samples = {
        "start": canvas.patch(_TRACK_COLORS["S"]),
        "finish": canvas.patch(_TRACK_COLORS["F"]),
    }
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
) -> dict[str, canvas.Artist]:
    """Draw one drive, and return its line and its last mark by their meanings."""
    finished, states = states[-1] == len(cars), states[states < len(cars)]
    if lost := unknown[states].any():
        finished, states = False, states[: unknown[states].argmax() + 1]
    places = cars[states, :2]
    if finished:
        last = int(states[-1])
        up, right = cars[last, 2:] + CHANGES[int(actions[last])]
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


def _track_panels(env: Racetrack, tables: canvas.Tables, ax: canvas.Where) -> np.ndarray:
    cells = cells_of(env.track)
    cell = min(3.8 / max(cells.shape), 0.4)
    size = cells.shape[1] * cell + 0.7, cells.shape[0] * cell + 0.8
    axes = canvas.panels(ax, list(tables), size, margin=1.5)
    _draw_maps(axes, cells, _TRACK_COLORS, "white")
    return axes


def _draw_maps(axes: np.ndarray, cells: np.ndarray, colors: dict[str, Any], lines: str) -> None:
    """Fill each of `cells` `[rows, columns]` whose symbol has one of the `colors`."""
    picture = np.zeros((*cells.shape, 4))
    for symbol, color in colors.items():
        picture[cells == symbol] = canvas.matplotlib("colors").to_rgba(color)
    for ax in axes:
        ax.imshow(picture, interpolation="nearest")
        canvas.rule_cells(ax, cells.shape, lines, 0.6)
        ax.set(xlabel="column", ylabel="row")
        for axis, size in zip((ax.yaxis, ax.xaxis), cells.shape, strict=True):
            axis.set_ticks(range(0, size, 1 if size <= _MOST_NUMBERED_CELLS else 5))
