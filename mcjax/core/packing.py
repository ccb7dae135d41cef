"""Between steps listed one after another and `[time, lane]` arrays, on the host."""

import zlib
from typing import Any, Literal, NamedTuple

import numpy as np

from mcjax.backend import limits, sizes
from mcjax.core import checks
from mcjax.core.rows import BLOCK_ROWS

LARGEST_FLOAT, SMALLEST_PROB = float(np.finfo(np.float32).max), 1e-37


class Steps(NamedTuple):
    """Episodes as flat NumPy arrays, one episode after another."""

    lengths: np.ndarray  # [episodes]
    states: np.ndarray  # [steps]
    actions: np.ndarray  # [steps]
    rewards: np.ndarray  # [steps]
    behavior_probs: np.ndarray  # [steps], NaN if they were not recorded
    terminated: np.ndarray  # [episodes], false if the episode was cut
    last_states: np.ndarray  # [episodes], where the last step led; -1 if that was not recorded

    @property
    def firsts(self) -> np.ndarray:
        """`[episodes]`: the position of each episode's first step."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def lasts(self) -> np.ndarray:
        """`[episodes]`: the position of each episode's last step."""
        return np.cumsum(self.lengths) - 1

    @property
    def times(self) -> np.ndarray:
        """`[steps]`: each step's number in its episode."""
        return np.arange(len(self.states)) - np.repeat(self.firsts, self.lengths)

    @property
    def has_probs(self) -> bool:
        return not np.isnan(self.behavior_probs[0])

    @property
    def digest(self) -> str:
        """A name that two readings of one log share."""
        columns = np.int32(self.lengths), np.int32(self.actions), np.float32(self.rewards)
        return "".join(f"{zlib.crc32(np.ascontiguousarray(x).data):08x}" for x in columns)

    def take(self, numbers: np.ndarray) -> tuple[Steps, np.ndarray]:
        """The episodes of these `numbers`, and the positions that their steps had."""
        lengths = self.lengths[numbers]
        shifts = self.firsts[numbers] - (np.cumsum(lengths) - lengths)
        places = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        by_step = [column[places] for column in self[1:5]]
        return Steps._make([lengths, *by_step, *(x[numbers] for x in self[5:])]), places


class Packing(NamedTuple):
    """Lane k holds the steps from `bounds[k]` up to `bounds[k + 1]`, which are whole episodes."""

    bounds: np.ndarray
    rows: int  # the height of the arrays

    @staticmethod
    def holding(lengths: np.ndarray) -> Packing:
        """Padding at most doubles the memory. Shapes are rounded, so that logs share code."""
        edges = np.append(0, np.cumsum(lengths))
        most = max(int(edges[-1]) // max(int(lengths.max()), BLOCK_ROWS), 1)
        count = min(sizes.NARROW.lanes, 1 << most.bit_length() - 1)
        bounds = edges[np.searchsorted(edges, np.arange(count + 1) * edges[-1] // count)]
        used = int(np.diff(bounds).max())
        unit = max(BLOCK_ROWS, 1 << max(used.bit_length() - 4, 0))
        rows = used + -used % unit
        limits.check_buffer_size(rows * count, "Pass the episodes in several batches")
        return Packing(bounds, rows)

    @property
    def num_rows(self) -> int:
        return int(np.diff(self.bounds).max())

    def pack(self, column: np.ndarray, dtype: Any, padding: int = 0) -> np.ndarray:
        """`[steps]` as `[time, lane]`."""
        by_lane = np.full((len(self.bounds) - 1, self.rows), padding, dtype)
        for lane, run in zip(by_lane, np.split(column, self.bounds[1:-1]), strict=True):
            lane[: len(run)] = run
        return _copy_in_blocks(by_lane.T, "C")

    def unpack(self, packed: Any) -> np.ndarray:
        """`[time, lane]` as `[steps]`."""
        by_lane = _copy_in_blocks(np.asarray(packed)[: self.num_rows], "F").T
        sizes = np.diff(self.bounds)
        return np.concatenate([lane[:size] for lane, size in zip(by_lane, sizes, strict=True)])

    def places(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and lanes of the sorted positions `steps`."""
        counts = np.diff(np.searchsorted(steps, self.bounds))
        lanes = np.repeat(np.arange(len(counts)), counts)
        return steps - self.bounds[lanes], lanes


def _copy_in_blocks(source: np.ndarray, order: Literal["C", "F"]) -> np.ndarray:
    # A transposition is several times faster in blocks that fit the cache.
    target = np.empty_like(source, order=order)
    rows = max(2**14 // source.shape[1], 16)
    for first in range(0, len(source), rows):
        target[first : first + rows] = source[first : first + rows]
    return target


def check_steps(given: Steps) -> Steps:
    """Check a user's arrays, of which the last three may be None."""
    lengths = _whole_numbers("lengths", given.lengths, least=1)
    total, count = int(lengths.sum(dtype=np.int64)), len(lengths)
    limits.check_buffer_size(total, "Pass the episodes in several batches")
    states = _whole_numbers("states", given.states)
    actions = _whole_numbers("actions", given.actions)
    rewards = checks.as_array("rewards", given.rewards)
    wrong = ~(np.abs(rewards) <= np.float64(LARGEST_FLOAT))
    checks.check_entries("rewards", rewards, wrong, "rewards must be finite")
    probs = np.broadcast_to(np.nan, total)
    if given.behavior_probs is not None:
        probs = checks.as_array("behavior_probs", given.behavior_probs)
        wrong = ~((probs > SMALLEST_PROB) & (probs <= 1))
        remedy = "an action that was taken has a probability in (0, 1]"
        checks.check_entries("behavior_probs", probs, wrong, remedy)
    terminated, last_states = np.ones(count, bool), np.full(count, -1)
    if given.terminated is not None:
        terminated = checks.as_array("terminated", given.terminated)
        wrong = (terminated != 0) & (terminated != 1)
        checks.check_entries("terminated", terminated, wrong, "give True or False")
    if given.last_states is not None:
        last_states = _whole_numbers("last_states", given.last_states, least=-1)

    steps = Steps(lengths, states, actions, rewards, probs, terminated.astype(bool), last_states)
    for name in ("states", "actions", "rewards", "behavior_probs"):
        checks.check_shape(name, getattr(steps, name), (total,), "[sum of lengths]")
    for name in ("terminated", "last_states"):
        checks.check_shape(name, getattr(steps, name), (count,), "[episodes]")
    return steps


def _whole_numbers(name: str, values: Any, least: int = 0) -> np.ndarray:
    array = checks.as_array(name, values)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"{name} has shape {array.shape}; it must be a list that is not empty.")
    wrong = ~((array >= least) & (array < 2**31))
    if array.dtype.kind == "f":
        wrong |= array != np.floor(array)
    checks.check_entries(name, array, wrong, f"give a whole number from {least} to 2^31 - 1")
    return array.astype(np.int32, copy=False)
