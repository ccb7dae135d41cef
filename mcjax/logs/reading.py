"""`read_episodes`: a table with a row for each step, as `Episodes`."""

from collections.abc import Collection, Hashable

import numpy as np

from mcjax.core import assign, checks
from mcjax.core.episodes import Episodes, pack
from mcjax.core.labels import Labels, Origin
from mcjax.core.packing import LARGEST_FLOAT, SMALLEST_PROB, Steps
from mcjax.logs.cells import Cells
from mcjax.logs.columns import LOG, Roles, find_columns
from mcjax.logs.grouping import Grouping
from mcjax.logs.numbering import number_labels
from mcjax.logs.sources import open_source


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


def _read_steps(cells: Cells, as_labels: Collection[str]) -> tuple[Steps, Labels | None, Origin]:
    states = number_labels(cells, "state", "state" in as_labels)
    actions = number_labels(cells, "action", "action" in as_labels)
    acts = actions.numbers >= 0
    rewards, probs = _read_numbers(cells, acts)
    flags = {}
    for role in filter(cells.has, ("terminated", "truncated")):
        values = cells.take(role)
        sound = (values != 2) & ((values >= 0) | ~acts)
        cells.require(sound, role, "give true or false, or 1 or 0")
        flags[role] = values == 1
    grouping = Grouping(cells, acts, flags)

    rows = grouping.order  # [steps]; None if step i is row i
    if grouping.observed.any():
        rows = np.flatnonzero(acts) if rows is None else rows[acts[rows]]
    kept = slice(None) if rows is None else rows
    last_states = grouping.arranged(states.numbers)[grouping.ends]
    steps = Steps(
        np.diff(grouping.ends, prepend=-1) - grouping.observed,
        states.numbers[kept],
        actions.numbers[kept],
        rewards[kept],
        probs[kept],
        grouping.terminated(),
        np.where(grouping.observed, last_states, -1),
    )
    header, positions = cells.columns.header, cells.columns.positions
    names = tuple(header[position] for position in positions.get("state", []) if header)
    labelled = states.labels is not None or actions.labels is not None
    labels = Labels(states.labels, actions.labels, names) if labelled or names else None

    def place(step: int, role: str) -> str:
        return cells.place(step if rows is None else int(rows[step]), role)

    notes = _notes(cells, grouping, labels or Labels())
    return steps, labels, Origin(notes, cells.has("state"), place)


def _read_numbers(cells: Cells, acts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rewards = cells.numbers("reward")
    remedy = "the row has a reward, so it needs an action; a final observation has neither"
    cells.require(acts | np.isnan(rewards), "action", remedy)
    remedy = f"every action needs a reward, of size at most {LARGEST_FLOAT:.1e}"
    cells.require(~acts | (np.abs(rewards) <= LARGEST_FLOAT), "reward", remedy)
    if not cells.has("behavior_prob"):
        return rewards, np.broadcast_to(np.nan, cells.count)
    probs = cells.numbers("behavior_prob")
    remedy = "an action that was taken has a probability in (0, 1], not a logarithm or a percentage"
    cells.require(~acts | ((probs > SMALLEST_PROB) & (probs <= 1)), "behavior_prob", remedy)
    return rewards, probs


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
