"""Racetrack maps, and how a car moves on them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcjax.envs.arguments import cells_of, read_map
from mcjax.envs.derived import reachable

TOP_SPEED = 4
CHANGES = tuple((up, right) for up in (-1, 0, 1) for right in (-1, 0, 1))
CRASH = -1

_LEGEND = {".": "track", "#": "off the track", "S": "start", "F": "finish"}
# Sutton and Barto, figure 5.5, from the top: (number of rows, first column, last column).
_LEFT = (
    *((1, 3, 16), (2, 2, 16), (1, 1, 16), (2, 0, 16), (1, 0, 9)),
    *((7, 0, 8), (8, 1, 8), (7, 2, 8), (3, 3, 8)),
)
_RIGHT = (
    *((1, 16, 31), (1, 13, 31), (1, 12, 31), (4, 11, 31), (1, 12, 31), (1, 13, 31)),
    *((1, 14, 29), (1, 14, 26), (1, 14, 25), (1, 14, 23)),
    *((1, first, 22) for first in range(14, 0, -1)),
    (3, 0, 22),
)


class Motion(NamedTuple):
    """The N states that a car can reach, and what each action does without noise."""

    cars: np.ndarray  # [N, 4]: row, column, speed up, speed right
    numbers: np.ndarray  # [rows, columns, 5, 5], the inverse of cars; -1 where there is no state
    results: np.ndarray  # [N, 9]: the next state, N for the finish, or CRASH
    legal: np.ndarray  # [N, 9]
    starts: np.ndarray  # [start cells], state numbers


def read_track(track: str | Sequence[str]) -> tuple[str, ...]:
    """The rows of a track that is given by name or as a text map."""
    named = {"left": _map_from_spans(_LEFT), "right": _map_from_spans(_RIGHT)}
    return read_map("track", track, _LEGEND, required="SF", named=named)


@functools.lru_cache(maxsize=8)
def motion(track: tuple[str, ...]) -> Motion:
    """The states and moves of a track. The arrays are shared: do not change them."""
    cells = cells_of(track)
    shape = (*cells.shape, TOP_SPEED + 1, TOP_SPEED + 1)
    cars = np.argwhere(np.broadcast_to(np.isin(cells, [".", "S"])[..., None, None], shape))
    results, legal = _drive(cells, cars, _number_cars(cars, shape))
    is_start = (cells[cars[:, 0], cars[:, 1]] == "S") & ~cars[:, 2:].any(-1)

    moves = legal & (results != CRASH)
    reached = reachable(np.append(is_start, False), np.nonzero(moves)[0], results[moves])
    if not reached[-1]:
        raise ValueError(
            "track has no way from a start to a finish cell: cars move only up and to the right."
        )
    # Many speeds cannot be had in a given cell, and each state costs a row of restarts.
    kept = reached[:-1]
    results = np.where(moves, np.cumsum(reached)[results] - 1, CRASH)[kept]
    starts = np.flatnonzero(is_start[kept])
    return Motion(cars[kept], _number_cars(cars[kept], shape), results, legal[kept], starts)


def _map_from_spans(spans: Sequence[tuple[int, int, int]]) -> list[str]:
    width = spans[0][2] + 1
    rows = []
    for count, first, last in spans:
        row = "#" * first + "." * (last - first) + ("F" if last == width - 1 else ".")
        rows += [row.ljust(width, "#")] * count
    return [*rows[:-1], rows[-1].replace(".", "S")]


def _number_cars(cars: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    numbers = np.full(shape, -1)
    numbers[tuple(cars.T)] = np.arange(len(cars))
    return numbers


def _drive(
    cells: np.ndarray, cars: np.ndarray, numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each action's result and whether it is legal, both `[N, 9]`."""
    row, column = cars[:, :1], cars[:, 1:2]
    speeds = cars[:, None, 2:] + np.array(CHANGES)
    legal = ((speeds >= 0) & (speeds <= TOP_SPEED)).all(-1)
    legal &= speeds.any(-1) | (cells[row, column] == "S")
    up, right = np.moveaxis(speeds.clip(0, TOP_SPEED), -1, 0)

    padded = np.pad(cells, TOP_SPEED, constant_values="#")
    length = np.maximum(np.maximum(up, right), 1)
    met = np.full(legal.shape, ".")
    for point in range(1, TOP_SPEED + 1):
        # The cell nearest to point / length of the way, in integers, with halves rounded onward.
        rise, run = (2 * np.minimum(point, length) * np.array([up, right]) + length) // (2 * length)
        symbol = padded[TOP_SPEED + row - rise, TOP_SPEED + column + run]
        met = np.where((met == ".") & (symbol != "S"), symbol, met)

    clear = met == "."
    landed = numbers[row - up * clear, column + right * clear, up, right]
    return np.select([clear, met == "F"], [landed, len(cars)], CRASH), legal
