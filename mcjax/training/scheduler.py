"""Taking a run, or a sweep's group of runs, forward from the host in slices that report back.

Randomness depends only on the count of episodes, so slices and threads change no result.
"""

import collections
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.backend import threads
from mcjax.core import Count
from mcjax.training.run import SHARES_A_STAGE, Goal, Plan, Run

# How long compiled code runs before the host looks at the clock, the progress bar and Ctrl-C.
SLICE_SECONDS = 0.2


class Programs(NamedTuple):
    """The functions of these names, compiled and given their job. Their arrays may be `[run]`.

    Nothing calls `fork` or `join` before a run reaches a stage, so a short run compiles neither.
    """

    advance: Callable[[Run, Goal], tuple[Run, Plan]]
    fork: Callable[[Run, Goal, Count], tuple[Run, Goal, Array]]
    join: Callable[[Run, Run, Run, Goal], Run]


class Scheduler:
    """For jobs of one kind. XLA keeps a loop on one core, so each share gets one of the `cores`."""

    def __init__(self, merges: bool, cores: int) -> None:
        self._merges, self._cores = merges, cores
        self._steps = 2.0**16  # of work in a slice, going by the time that slices have taken

    def slices(
        self, programs: Programs, run: Run, budget: ArrayLike, *, whole_only: bool
    ) -> Iterator[Run]:
        """Yield the run after each slice. It could be saved there, and resumed."""
        each = np.ones(np.shape(budget), bool)
        goal = Goal(Count.of(budget), each & whole_only, each * self._steps, ~each)
        while True:
            began, goal = time.perf_counter(), goal._replace(steps=each * self._steps)
            run, following = programs.advance(run, goal)
            batch, share = map(np.any, jax.device_get(following))
            self._adjust(time.perf_counter() - began, used_up=batch)
            yield run
            if share:
                for run in self._stages(programs, run, jax.device_put(goal)):  # noqa: B020
                    yield run
            elif not batch:
                return

    def _adjust(self, seconds: float, used_up: ArrayLike) -> None:
        self._steps = max(self._steps * min(SLICE_SECONDS / seconds, 8 if used_up else 1), 2.0**8)

    def _stages(self, programs: Programs, run: Run, goal: Goal) -> Iterator[Run]:
        """Fork, advance and join, for as long as stages follow each other."""
        base, first, forked = run, run.totals.episodes, 0
        most = math.inf if self._merges else SHARES_A_STAGE
        pending: collections.deque[Future[tuple[Run, Plan]]] = collections.deque()
        # One share waits in line, so that no core is idle during a join.
        in_line = self._cores + (self._cores > 1)
        with threads.Threads(self._cores) as pool:
            while True:
                while forked < most and len(pending) < in_line:
                    share, own_goal, size = programs.fork(base, goal, first)
                    if not np.asarray(size).any():
                        break
                    pending.append(pool.submit(programs.advance, share, own_goal))
                    first, forked = own_goal.budget, forked + 1
                if not pending:
                    break
                run = programs.join(base, run, pending.popleft().result()[0], goal)
                if self._merges or (forked == most and not pending):
                    base, forked = run, 0
                    yield run
        if forked:  # a stage that the budget cut short
            yield run
