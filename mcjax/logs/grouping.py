"""Sorting a log's rows into episodes."""

from typing import NamedTuple

import numpy as np

from mcjax.logs.cells import BLANK, Cells
from mcjax.logs.numbering import episode_keys, whole_numbers


class Grouping(NamedTuple):
    order: np.ndarray | None  # [rows], episode by episode; None if the table is in that order
    starts: np.ndarray  # booleans [rows], in that order
    note: str = ""

    def arranged(self, column: np.ndarray) -> np.ndarray:
        return column if self.order is None else column[self.order]

    def row(self, index: int) -> int:
        return int(index if self.order is None else self.order[index])


def group_rows(cells: Cells, stops: np.ndarray | None, acts: np.ndarray) -> Grouping:
    """Episodes in the order of their names, each in the order of its steps, or else of its rows.

    `stops` `[rows]` is true where a flag ends an episode, and `acts` where there is an action.
    """
    steps = None
    if cells.has("step"):
        remedy = "steps are whole numbers; to keep the order of the rows, give None as this column"
        steps = whole_numbers(cells, cells.position("step"), remedy)
        cells.require(steps != BLANK, cells.position("step"), remedy)
    if cells.has("episode"):
        grouping = _group_by_episode(episode_keys(cells), steps)
    elif stops is not None:
        # A final observation belongs to the episode that the row before it ended.
        starts = np.append(True, (stops | ~acts)[:-1] & acts[1:])
        grouping = Grouping(None, starts, "an episode runs up to a row that is flagged as its end")
    elif steps is not None and np.count_nonzero(restarts := steps == steps.min()) > 1:
        restarts[0] = True
        grouping = Grouping(None, restarts, "an episode begins wherever the steps start again")
    else:
        return Grouping(None, np.ones(cells.count, bool), "each row is an episode of one step")
    if steps is not None:
        _check_steps(cells, grouping, grouping.arranged(steps))
    return grouping


def _group_by_episode(keys: np.ndarray, steps: np.ndarray | None) -> Grouping:
    same = keys[1:] == keys[:-1]
    if (keys[1:] >= keys[:-1]).all() and (
        steps is None or (~same | (steps[1:] > steps[:-1])).all()
    ):
        return Grouping(None, np.append(True, ~same))
    order = np.argsort(keys, kind="stable") if steps is None else _sort_order(keys, steps)
    keys = keys[order]
    return Grouping(order, np.append(True, keys[1:] != keys[:-1]))


def _sort_order(keys: np.ndarray, steps: np.ndarray) -> np.ndarray:
    span = int(steps.max()) - int(steps.min()) + 1
    if (int(keys.max()) - int(keys.min()) + 1) * span >= 2**63:
        return np.lexsort((steps, keys))
    # One key sorts several times faster than two.
    return np.argsort((keys - keys.min()) * span + (steps.astype(np.int64) - steps.min()))


def _check_steps(cells: Cells, grouping: Grouping, steps: np.ndarray) -> None:
    position, starts = cells.position("step"), grouping.starts
    if (wrong := ~starts[1:] & (np.diff(steps) != 1)).any():
        index = int(wrong.argmax()) + 1
        rows, before = (grouping.row(index - 1), grouping.row(index)), steps[index - 1]
        if steps[index] == before:
            other = cells.place(min(rows), None).removeprefix(f"{cells.source.name}, ")
            cells.fail(max(rows), position, f"the step is repeated; its episode has it in {other}")
        cells.fail(rows[1], position, f"step {before + 1} of its episode is missing")
    late = starts & (steps != (first := steps.min()))
    # A counter that runs on through the whole log never starts again.
    if late.any() and not (np.diff(np.sort(steps)) == 1).all():
        remedy = f"step {first} of its episode is missing, where other episodes start with it"
        cells.fail(grouping.row(int(late.argmax())), position, remedy)
