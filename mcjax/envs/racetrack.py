"""The racetrack (Sutton and Barto, exercise 5.12)."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mcjax.core import assign, static, struct
from mcjax.envs.arguments import Number, as_fraction, as_whole, cells_of, per_state, read_map
from mcjax.envs.mdp import MDP
from mcjax.envs.tables import reachable

TOP_SPEED = 4
CHANGES = tuple((up, right) for up in (-1, 0, 1) for right in (-1, 0, 1))
CRASH = -1

_NO_CHANGE = CHANGES.index((0, 0))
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


@struct
class Racetrack(MDP):
    """Drive up and to the right, from a start cell across the finish. Each step pays -1.

    Action `3 * (up + 1) + right + 1` changes the two speeds by `up` and `right`, each -1, 0 or 1.
    `action_mask` rules out a change that would take a speed outside 0 to 4, or stop the car
    anywhere but on a start cell.

    The car then moves at its new speeds. With n the greater of them, its path is the cells nearest
    to 1/n, 2/n, ..., 1 of the way, with halves rounded onward. The first that is not plain track
    decides: a finish cell ends the episode, and a cell off the track or the map puts the car at
    rest on a random start cell, from where the episode goes on.

    The states are the cells and speeds that a car can reach. The last state is terminal.

    Args:
        track: `"left"` or `"right"` for the maps of figure 5.5, or a text map: one string or a
            list of rows, of "." (track), "#" (off the track), "S" (start) and "F" (finish).
        noise: the probability that an action's change of speed is cancelled.
        discount: in [0, 1].
        max_steps: how many steps of an episode are recorded.
    """

    track: tuple[str, ...] = static()
    action_names = tuple(f"up {up:+d}, right {right:+d}" for up, right in CHANGES)

    def __init__(
        self,
        track: str | Sequence[str] = "left",
        *,
        noise: Number = 0.1,
        discount: Number = 1.0,
        max_steps: int | None = 1000,
    ) -> None:
        named = {"left": _map_from_spans(_LEFT), "right": _map_from_spans(_RIGHT)}
        rows = read_map("track", track, _LEGEND, required="SF", named=named)
        moves = motion(rows)
        finish = len(moves.cars)
        legal = np.vstack([moves.legal, np.ones(len(CHANGES), bool)])
        next_states, obeyed, cancelled = _outcomes(moves)
        noise = as_fraction("noise", noise)
        states = np.arange(finish + 1)
        probs = obeyed * (1 - noise) + cancelled * noise
        rewards = np.broadcast_to(np.where(states < finish, -1.0, 0.0)[:, None, None], obeyed.shape)
        start_probs = np.isin(states, moves.starts) / len(moves.starts)
        tables = probs, next_states, rewards, next_states == finish, start_probs
        super().__init__(*tables, discount=discount, max_steps=max_steps, action_mask=legal)
        assign(self, track=rows)

    def state_index(self, row: int, column: int, speed_up: int = 0, speed_right: int = 0) -> int:
        """The number of a state. Rows and columns count from 0 at the top left."""
        numbers = motion(self.track).numbers
        row = as_whole("row", row, 0, numbers.shape[0] - 1)
        column = as_whole("column", column, 0, numbers.shape[1] - 1)
        up = as_whole("speed_up", speed_up, 0, TOP_SPEED)
        right = as_whole("speed_right", speed_right, 0, TOP_SPEED)
        if (index := int(numbers[row, column, up, right])) < 0:
            speeds = [tuple(pair) for pair in np.argwhere(numbers[row, column] >= 0).tolist()]
            remedy = f"its speeds there are {speeds}" if speeds else "it never lands on that cell"
            raise ValueError(f"No car reaches {_describe(row, column, up, right)}: {remedy}.")
        return index

    def describe_state(self, index: int) -> str:
        cars = motion(self.track).cars
        index = as_whole("state", index, 0, len(cars))
        return "finished" if index == len(cars) else _describe(*cars[index])

    def as_table(self, values: ArrayLike) -> np.ndarray:
        """`[S, ...]` as `[row, column, speed_up, speed_right, ...]`, NaN where no car can be."""
        numbers = motion(self.track).numbers
        table = np.asarray(per_state(values, self.num_states), float)[numbers]
        table[numbers < 0] = np.nan
        return table

    def path(self, policy: ArrayLike, *, start: int | None = None) -> list[int]:
        """The states that the likeliest actions visit without noise, from the state `start`.

        The default start is the middle of the start line. The list ends with the terminal state
        if the car finishes, and else with the state in which it crashes or stands still.
        """
        moves, actions = motion(self.track), self._read_policy(policy).argmax(-1)
        finish = len(moves.cars)
        first = moves.starts[len(moves.starts) // 2] if start is None else start
        states = [as_whole("start", first, 0, finish - 1)]
        while (state := states[-1]) != finish:
            result = int(moves.results[state, actions[state]])
            if result in (CRASH, state):
                break
            states.append(result)
        return states

    def format_policy(self, policy: ArrayLike) -> str:
        """The track, with the last digit of each step's number along `path(policy)`."""
        cars, cells, states = motion(self.track).cars, cells_of(self.track), self.path(policy)
        steps = [state for state in states if state < len(cars)]
        for step, state in enumerate(steps):
            cells[cars[state, 0], cars[state, 1]] = str(step % 10)
        ending = "finishes" if len(steps) < len(states) else "crashes or stops"
        summary = f"Without noise, the car {ending} on step {len(steps)}."
        return "\n".join([*map(" ".join, cells), summary])


def _describe(row: int, column: int, up: int, right: int) -> str:
    return f"row {row}, column {column}, at speed {up} up and {right} right"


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


def _outcomes(moves: Motion) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Next states, and their probabilities if the change is obeyed and if it is cancelled.

    All are `[S, 9, start cells + 1]`. The obeyed move has the first outcome and the cancelled move
    the last; a crash of either has all the outcomes but the other's. Two crashes share theirs.
    """
    finish, num_starts = len(moves.cars), len(moves.starts)
    results = np.vstack([moves.results, np.full(len(CHANGES), finish)]).astype(np.int32)
    chosen, coasted = results[..., None], results[:, [_NO_CHANGE], None]
    chosen_crashes, coasted_crashes = chosen == CRASH, coasted == CRASH
    slots = np.arange(num_starts + 1)
    first, last = slots == 0, slots == num_starts

    # Any run of num_starts outcomes lists each start once.
    restarts = moves.starts[slots % num_starts].astype(np.int32)
    next_states = np.where(first & ~chosen_crashes, chosen, restarts)
    next_states = np.where(last & ~coasted_crashes, coasted, next_states)
    obeyed = np.where(chosen_crashes, ~last / num_starts, first)
    cancelled = np.where(coasted_crashes, ~first / num_starts, last)
    return next_states, obeyed, cancelled
