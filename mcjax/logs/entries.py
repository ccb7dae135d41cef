"""A policy given entry by entry, as a table or a dictionary, under a log's labels."""

import dataclasses
import unicodedata
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mcjax.core import Labels, checks
from mcjax.logs.cells import Cells
from mcjax.logs.columns import POLICY, Roles, find_columns, plain
from mcjax.logs.numbering import Numbered, number_labels, read_label
from mcjax.logs.sources import open_source
from mcjax.logs.space import Space, check_pairs


class Entries(NamedTuple):
    """Rows that each give a probability to an action in a state."""

    states: Numbered  # without labels if the rows hold in every state
    actions: Numbered
    probs: np.ndarray
    place: Callable[[int, str], str]  # of a row's state, action or probability


def from_choices(choices: Mapping[Hashable, Any], space: Space) -> Entries:
    """Entries from an action, a dictionary or probabilities `[A]` for each state."""
    rows = []
    for code, choice in enumerate(choices.values()):
        if isinstance(choice, Mapping):
            rows += [(code, action, prob) for action, prob in choice.items()]
        elif np.ndim(choice) == 1:
            rows += [(code, space.labels.action(a), prob) for a, prob in enumerate(choice)]
        else:
            rows.append((code, choice, 1))
    if not rows:
        raise ValueError("The policy is empty.")
    states, (codes, actions, probs) = tuple(choices), zip(*rows, strict=True)
    return Entries(
        Numbered(np.array(codes), states),
        Numbered(np.arange(len(rows)), actions),
        checks.as_array("The policy's probabilities", probs).astype(float),
        lambda row, role: f"The policy's {role} for state {states[codes[row]]!r}",
    )


def from_table(
    source: object,
    space: Space,
    *,
    columns: Roles | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
) -> Entries:
    names = space.labels.state_columns
    with open_source(source, encoding, "read_policy") as table:
        found = find_columns(table, POLICY, columns)
        # The log's own names for the state come before the usual ones.
        if names and set(map(plain, names)) <= set(map(plain, found.header)):
            found = find_columns(table, POLICY, {"state": names, **(columns or {})})
        lacking = {"state", "probability"} - {*found.positions, *(columns or {})}
        if lacking and found.unused:
            raise ValueError(
                f"{table.name} has no {max(lacking)} column, and {found.unused[0]!r} has no role: "
                f"name it with columns={{{max(lacking)!r}: ...}}, or give None."
            )
        cells = Cells(table, found, decimal)
        states = number_labels(cells, "state", as_labels=True)
        actions = number_labels(cells, "action", as_labels=True)
        cells.require(actions.numbers >= 0, "action", "every row needs its action")
        probs = cells.numbers("probability") if cells.has("probability") else np.ones(cells.count)
    return Entries(states, actions, probs, cells.place)


def _canonical(label: Hashable) -> Hashable:
    """What two spellings of a label share: "1", 1.0 and True are all 1."""
    if isinstance(label, tuple):
        return str(tuple(map(_canonical, label)))
    value = read_label(unicodedata.normalize("NFC", str(label)).replace("\xa0", " ").strip())
    return int(value) if isinstance(value, int) else value


def _renumber(
    entries: Entries, role: str, column: Numbered, known: Sequence | None
) -> tuple[np.ndarray, list[Hashable]]:
    """Each row's number for its `role`, and the labels that had to be added after the `known`."""
    codes, given = column.numbers, column.labels or ()
    keys = list(map(_canonical, given))
    if known is not None:
        index = {_canonical(label): number for number, label in enumerate(known)}
        if len(index) < len(known):
            # The log tells apart labels such as "true" and "True".
            keys, index = list(map(str, given)), {str(label): k for k, label in enumerate(known)}
        added = {key: label for key, label in zip(keys, given, strict=True) if key not in index}
        index |= {key: len(known) + number for number, key in enumerate(added)}
        return np.array([index[key] for key in keys])[codes], list(added.values())
    numbers = np.array([k if isinstance(k, int) and 0 <= k < 2**31 else -1 for k in keys])[codes]
    if (wrong := numbers < 0).any():
        row = int(wrong.argmax())
        raise ValueError(
            f"{entries.place(row, role)} is {given[codes[row]]!r}, but the {role}s of the episodes "
            "are whole numbers from 0."
        )
    return numbers, []


def fill(entries: Entries, space: Space) -> tuple[np.ndarray, Labels]:
    """The entries as probabilities `[S, A]`, and the labels with any actions that they add."""
    labels, probs = space.labels, entries.probs
    if (wrong := ~((probs >= 0) & (probs <= 1 + checks.ROW_SUM_TOLERANCE))).any():
        row = int(wrong.argmax())
        shown = "blank" if np.isnan(probs[row]) else probs[row]
        raise ValueError(f"{entries.place(row, 'probability')} is {shown}: give one in [0, 1].")
    actions, added = _renumber(entries, "action", entries.actions, labels.actions)
    states, everywhere = entries.states.numbers, entries.states.labels is None
    if not everywhere:
        states, _ = _renumber(entries, "state", entries.states, labels.states)
    shape = max(space.num_states, int(states.max()) + 1), max(space.num_actions, actions.max() + 1)
    check_pairs(*map(int, shape))
    repeated = np.ones(len(probs), bool)
    repeated[np.unique(states * shape[1] + actions, return_index=True)[1]] = False
    if repeated.any():
        raise ValueError(
            f"{entries.place(int(repeated.argmax()), 'action')} repeats an earlier state and "
            "action: list each pair once."
        )
    sums = np.bincount(states, probs)[states]
    if (wrong := np.abs(sums - 1) > checks.ROW_SUM_TOLERANCE).any():
        row = int(wrong.argmax())
        raise ValueError(
            f"{entries.place(row, 'probability')}: the probabilities of this state sum to "
            f"{sums[row]:.6g}, not 1."
        )
    table = np.zeros(shape)
    table[slice(None) if everywhere else states, actions] = probs
    if added:
        labels = dataclasses.replace(labels, actions=(*(labels.actions or ()), *added))
    return table[: None if labels.states is None else space.num_states], labels
