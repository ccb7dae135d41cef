"""The records of a whole sweep: making them, finding what is left to do, and resuming them."""

import glob
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from mcjax.algorithms.off_policy_prediction import OffPolicyPrediction
from mcjax.algorithms.prediction import Prediction
from mcjax.backend import limits, memory
from mcjax.core.pytree import replace
from mcjax.storage.checkpoint import Checkpoint, by_name
from mcjax.storage.files import check_savable
from mcjax.sweeps import devices
from mcjax.sweeps.grid import Axes
from mcjax.sweeps.groups import Group, Program, Records
from mcjax.sweeps.labelled import Block, Sweep
from mcjax.training.diagnosis import diagnose

Saved = tuple[Sweep, list[dict[str, np.ndarray]]]


class Ledger:
    """`Records` for each program, with every run in the place that the result gives it."""

    def __init__(
        self, axes: Axes, keys: Array, programs: list[Program], points: np.ndarray, resumable: bool
    ) -> None:
        self._axes, self._keys, self._programs, self.points = axes, keys, programs, points
        shapes = [(len(program.names), len(keys)) for program in programs]
        blanks = [program.one_record(points, resumable) for program in programs]
        if resumable:
            for blank in blanks:
                check_savable(blank.result.state)
        _check_memory(programs, blanks, len(keys), resumable)
        self._records: list[Records] = list(map(_repeated, blanks, shapes))
        self._places = np.zeros((sum(settings for settings, _ in shapes), 2), np.int64)
        for number, program in enumerate(programs):
            rows = np.arange(len(program.names))
            self._places[program.family.settings] = np.stack([0 * rows + number, rows], 1)
        owners = devices.owners(len(self._places), len(keys))
        self._owners = [owners[program.family.settings] for program in programs]
        judges = {judge for program in programs for judge in program.judges}
        self._optima = {judge: judge.optimum() for judge in judges}

    def progress(self) -> tuple[int, int]:
        """The episodes of this process's runs: in all, and up to the points they have reached."""
        reached = np.concatenate(
            [
                records.reached[ours]
                for records, ours in zip(self._records, self._ours(), strict=True)
            ]
        )
        return len(reached) * int(self.points[-1]), sum(np.append(0, self.points)[reached].tolist())

    def groups(self, workers: int) -> Iterator[Group]:
        """This process's unfinished runs, in groups small enough to keep all `workers` busy."""
        for program, records, ours in zip(self._programs, self._records, self._ours(), strict=True):
            unfinished = ours & (records.reached < len(self.points))
            for reached in np.unique(records.reached[unfinished])[::-1]:
                places = np.array(np.nonzero(ours & (records.reached == reached)))
                count = workers * -(-places.shape[1] // (workers * program.capacity))
                for part in np.array_split(places, min(count, places.shape[1]), axis=1):
                    yield Group(program, records, part, self.points)

    def share(self) -> None:
        """Get the runs of the other processes."""
        for records, owners in zip(self._records, self._owners, strict=True):
            devices.share(records._replace(run=None), owners)

    def sweep(self, began: float) -> Sweep:
        blocks = tuple(map(self._block, self._programs, self._records))
        places = self._places.reshape(*map(len, self._axes.values()), 2)
        return Sweep(
            blocks, places, self._keys, self.points, time.perf_counter() - began, self._axes
        )

    def resume_data(self) -> list[dict[str, np.ndarray]]:
        return [by_name(_without_results(records)) for records in self._records]

    def adopt(self, checkpoint: Checkpoint, saved: Saved) -> None:
        """Take the saved runs that are further on than ours."""
        sweep, resume = saved
        if not np.array_equal(sweep._places.reshape(-1, 2), self._places):
            raise checkpoint.refusal("has settings that share their compiled code in another way")
        for records, block, named in zip(self._records, sweep._blocks, resume, strict=True):
            theirs = checkpoint.rebuild(_without_results(records), named, leading=2)
            theirs = theirs._replace(result=block.result, curves=block.curves)
            ours = _advancement(records)[:, : sweep.shape[-1]]
            ahead: Any = np.nonzero(_advancement(theirs) > ours)
            # A state of the user's own may have come back as a dict, which sorts its fields.
            targets = by_name(records)
            for name, source in by_name(theirs).items():
                targets[name][*ahead, *map(slice, source.shape[2:])] = source[ahead]

    def _ours(self) -> list[np.ndarray]:
        return [owners == jax.process_index() for owners in self._owners]

    def _block(self, program: Program, records: Records) -> Block:
        def signs(row: int) -> tuple[str, ...]:
            job = program.family.jobs[row]
            result, entered = jax.tree.map(
                lambda leaf: leaf[row, 0], (records.result, records.entered)
            )
            result = replace(result, history=result.history.trimmed())
            return diagnose(job.env, job.algorithm, result, entered)

        optimum = [self._optima[judge] for judge in program.judges] or [np.nan] * len(program.names)
        predicts = isinstance(program.family.jobs[0].algorithm, Prediction | OffPolicyPrediction)
        diagnoses = tuple(map(signs, range(len(program.names))))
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
    for sweep, _ in saved:
        if sweep.shape[-1] > num_seeds or sweep.episodes[-1] > num_episodes:
            raise checkpoint.refusal(
                f"is for {sweep.shape[-1]:,} seeds of {sweep.episodes[-1]:,} episodes, and "
                "num_seeds and num_episodes can only grow"
            )
    saved.sort(key=lambda found: -found[0].episodes[-1])
    for sweep, _ in saved:
        if not np.array_equal(sweep.episodes, saved[0][0].episodes[: len(sweep.episodes)]):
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
    programs: list[Program], blanks: list[Records], num_seeds: int, resumable: bool
) -> None:
    records = sum(
        len(program.names) * num_seeds * leaf.nbytes
        for program, blank in zip(programs, blanks, strict=True)
        for leaf in jax.tree.leaves(blank)
    )
    groups = min(devices.num_workers(), num_seeds * sum(len(each.names) for each in programs))
    pairs = groups * max(each.capacity * each.family.jobs[0].num_pairs for each in programs)
    # A group holds its latest results beside its runs, and with a checkpoint a copy of those too.
    working = limits.host_bytes(pairs * limits.BYTES_A_PAIR * (2 if resumable else 1.5))
    memory.check_room(
        records + working, "These runs", "Use fewer seeds, or split the grid, or merge states"
    )
