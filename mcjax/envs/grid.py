"""Tasks whose states are the cells of a map, and Zhao's grid world."""

from collections.abc import Sequence
from typing import Any

import chex
import numpy as np
from numpy.typing import ArrayLike

from mcjax.core import assign, static, struct
from mcjax.envs import arguments, charts
from mcjax.envs.arguments import Number, as_flag, as_fraction, as_number, as_whole, cells_of
from mcjax.envs.mdp import MDP

_LAYOUTS = {"3x3": ("...", "..#", "#.T"), "5x5": (".....", ".##..", "..#..", ".#T#.", ".#...")}
_LEGEND = {".": "ordinary", "#": "forbidden", "T": "target", "S": "start"}
_LETTERS = {"U": "up", "R": "right", "D": "down", "L": "left", "S": "stay"}
_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1), (0, 0))
# For each action: the move intended, then the two that a slip gives.
_SLIPS = ((0, 3, 1), (1, 0, 2), (2, 1, 3), (3, 2, 0), (4, 4, 4))


@struct
class GridTask(MDP):
    """An `MDP` with one state for each cell of `layout`, numbered row by row from the top left.

    `layout` has one string a row, in which "." is an ordinary cell. The other arguments are those
    of `MDP`.
    """

    layout: tuple[str, ...] = static()

    def __init__(self, layout: Sequence[str], *tables: ArrayLike, **options: Any) -> None:
        super().__init__(*tables, **options)
        assign(self, layout=tuple(layout))

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.layout), len(self.layout[0])

    def state_index(self, row: int, column: int) -> int:
        """The number of a cell. Rows and columns count from 0 at the top left."""
        rows, columns = self.grid_shape
        first = as_whole("row", row, 0, rows - 1) * columns
        return first + as_whole("column", column, 0, columns - 1)

    def describe_state(self, index: int) -> str:
        row, column = divmod(as_whole("state", index, 0, self.num_states - 1), self.grid_shape[1])
        return f"row {row}, column {column}"

    def as_table(self, values: ArrayLike) -> chex.Array:
        """`[S, ...]` as `[row, column, ...]`."""
        array = arguments.per_state(values, self.num_states)
        return array.reshape(*self.grid_shape, *array.shape[1:])

    def format_policy(self, policy: ArrayLike) -> str:
        """The map, with the likeliest action after the symbol of each live cell."""
        arrows = np.where(self.live_states, charts.action_symbols(self, policy), "")
        symbols = cells_of(self.layout).ravel()
        cells = np.char.add(np.where((symbols == ".") & self.live_states, "", symbols), arrows)
        lines = charts.grid_lines(np.char.rjust(cells, 2).reshape(self.grid_shape))
        return "\n".join([*lines, charts.legend(self)])


@struct
class GridWorld(GridTask):
    """The grid world of Zhao, Mathematical Foundations of Reinforcement Learning, chapter 5.

    The actions are up, right, down, left and stay. The cell reached pays, and forbidden cells can
    be entered. A move off the map pays `wall_reward` and stays.

    Args:
        layout: `"5x5"` or `"3x3"` for the book's maps, or a text map: one string or a list of
            rows, of "." (ordinary), "#" (forbidden), "T" (target) and "S" (an ordinary cell where
            episodes start). Without "S", they start in any cell that is not terminal.
        target_reward, forbidden_reward, step_reward: for reaching, or staying in, a target, a
            forbidden cell and an ordinary cell.
        wall_reward: for a move off the map.
        both_penalties: whether hitting the wall from a forbidden cell also pays
            `forbidden_reward`. The book does not say so, but its figures 5.6 and 5.7 fit this.
        episodic: whether reaching a target ends the episode. In the book nothing does.
        slip: the probability that a move turns a right angle, to either side. With None each pair
            has one outcome; with any number, 0 included, it has three.
        discount: in [0, 1].
        max_steps: how many steps of an episode are recorded.
    """

    action_names = tuple(_LETTERS.values())

    def __init__(
        self,
        layout: str | Sequence[str] = "5x5",
        *,
        target_reward: Number = 1.0,
        forbidden_reward: Number = -10.0,
        wall_reward: Number = -1.0,
        step_reward: Number = 0.0,
        both_penalties: bool = False,
        episodic: bool = False,
        slip: Number | None = None,
        discount: Number = 0.9,
        max_steps: int | None = 100,
    ) -> None:
        rows = arguments.read_map("layout", layout, _LEGEND, required="T", named=_LAYOUTS)
        symbols = cells_of(rows).ravel()
        ends = (symbols == "T") & as_flag("episodic", episodic)
        starts = symbols == "S" if "S" in symbols else ~ends
        if not starts.any():
            raise ValueError("layout has only targets, so no episode can start: add another cell.")

        next_states, blocked = _destinations(len(rows), len(rows[0]), slippery=slip is not None)
        probs = np.ones(blocked.shape)
        if slip is not None:
            slip = as_fraction("slip", slip)
            probs = probs * [1, 0, 0] * (1 - slip) + probs * [0, 0.5, 0.5] * slip

        # Sums of masks serve NumPy and traced numbers alike.
        reached = symbols[next_states]
        forbidden = (reached == "#") & (~blocked | as_flag("both_penalties", both_penalties))
        rewards = ~ends[:, None, None] * (
            blocked * as_number("wall_reward", wall_reward)
            + forbidden * as_number("forbidden_reward", forbidden_reward)
            + (~blocked & (reached == "T")) * as_number("target_reward", target_reward)
            + (~blocked & np.isin(reached, [".", "S"])) * as_number("step_reward", step_reward)
        )
        next_states[ends] = np.flatnonzero(ends)[:, None, None]
        tables = probs, next_states, rewards, ends[next_states], starts / starts.sum()
        super().__init__(rows, *tables, discount=discount, max_steps=max_steps)

    def read_policy(self, letters: str | Sequence[str]) -> np.ndarray:
        """The policy `[S, A]` written as a map of the letters U, R, D, L and S (stay)."""
        cells = cells_of(arguments.read_map("policy", letters, _LETTERS))
        if cells.shape != self.grid_shape:
            raise ValueError(
                f"policy has [rows, columns] = {cells.shape}, but the grid has {self.grid_shape}: "
                "give one letter a cell."
            )
        return (cells.reshape(-1, 1) == list(_LETTERS)).astype(float)


def _destinations(rows: int, columns: int, *, slippery: bool) -> tuple[np.ndarray, np.ndarray]:
    """The cell that each outcome reaches, and whether it hit the wall, both `[S, A, K]`."""
    moves = np.array(_MOVES)[np.array(_SLIPS)[:, : 3 if slippery else 1]]
    states = np.arange(rows * columns)[:, None, None]
    row, column = states // columns + moves[..., 0], states % columns + moves[..., 1]
    blocked = (row < 0) | (row >= rows) | (column < 0) | (column >= columns)
    return np.where(blocked, states, row * columns + column), blocked
