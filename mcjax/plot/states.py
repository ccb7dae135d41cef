"""`values`, `policy` and `paths`: read the tables, and choose the picture that suits the task."""

from typing import Any

import numpy as np

from mcjax.core import checks
from mcjax.envs import Blackjack, Env, Racetrack, check_settings
from mcjax.envs.grid import GridTask
from mcjax.evaluation.intervals import as_range
from mcjax.plot import blackjack, canvas, maps

_MOST_NAMED_ACTIONS = 16


def values(
    env: Env, v: object, *, ax: canvas.Where = None, limits: tuple[float, float] | None = None
) -> Any:
    """Draw state values. NaN, and states in which no episode acts, are blank.

    Blackjack gets two surfaces, or two flat maps if `ax` is flat. A grid gets its map, a racetrack
    each cell's best value at any speed, and any other task a point for each state.

    Args:
        env: the task.
        v: `[S]`, a `Result` or a `Solution`; for a grid also `[rows, columns]`. A dictionary of
            these gives titled panels on one scale.
        ax: one `Axes` a panel, or one to divide among them. By default a new figure.
        limits: the low and the high end of the scale. By default those of the values.

    Returns:
        The `Axes`, or an array `[panel]` of them.
    """
    draw, _ = _pictures(env)
    tables = {title: _read_values(env, each) for title, each in canvas.named("v", v).items()}
    axes = draw(env, tables, _scale(np.array(list(tables.values())), limits), ax)
    return axes[0] if len(axes) == 1 else axes


def policy(env: Env, policy: object, *, ax: canvas.Where = None) -> Any:
    """Draw a policy. Given a `Result`, the states that it never visited are blank.

    Blackjack gets the charts of Sutton and Barto's figure 5.2. A grid gets an arrow for each
    action, sized by its probability, so ties show. A racetrack gets `paths`, and any other task a
    map of the probabilities.

    Args:
        env: the task.
        policy: probabilities `[S, A]`, action numbers `[S]`, a `Result` or a `Solution`. A
            dictionary of these gives titled panels.
        ax: one `Axes` a panel, or one to divide among them. By default a new figure.

    Returns:
        The `Axes`, or an array `[panel]` of them.
    """
    (_, draw), given = _pictures(env), canvas.named("policy", policy)
    tables = {title: _read_policy(env, each) for title, each in given.items()}
    axes = draw(env, tables, ax)
    return axes[0] if len(axes) == 1 else axes


def paths(env: Racetrack, driver: object, *, ax: canvas.Where = None) -> Any:
    """Draw where a car goes from each start cell, with the likeliest actions and no noise.

    `driver` is a policy `[S, A]` or anything else that `policy` takes; `ax` and what is returned
    are also as there. A cross marks the last cell before a crash.
    """
    if not isinstance(env, Racetrack):
        raise TypeError(f"paths draws a Racetrack, got {type(env).__name__}: use plot.policy.")
    return policy(env, driver, ax=ax)


def _pictures(env: Env) -> tuple[Any, Any]:
    """The functions that draw this task's values and its policies."""
    check_settings(env)
    if isinstance(env, Blackjack):
        return blackjack.draw_values, blackjack.draw_policies
    if isinstance(env, GridTask):
        return maps.grid_values, maps.grid_policies
    if isinstance(env, Racetrack):
        return maps.track_values, maps.track_policies
    return _numbered_values, _numbered_policies


def _read_values(env: Env, given: object) -> np.ndarray:
    table = np.asarray(checks.as_array("v", getattr(given, "v", given)), float)
    if isinstance(env, GridTask) and table.shape == env.grid_shape:
        table = table.ravel()
    checks.check_shape("v", table, (env.num_states,), "[states]")
    return np.where(env.live_states, table, np.nan)


def _read_policy(env: Env, given: Any) -> np.ndarray:
    """`[S, A]`, with NaN rows for the states to leave blank."""
    probs, known = env._read_policy(getattr(given, "policy", given)), env.live_states
    if hasattr(given, "q"):
        known = known & ~np.isnan(given.q).all(-1)
    return np.where(known[:, None], probs, np.nan)


def _scale(tables: np.ndarray, limits: tuple[float, float] | None) -> Any:
    if limits is None:
        finite = tables[np.isfinite(tables)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
        limits = (low, high) if low < high else (low - abs(low) - 1, high + abs(high) + 1)
    return canvas.matplotlib("colors").Normalize(*as_range("limits", limits))


def _numbered_values(env: Env, tables: canvas.Tables, scale: Any, ax: canvas.Where) -> np.ndarray:
    """By state number, for a task that has no picture of its own."""
    axes = _numbered_panels(env, tables, ax, height=2.8)
    room = 0.06 * (scale.vmax - scale.vmin)
    for each, table in zip(axes, tables.values(), strict=True):
        canvas.tidy(each)
        each.plot(table, "o", color=canvas.BLUE, markersize=6 if len(table) <= 60 else 2)
        each.set(ylabel="value", ylim=(scale.vmin - room, scale.vmax + room))
    return axes


def _numbered_policies(env: Env, tables: canvas.Tables, ax: canvas.Where) -> np.ndarray:
    actions = range(env.num_actions)
    axes = _numbered_panels(env, tables, ax, height=min(1.5 + 0.2 * len(actions), 4), margin=0.8)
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


def _numbered_panels(
    env: Env, tables: canvas.Tables, ax: canvas.Where, *, height: float, margin: float = 0
) -> np.ndarray:
    width = 6.5 if len(tables) == 1 else 3.2
    axes = canvas.panels(ax, list(tables), (width, height), margin=margin)
    for each in axes:
        each.set(xlabel="state", xlim=(-0.5, env.num_states - 0.5))
        each.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return axes
