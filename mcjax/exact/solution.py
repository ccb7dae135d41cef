"""What the exact solvers return."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np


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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """A policy and its exact values, as NumPy float64.

    Attributes:
        v: `[S]`, 0 in terminal states.
        q: `[S, A]`, 0 in terminal states, and elsewhere NaN for illegal actions.
        policy: `[S, A]` probabilities. From `solve` with a horizon, those of the first step.
        start_value: the mean of `v` over the start distribution.
        plan: from `solve` with a horizon, the greedy actions of every step; otherwise None.
    """

    v: np.ndarray
    q: np.ndarray
    policy: np.ndarray
    start_value: float
    plan: Plan | None = None

    def __repr__(self) -> str:
        states, actions = self.q.shape
        limit = "" if self.plan is None else f", horizon={len(self.plan)}"
        return f"Solution(start_value={self.start_value:.8g}, {states=}, {actions=}{limit})"
