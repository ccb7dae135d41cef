"""Tasks limited to H rewards, by backward induction."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcjax.exact.iteration import improve, look_ahead, taken
from mcjax.exact.model import Chain, Model


class Plan(Sequence[np.ndarray]):
    """`plan[t]` is the best action number `[S]` once `t` steps of the horizon have been taken.

    Only the rows that differ from the next step's are stored. `np.asarray(plan)` is `[H, S]`.
    """

    def __init__(self, horizon: int, rows_by_steps_left: dict[int, np.ndarray]) -> None:
        self._horizon = horizon
        self._steps_left = sorted(rows_by_steps_left)
        self._rows = rows_by_steps_left

    def __len__(self) -> int:
        return self._horizon

    def __getitem__(self, step: int | slice) -> Any:
        steps_left = range(self._horizon, 0, -1)[step]
        if isinstance(steps_left, range):
            return np.array([self[-left] for left in steps_left])
        stored = self._steps_left[bisect.bisect_right(self._steps_left, steps_left) - 1]
        return self._rows[stored].astype(np.int32)

    def __repr__(self) -> str:
        return f"Plan(horizon={self._horizon}, states={len(self._rows[1])})"


def limited_values(chain: Chain, discount: float, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Values `[S]` with `horizon` and `horizon - 1` steps left: `v_h = r + discount P v_{h-1}`."""
    v = np.zeros(len(chain.rewards))
    for _ in range(horizon):
        v, later = chain.rewards + discount * (chain.moves @ v), v
        size = chain.stakes + discount * (chain.moves @ np.abs(later))
        if _settled(v, later, size):
            break
    return v, later


def best_plan(
    model: Model, discount: float, epsilon: float, horizon: int
) -> tuple[np.ndarray, np.ndarray, Plan]:
    """The best values `[S]` with `horizon` and `horizon - 1` steps left, and their plan."""
    v, actions = np.zeros(len(model.legal)), model.legal.argmax(-1)
    rows, compact = {}, np.min_scalar_type(model.legal.shape[1] - 1)
    for steps_left in range(1, horizon + 1):
        ahead = look_ahead(model, v, discount, epsilon)
        best, gain = improve(ahead, model.legal, taken(ahead.worth, actions))
        if steps_left == 1 or gain.any():
            actions = np.where(gain > 0, best, actions)
            rows[steps_left] = actions.astype(compact)
        v, later = taken(ahead.worth, actions), v
        if _settled(v, later, taken(ahead.size, actions)):
            break
    return v, later, Plan(horizon, rows)


def _settled(v: np.ndarray, later: np.ndarray, size: np.ndarray) -> bool:
    # Waiting for equality could take for ever: the last bit can cycle.
    return bool(np.all(np.abs(v - later) <= 2 * np.finfo(float).eps * size))
