"""`read_episodes`: a table with a row for each step, as `Episodes`."""

import dataclasses
from collections.abc import Callable, Collection, Hashable

import numpy as np

from mcjax.core import checks
from mcjax.core.episodes import Episodes, pack
from mcjax.core.labels import Labels
from mcjax.core.packing import LARGEST_FLOAT, SMALLEST_PROB, Steps
from mcjax.core.pytree import assign
from mcjax.logs.cells import Cells
from mcjax.logs.columns import LOG, Roles, find_columns, plain
from mcjax.logs.grouping import Grouping, group_rows
from mcjax.logs.numbering import Numbered, number_labels
from mcjax.logs.sources import open_source


@dataclasses.dataclass
class _Origin:
    notes: tuple[str, ...]
    has_states: bool
    rows: np.ndarray | None  # [steps]; None if step i is row i
    positions: dict[str, list[int]]
    name_cell: Callable[[int, int | None], str]

    def place(self, step: int, role: str) -> str:
        row = step if self.rows is None else int(self.rows[step])
        positions = self.positions.get(role, [])
        return self.name_cell(row, positions[0] if len(positions) == 1 else None)


def read_episodes(
    source: object,
    *,
    columns: Roles | None = None,
    as_labels: Collection[str] = (),
    decimal: str = ".",
    encoding: str = "utf-8",
) -> Episodes:
    """Read a log that has one row for each step. Episodes come in the order of their ids.

    Args:
        source: the path of a CSV or Parquet file, a pandas data frame, or a dictionary of columns.
        columns: for any of `episode`, `step`, `state`, `action`, `reward`, `behavior_prob`,
            `terminated` and `truncated`: the table's name for it, its position from 0, or None to
            do without. `state` can be a list. The rest are found by their usual names.
        as_labels: `"state"`, `"action"` or both, to number these in sorted order even if they are
            numbers. Otherwise whole numbers keep their values, and only text is numbered.
        decimal: `"."` or `","`.
        encoding: `"utf-8"`, `"utf-16"` or `"latin-1"`.

    Returns:
        `Episodes`, packed as `[time, lane]`.

    Raises:
        ValueError: for anything that cannot be read as it stands, with its file, row and column.
    """
    as_labels = [as_labels] if isinstance(as_labels, str) else as_labels
    for role in as_labels:
        checks.check_choice("as_labels", role, ("state", "action"))
    with open_source(source, encoding, "read_episodes") as table:
        found = find_columns(table, LOG, columns)
        stateless = "state" not in found.positions and "state" not in (columns or {})
        if stateless and "episode" in found.positions:
            raise ValueError(
                f"{table.name} has episodes but no state column: name it with "
                "columns={'state': ...}, or give None if the task has only one state."
            )
        steps, labels, origin = _read_steps(Cells(table, found, decimal), as_labels)
    episodes = pack(steps, labels)
    assign(episodes, origin=origin)
    return episodes


def _read_steps(cells: Cells, as_labels: Collection[str]) -> tuple[Steps, Labels | None, _Origin]:
    states = Numbered(np.zeros(cells.count, np.int32), None)
    if cells.has("state"):
        states = number_labels(cells, "state", "state" in as_labels)
        cells.require(states.numbers >= 0, cells.position("state"), "every row needs a state")
    actions = number_labels(cells, "action", "action" in as_labels)
    acts = actions.numbers >= 0
    rewards, probs = _read_numbers(cells, acts)
    flags = {role: cells.flags(role) for role in ("terminated", "truncated") if cells.has(role)}
    for role, values in flags.items():
        cells.require((values >= 0) | ~acts, cells.position(role), "give true or false")
    stops = np.any([values == 1 for values in flags.values()], 0) if flags else None
    grouping = group_rows(cells, stops, acts)

    ends = np.append(np.flatnonzero(grouping.starts)[1:], cells.count) - 1
    observed = _final_observations(cells, grouping, acts, ends)
    terminated = _terminated(cells, grouping, flags, ends, observed)
    last_states = np.where(observed, grouping.arranged(states.numbers)[ends], -1)
    rows = grouping.order
    if observed.any():
        rows = np.flatnonzero(acts) if rows is None else rows[acts[rows]]
    kept = slice(None) if rows is None else rows
    steps = Steps(
        np.diff(ends, prepend=-1) - observed,
        states.numbers[kept],
        actions.numbers[kept],
        rewards[kept],
        probs[kept],
        terminated,
        last_states,
    )
    header, positions = cells.columns.header, cells.columns.positions
    names = tuple(header[position] for position in positions.get("state", []) if header)
    labelled = states.labels is not None or actions.labels is not None
    labels = Labels(states.labels, actions.labels, names) if labelled or names else None
    notes = _notes(cells, grouping, labels or Labels())
    return steps, labels, _Origin(notes, cells.has("state"), rows, positions, cells.place)


def _read_numbers(cells: Cells, acts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rewards, position = cells.numbers("reward"), cells.position("reward")
    remedy = "the row has a reward, so it needs an action; a final observation has neither"
    cells.require(acts | np.isnan(rewards), cells.position("action"), remedy)
    remedy = f"every action needs a reward, of size at most {LARGEST_FLOAT:.1e}"
    cells.require(~acts | (np.abs(rewards) <= LARGEST_FLOAT), position, remedy)
    if not cells.has("behavior_prob"):
        return rewards, np.broadcast_to(np.nan, cells.count)
    probs = cells.numbers("behavior_prob")
    remedy = "an action that was taken has a probability in (0, 1], not a logarithm or a percentage"
    sound = ~acts | ((probs > SMALLEST_PROB) & (probs <= 1))
    cells.require(sound, cells.position("behavior_prob"), remedy)
    return rewards, probs


def _final_observations(
    cells: Cells, grouping: Grouping, acts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Booleans `[episodes]`: whether the last row has only a state."""
    idle = ~grouping.arranged(acts)
    observed = idle[ends] & ~grouping.starts[ends]
    idle[ends[observed]] = False
    if idle.any():
        remedy = "only the row after an episode's last step can do without an action"
        cells.fail(grouping.row(int(idle.argmax())), cells.position("action"), remedy)
    return observed


def _terminated(
    cells: Cells,
    grouping: Grouping,
    flags: dict[str, np.ndarray],
    ends: np.ndarray,
    observed: np.ndarray,
) -> np.ndarray:
    """Booleans `[episodes]`. A flag stands on the last step, or on the observation after it."""
    raised = {}
    for role, values in flags.items():
        marks = grouping.arranged(values == 1)
        raised[role] = marks[ends] | marks[ends - observed]
        marks[ends], marks[ends - observed] = False, False
        if marks.any():
            remedy = "the episode has more rows after its end; give each episode an id of its own"
            cells.fail(grouping.row(int(marks.argmax())), cells.position(role), remedy)
    cut = raised.get("truncated", np.zeros(len(ends), bool))
    if "terminated" not in raised:
        return ~cut
    header = cells.columns.header
    # Gymnasium's "terminated" wins over a time limit, but "done" stands for either.
    either = bool(header) and plain(header[cells.position("terminated")]).endswith("done")
    return raised["terminated"] & ~(cut & either)


def _notes(cells: Cells, grouping: Grouping, labels: Labels) -> tuple[str, ...]:
    notes = []
    if grouping.note:
        notes.append(f"The log has no episode column, so {grouping.note}.")
    if not (cells.has("terminated") or cells.has("truncated") or grouping.starts.all()):
        notes.append("The log has no terminated column, so every episode counts as finished.")
    for role, names in (("states", labels.states), ("actions", labels.actions)):
        seen: dict[str, Hashable] = {}
        twins = (n for n in names or () if seen.setdefault(str(n).casefold(), n) != n)
        if (twin := next(twins, None)) is not None:
            notes.append(f"{seen[str(twin).casefold()]!r} and {twin!r} count as different {role}.")
    if not cells.has("state"):
        notes.append("The log has no state column, so every row is in state 0.")
    if unused := cells.columns.unused:
        notes.append(f"Columns that were not read: {', '.join(map(repr, unused))}.")
    if skipped := cells.columns.skipped:
        notes.append(f"Read as a title: {', '.join(map(repr, skipped))}.")
    return tuple(notes)
