"""A group of runs that go from point to point together, and the records that they fill."""

import functools
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from mcjax.backend import compiler, placement, sizes
from mcjax.core import Count, Fault
from mcjax.core.pytree import from_host, replace, to_host
from mcjax.envs import follows_tables
from mcjax.results import Result
from mcjax.sweeps import devices
from mcjax.sweeps.curves import EXACT_METRICS, Judge
from mcjax.sweeps.families import Family, blame
from mcjax.training import scheduler
from mcjax.training.batch_loop import slots_in_use
from mcjax.training.conclusion import conclude, with_counts
from mcjax.training.job import Job
from mcjax.training.run import Run, advance, start
from mcjax.training.scheduler import Programs, Scheduler
from mcjax.training.shares import fork, join

_start, _conclude = devices.for_each_run(start), devices.for_each_run(conclude)
_PROGRAMS = devices.for_each_run(advance), devices.for_each_run(fork), devices.for_each_run(join)


class Records(NamedTuple):
    """What is known of runs, as NumPy arrays `[setting, seed, ...]`, or `[run, ...]` in a group."""

    result: Result  # at the last point reached
    curves: dict[str, np.ndarray]  # [point]
    reached: np.ndarray  # the number of points
    marks: np.ndarray  # [2]: the episodes and their total return, at the last whole batch by then
    entered: np.ndarray | None
    run: Run | None  # at the latest whole batch, if there is a checkpoint


class Runner:
    """A family, ready to run. Making one traces its code, and so finds the faults of its types."""

    def __init__(
        self, family: Family, names: list[str], seeds: np.ndarray, judges: dict[int, Judge] | None
    ) -> None:
        job, env = family.jobs[0], family.jobs[0].env
        self.family, self.names, self.seeds = family, names, seeds
        # The groups keep the cores busy, so a group's shares take turns.
        self._scheduler = Scheduler(job.merges, cores=1)
        each, count = sizes.runs_at_once(job.num_pairs, slots_in_use(job)), len(placement.devices())
        if not placement.on_cpu():  # where an idle run costs as much as any
            runs = -(-len(names) * len(seeds) // (count * devices.num_workers()))
            each = -(-runs // -(-runs // each))
        self.capacity = each * count
        self.shared = devices.everywhere(family.shared)
        self.judges: list[Judge] = []
        if judges is not None and follows_tables(env):
            for job in family.jobs:
                if id(job.env) not in judges:
                    judges[id(job.env)] = Judge(job.env)  # type: ignore[arg-type]
                self.judges.append(judges[id(job.env)])
        # With a budget of 0 nothing runs, but the main loop is compiled.
        with blame(names[0]):
            own = self.own(np.zeros((2, 1), int))
            run, nothing = self.start(own), np.zeros(self.capacity, int)
            with compiler.meanwhile(_conclude, self.shared, own, run):
                next(self.slices(own, run, nothing, whole_only=True))
            self._blank = to_host(run), self.conclude(own, run)[0]

    def own(self, places: np.ndarray) -> Job:
        """The jobs at `places` `[2, run]`, with idle copies to fill the group."""
        rows, seeds = places[:, np.arange(self.capacity) % places.shape[1]]
        return devices.by_run(self.family.own(rows, self.seeds[seeds]))

    def start(self, own: Job) -> Run:
        return _start(self.shared, own)

    def slices(self, own: Job, run: Run, budget: np.ndarray, *, whole_only: bool) -> Iterator[Run]:
        programs = Programs(*(functools.partial(each, self.shared, own) for each in _PROGRAMS))
        return self._scheduler.slices(programs, run, budget, whole_only=whole_only)

    def conclude(self, own: Job, run: Run) -> tuple[Result, Fault]:
        result, fault = to_host(_conclude(self.shared, own, run))
        return with_counts(result, Count.exact), fault

    def one_record(self, points: np.ndarray, resumable: bool) -> Records:
        """The record of a run that has not begun, with no leading axes."""
        run, result = jax.tree.map(lambda leaf: leaf[0], self._blank)
        metrics = ("sampled_return", *EXACT_METRICS * bool(self.judges))
        # In 64 bits, the last digit of an exact value depends on the runs solved along with it.
        curves = {name: np.full(len(points), np.nan, np.float32) for name in metrics}
        result = replace(result, history=result.history.until(points[-1]))
        return Records(
            result, curves, np.zeros((), int), np.zeros(2), run.entered, run if resumable else None
        )


class Group:
    """Runs of one family that have reached the same point. `places` `[2, run]` index `records`."""

    def __init__(
        self, runner: Runner, records: Records, places: np.ndarray, points: np.ndarray
    ) -> None:
        self._runner, self._records, self._places, self._points = runner, records, places, points
        self._count = places.shape[1]
        self._latest: Records = jax.tree.map(lambda leaf: leaf[*places], records)
        self._own, self._recorded = runner.own(places), self._latest
        self._run, self._slices = runner.start(self._own), self._go_through_points()
        if self._latest.run is not None:
            self._resume(self._latest.run)

    @property
    def finished(self) -> bool:
        return self._latest.reached[0] == len(self._points)

    @property
    def episodes_at_point(self) -> int:
        """The episodes of all its runs at the last point that they reached."""
        return self._count * int(np.append(0, self._points)[self._latest.reached[0]])

    @property
    def episodes(self) -> int:
        """Their progress. Runs that a rule has stopped count as having come to each point."""
        done = self._run.totals.episodes.exact()[: self._count].sum()
        return max(int(done), self.episodes_at_point)

    def work(self) -> Group:
        """Go on for about one slice of time."""
        deadline = time.perf_counter() + scheduler.SLICE_SECONDS
        while not self.finished and time.perf_counter() < deadline:
            next(self._slices)
        return self

    def _go_through_points(self) -> Iterator[None]:
        runner, own = self._runner, self._own
        for point in self._points[self._latest.reached[0] :]:
            budget = point * (np.arange(runner.capacity) < self._count)
            for run in runner.slices(own, self._run, budget, whole_only=True):
                self._check(run.fault)
                self._run = run
                yield
            if (run.totals.episodes.exact() < budget).any():
                # What the point cuts short is a side branch, so it changes nothing later.
                for run in runner.slices(own, self._run, budget, whole_only=False):  # noqa: B007
                    yield
            self._measure(own, run)
            yield

    def record(self) -> None:
        """Copy the runs into the family's records."""
        latest = self._latest
        if latest.run is not None:
            latest = latest._replace(run=to_host(self._run))
        elif latest is self._recorded:
            return
        self._recorded = latest

        def put(target: np.ndarray, source: np.ndarray) -> None:
            target[*self._places] = source[: self._count]

        jax.tree.map(put, self._records, latest)

    def _resume(self, saved: Run) -> None:
        begun = np.flatnonzero(saved.totals.episodes.positive)

        def overlay(fresh: np.ndarray, theirs: np.ndarray) -> np.ndarray:
            mixed = fresh.copy()
            mixed[begun] = theirs[begun]
            return mixed

        if len(begun):
            mixed = jax.tree.map(overlay, to_host(self._run), saved)
            self._run = devices.by_run(from_host(mixed, self._run))

    def _check(self, fault: Fault) -> None:
        for run in np.flatnonzero(np.asarray(fault.cause)[: self._count])[:1]:
            row, seed = self._places[:, run]
            with blame(f"{self._runner.names[row]} and seed {seed}"):
                jax.tree.map(lambda leaf: leaf[run], to_host(fault)).raise_if_any()  # noqa: B023

    def _measure(self, own: Job, run: Run) -> None:
        result, fault = self._runner.conclude(own, run)
        self._check(fault)
        latest, point = self._latest, self._latest.reached[0]
        episodes, gain = (self._marks(run) - latest.marks).T
        latest.curves["sampled_return"][:, point] = gain / np.where(episodes, episodes, np.nan)
        judges = [self._runner.judges[row] for row in self._places[0] if self._runner.judges]
        for judge in set(judges):
            runs = np.flatnonzero([theirs is judge for theirs in judges])
            for name, values in judge.measure(result.policy[runs], result.v[runs]).items():
                latest.curves[name][runs, point] = values
        self._latest = latest._replace(
            result=replace(result, history=result.history.until(self._points[-1])),
            reached=latest.reached + 1,
            marks=self._marks(self._run),
            entered=to_host(run.entered),
        )

    def _marks(self, run: Run) -> np.ndarray:
        return np.stack([run.totals.episodes.exact(), run.totals.gain], 1)[: self._count]
