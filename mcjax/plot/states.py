"""`values`, `policy` and `paths`: read the tables, and choose the picture that suits the task."""

from types import ModuleType
from typing import Any

import numpy as np

from mcjax.core import checks
from mcjax.envs import Blackjack, Env, Racetrack
from mcjax.envs.base import check_settings
from mcjax.envs.grid import GridTask
from mcjax.plot import blackjack, canvas, general, grids, racetrack

_VIEWS = ((Blackjack, blackjack), (GridTask, grids), (Racetrack, racetrack), (Env, general))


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
    view = _drawing_module(env)
    tables = {title: _read_values(env, each) for title, each in canvas.named("v", v).items()}
    return _one_or_all(view.draw_values(env, tables, _scale(list(tables.values()), limits), ax))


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
    view, given = _drawing_module(env), canvas.named("policy", policy)
    tables = {title: _read_policy(env, each) for title, each in given.items()}
    return _one_or_all(view.draw_policies(env, tables, ax))


def paths(env: Racetrack, driver: object, *, ax: canvas.Where = None) -> Any:
    """Draw where a car goes from each start cell, with the likeliest actions and no noise.

    `driver` is a policy `[S, A]` or anything else that `policy` takes; `ax` and what is returned
    are also as there. A cross marks the last cell before a crash.
    """
    if not isinstance(env, Racetrack):
        raise TypeError(f"paths draws a Racetrack, got {type(env).__name__}: use plot.policy.")
    return policy(env, driver, ax=ax)


def _drawing_module(env: Env) -> ModuleType:
    check_settings(env)
    return next(view for kind, view in _VIEWS if isinstance(env, kind))


def _one_or_all(axes: np.ndarray) -> Any:
    return axes[0] if len(axes) == 1 else axes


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


def _scale(tables: list[np.ndarray], limits: tuple[float, float] | None) -> Any:
    if limits is None:
        finite = np.array(tables)[np.isfinite(np.array(tables))]
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
        limits = (low, high) if low < high else (low - abs(low) - 1, high + abs(high) + 1)
    ends = checks.as_array("limits", limits)
    if ends.shape != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(f"limits is {limits!r}: give two finite numbers, the lower one first.")
    return canvas.matplotlib("colors").Normalize(*ends)
