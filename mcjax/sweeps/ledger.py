"""The records of a whole sweep: making them, finding what is left to do, and resuming them."""

import glob
import itertools
import time
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from mcjax.backend import limits, memory, threads
from mcjax.core import replace
from mcjax.storage.checkpoint import Checkpoint, Saved, by_name
from mcjax.storage.files import check_savable
from mcjax.sweeps import devices
from mcjax.sweeps.grid import Axes
from mcjax.sweeps.groups import Group, Records, Runner
from mcjax.sweeps.labelled import Block, Sweep
from mcjax.training.conclusion import diagnose


class Ledger:
    """`Records` for each runner, with every run in the place that the result gives it.

    It is the `Work` of a sweep.
    """

    def __init__(
        self,
        axes: Axes,
        keys: Array,
        runners: list[Runner],
        points: np.ndarray,
        resumable: bool,
        began: float,
    ) -> None:
        self._began = began
        self._axes, self._keys, self._runners, self.points = axes, keys, runners, points
        shapes = [(len(runner.names), len(keys)) for runner in runners]
        blanks = [runner.one_record(points, resumable) for runner in runners]
        if resumable:
            for blank in blanks:
                check_savable(blank.result.state)
        _check_memory(runners, blanks, len(keys), resumable)
        self._records: list[Records] = list(map(_repeated, blanks, shapes, strict=True))
        self._places = np.zeros((sum(settings for settings, _ in shapes), 2), np.int64)
        for number, runner in enumerate(runners):
            rows = np.arange(len(runner.names))
            self._places[runner.family.settings] = np.stack([0 * rows + number, rows], 1)
        owners = devices.owners(len(self._places), len(keys))
        self._owners = [owners[runner.family.settings] for runner in runners]
        judges = {judge for runner in runners for judge in runner.judges}
        self._optima = {judge: judge.optimum() for judge in judges}
        self._diagnoses: dict[tuple[Runner, int, int], tuple[str, ...]] = {}

    def progress(self) -> tuple[int, int]:
        """The episodes of this process's runs: up to the points they have reached, and in all."""
        reached = np.concatenate(
            [
                records.reached[ours]
                for records, ours in zip(self._records, self._ours(), strict=True)
            ]
        )
        return sum(np.append(0, self.points)[reached].tolist()), len(reached) * int(self.points[-1])

    def slices(self) -> Generator[int]:
        """Work on a group in each thread, and yield the count of episodes after each slice."""
        workers = devices.num_workers()
        done = before = self.progress()[0]
        waiting, pending = self._groups(workers), set[Future[Group]]()
        active: dict[Group, int] = {}  # with its episodes that are part of `done`
        try:
            with threads.Threads(workers) as pool:
                while True:
                    for group in itertools.islice(waiting, workers - len(active)):
                        active[group] = group.episodes_at_point
                        pending.add(pool.submit(group.work))
                    if not pending:
                        break
                    yield done
                    ready, pending = wait(pending, return_when=FIRST_COMPLETED)
                    for group in (future.result() for future in ready):
                        group.record()
                        done += (episodes := group.episodes) - active[group]
                        if group.finished:
                            del active[group]
                        else:
                            active[group] = episodes
                            pending.add(pool.submit(group.work))
        finally:
            for group in active:
                group.record()
        if done > before:
            yield done

    def _groups(self, workers: int) -> Iterator[Group]:
        """This process's unfinished runs, in groups small enough to keep all `workers` busy."""
        for runner, records, ours in zip(self._runners, self._records, self._ours(), strict=True):
            unfinished = ours & (records.reached < len(self.points))
            for reached in np.unique(records.reached[unfinished])[::-1]:
                places = np.array(np.nonzero(ours & (records.reached == reached)))
                count = workers * -(-places.shape[1] // (workers * runner.capacity))
                for part in np.array_split(places, min(count, places.shape[1]), axis=1):
                    yield Group(runner, records, part, self.points)

    def share(self) -> None:
        """Get the runs of the other processes."""
        for records, owners in zip(self._records, self._owners, strict=True):
            devices.share(records._replace(run=None), owners)

    def has_result(self) -> bool:
        return True

    def result(self) -> Sweep:
        blocks = tuple(map(self._block, self._runners, self._records, strict=True))
        places = self._places.reshape(*map(len, self._axes.values()), 2)
        return Sweep(
            blocks, places, self._keys, self.points, time.perf_counter() - self._began, self._axes
        )

    def resume_data(self) -> list[dict[str, np.ndarray]]:
        return [by_name(_without_results(records)) for records in self._records]

    def adopt(self, checkpoint: Checkpoint, saved: Saved) -> None:
        """Take the saved runs that are further on than ours."""
        sweep, resume, version = saved
        if not np.array_equal(sweep._places.reshape(-1, 2), self._places):
            raise checkpoint.refusal("has settings that share their compiled code in another way")
        for records, block, named in zip(self._records, sweep._blocks, resume, strict=True):
            theirs = checkpoint.rebuild(_without_results(records), named, version, leading=2)
            theirs = theirs._replace(result=block.result, curves=block.curves)
            ours = _advancement(records)[:, : sweep.shape[-1]]
            ahead: Any = np.nonzero(_advancement(theirs) > ours)
            # A state of the user's own may have come back as a dict, which sorts its fields.
            targets = by_name(records)
            for name, source in by_name(theirs).items():
                targets[name][*ahead, *map(slice, source.shape[2:])] = source[ahead]

    def _ours(self) -> list[np.ndarray]:
        return [owners == jax.process_index() for owners in self._owners]

    def _block(self, runner: Runner, records: Records) -> Block:
        def signs(row: int) -> tuple[str, ...]:
            # A trial takes time, and most runs stay as they are from one save to the next.
            known = runner, row, records.result.num_episodes[row, 0]
            if known not in self._diagnoses:
                self._diagnoses[known] = diagnose_first_seed(row)
            return self._diagnoses[known]

        def diagnose_first_seed(row: int) -> tuple[str, ...]:
            result, entered = jax.tree.map(
                lambda leaf: leaf[row, 0], (records.result, records.entered)
            )
            result = replace(result, history=result.history.trimmed())
            return diagnose(runner.family.jobs[row], result, entered)

        optimum = [self._optima[judge] for judge in runner.judges] or [np.nan] * len(runner.names)
        predicts = runner.family.jobs[0].algorithm.traits.predicts
        diagnoses = tuple(map(signs, range(len(runner.names))))
        return Block(records.result, records.curves, np.array(optimum), predicts, diagnoses)


def own_file(path: Path) -> Path:
    """Each process saves its runs to a file of its own."""
    index = jax.process_index()
    return path.with_name(f"{path.name}.process{index}") if index else path


def read_saved(
    checkpoint: Checkpoint, path: Path, num_seeds: int, num_episodes: int
) -> list[Saved]:
    """What all the processes that used `path` have saved, the longest first."""
    others = path.parent.glob(f"{glob.escape(path.name)}.process[0-9]*")
    saved = [found for file in (path, *sorted(others)) if (found := checkpoint.read(file))]
    for sweep, *_ in saved:
        if sweep.shape[-1] > num_seeds or sweep.episodes[-1] > num_episodes:
            raise checkpoint.refusal(
                f"is for {sweep.shape[-1]:,} seeds of {sweep.episodes[-1]:,} episodes, and "
                "num_seeds and num_episodes can only grow"
            )
    saved.sort(key=lambda found: -found.result.episodes[-1])
    for sweep, *_ in saved:
        if not np.array_equal(sweep.episodes, saved[0].result.episodes[: len(sweep.episodes)]):
            raise checkpoint.refusal("and the files of the other processes have different points")
    return saved


def _without_results(records: Records) -> Any:
    return records._replace(result=None, curves=None)  # type: ignore[arg-type]


def _advancement(records: Records) -> np.ndarray:
    assert records.run is not None
    return records.run.totals.episodes.exact() + records.reached


def _repeated(blank: Records, shape: tuple[int, int]) -> Records:
    return jax.tree.map(lambda leaf: np.full((*shape, *leaf.shape), leaf), blank)


def _check_memory(
    runners: list[Runner], blanks: list[Records], num_seeds: int, resumable: bool
) -> None:
    records = sum(
        len(runner.names) * num_seeds * leaf.nbytes
        for runner, blank in zip(runners, blanks, strict=True)
        for leaf in jax.tree.leaves(blank)
    )
    groups = min(devices.num_workers(), num_seeds * sum(len(each.names) for each in runners))
    pairs = groups * max(each.capacity * each.family.jobs[0].num_pairs for each in runners)
    # A group holds its latest results beside its runs, and with a checkpoint a copy of those too.
    working = limits.host_bytes(pairs * limits.BYTES_A_PAIR * (2 if resumable else 1.5))
    memory.check_room(
        records + working, "These runs", "Use fewer seeds, or split the grid, or merge states"
    )
