"""Sorting a log's rows into episodes."""

import numpy as np

from mcjax.logs.cells import BLANK, TEXT, Cells
from mcjax.logs.columns import plain
from mcjax.logs.numbering import as_numbers, episode_keys


class Grouping:
    """Episodes in the order of their names, each in the order of its steps, or else of its rows.

    `acts` `[rows]` is true where there is an action, and each of `flags` where that flag is raised.
    """

    order: np.ndarray | None = None  # [rows], episode by episode; None if the table is so already
    starts: np.ndarray  # booleans [rows], in that order
    ends: np.ndarray  # [episodes], the last row of each, in that order
    observed: np.ndarray  # booleans [episodes]: whether the last row has only a state
    note: str = ""  # how episodes were told apart without a column for them

    def __init__(self, cells: Cells, acts: np.ndarray, flags: dict[str, np.ndarray]) -> None:
        self._cells, self._flags = cells, flags
        steps = _step_numbers(cells) if cells.has("step") else None
        if cells.has("episode"):
            keys = episode_keys(cells)
            self.order = _sort_order(keys, steps)
            keys = self.arranged(keys)
            self.starts = np.append(True, keys[1:] != keys[:-1])
        elif flags:
            # A final observation belongs to the episode that the row before it ended.
            stops = np.any([*flags.values(), ~acts], 0)
            self.starts = np.append(True, stops[:-1] & acts[1:])
            self.note = "an episode runs up to a row that is flagged as its end"
        elif steps is not None and np.count_nonzero(restarts := steps == steps.min()) > 1:
            self.starts = np.append(True, restarts[1:])
            self.note = "an episode begins wherever the steps start again"
        else:
            self.starts, steps = np.ones(cells.count, bool), None
            self.note = "each row is an episode of one step"
        if steps is not None:
            self._check_steps(self.arranged(steps))

        self.ends = np.append(np.flatnonzero(self.starts)[1:], cells.count) - 1
        idle = ~self.arranged(acts)
        self.observed = idle[self.ends] & ~self.starts[self.ends]
        idle[self.ends[self.observed]] = False
        remedy = "only the row after an episode's last step can do without an action"
        self._forbid(idle, "action", remedy)

    def arranged(self, column: np.ndarray) -> np.ndarray:
        return column if self.order is None else column[self.order]

    def terminated(self) -> np.ndarray:
        """Booleans `[episodes]`. A flag stands on the last step, or on the observation after it."""
        raised, last_steps = {}, self.ends - self.observed
        for role, values in self._flags.items():
            marks = self.arranged(values).copy()
            raised[role] = marks[self.ends] | marks[last_steps]
            marks[self.ends], marks[last_steps] = False, False
            remedy = "the episode has more rows after its end; give each episode an id of its own"
            self._forbid(marks, role, remedy)
        cut = raised.get("truncated", np.zeros(len(self.ends), bool))
        if "terminated" not in raised:
            return ~cut
        header, position = self._cells.columns.header, self._cells.position("terminated")
        # Gymnasium's "terminated" wins over a time limit, but "done" stands for either.
        either = bool(header) and plain(header[position]).endswith("done")
        return raised["terminated"] & ~(cut & either)

    def _check_steps(self, steps: np.ndarray) -> None:
        cells = self._cells
        if (wrong := ~self.starts[1:] & (np.diff(steps) != 1)).any():
            index = int(wrong.argmax())
            rows, before = (self._row(index), self._row(index + 1)), steps[index]
            if steps[index + 1] != before:
                cells.fail(rows[1], "step", f"step {before + 1} of its episode is missing")
            other = cells.place(min(rows)).removeprefix(f"{cells.source.name}, ")
            cells.fail(max(rows), "step", f"the step is repeated; its episode has it in {other}")
        late = self.starts & (steps != (first := steps.min()))
        # A counter that runs on through the whole log never starts again.
        if late.any() and not (np.diff(np.sort(steps)) == 1).all():
            remedy = f"step {first} of its episode is missing, where other episodes start with it"
            self._forbid(late, "step", remedy)

    def _forbid(self, wrong: np.ndarray, role: str, remedy: str) -> None:
        if wrong.any():
            self._cells.fail(self._row(int(wrong.argmax())), role, remedy)

    def _row(self, index: int) -> int:
        return index if self.order is None else int(self.order[index])


def _step_numbers(cells: Cells) -> np.ndarray:
    remedy = "steps are whole numbers; to keep the order of the rows, give None as this column"
    steps = cells.take("step")
    if (steps == TEXT).any():
        steps = as_numbers(cells, "step", *cells.coded("step"), remedy)
    cells.require(steps != BLANK, "step", remedy)
    return steps


def _sort_order(keys: np.ndarray, steps: np.ndarray | None) -> np.ndarray | None:
    """The rows by key and then by step, or None if they are in that order."""
    if steps is None:
        return None if (keys[1:] >= keys[:-1]).all() else np.argsort(keys, kind="stable")
    if ((keys[1:] > keys[:-1]) | ((keys[1:] == keys[:-1]) & (steps[1:] > steps[:-1]))).all():
        return None
    span = int(steps.max()) - int(steps.min()) + 1
    if (int(keys.max()) - int(keys.min()) + 1) * span >= 2**63:
        return np.lexsort((steps, keys))
    # One key sorts several times faster than two.
    return np.argsort((keys - keys.min()) * span + (steps.astype(np.int64) - steps.min()))
