"""Values and policies by state number, for a task that has no picture of its own."""

from typing import Any

import numpy as np

from mcjax.envs import Env
from mcjax.plot import canvas

_MOST_NAMED_ACTIONS = 16


def draw_values(env: Env, tables: canvas.Tables, scale: Any, ax: canvas.Where) -> np.ndarray:
    axes = _panels(env, tables, ax, height=2.8)
    room = 0.06 * (scale.vmax - scale.vmin)
    for each, table in zip(axes, tables.values(), strict=True):
        canvas.tidy(each)
        each.plot(table, "o", color=canvas.BLUE, markersize=6 if len(table) <= 60 else 2)
        each.set(ylabel="value", ylim=(scale.vmin - room, scale.vmax + room))
    return axes


def draw_policies(env: Env, tables: canvas.Tables, ax: canvas.Where) -> np.ndarray:
    actions = range(env.num_actions)
    axes = _panels(env, tables, ax, height=min(1.5 + 0.2 * len(actions), 4), margin=0.8)
    colors = canvas.matplotlib("colors").LinearSegmentedColormap.from_list(
        "probability", ["#e6eef5", canvas.BLUE, "#002a44"]
    )
    for each, table in zip(axes, tables.values(), strict=True):
        image = each.imshow(table.T, colors, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        each.set_ylabel("action")
        each.yaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        if env.action_names and len(actions) <= _MOST_NAMED_ACTIONS:
            each.set_yticks(actions, [canvas.literal(env.describe_action(a)) for a in actions])
    canvas.color_bar(axes[-1], image, "probability")
    return axes


def _panels(
    env: Env, tables: canvas.Tables, ax: canvas.Where, *, height: float, margin: float = 0
) -> np.ndarray:
    width = 6.5 if len(tables) == 1 else 3.2
    axes = canvas.panels(ax, list(tables), (width, height), margin=margin)
    for each in axes:
        each.set(xlabel="state", xlim=(-0.5, env.num_states - 0.5))
        each.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return axes
