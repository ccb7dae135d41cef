"""Policies written under a log's labels, as `[S, A]` arrays under its numbers."""

import dataclasses
import os
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mcjax.core import backend, checks
from mcjax.core.episodes import Episodes, host_steps
from mcjax.core.labels import Labels
from mcjax.core.packing import Steps
from mcjax.logs.cells import Cells
from mcjax.logs.columns import POLICY, find_columns, plain
from mcjax.logs.numbering import number_labels, read_label
from mcjax.logs.sources import open_source


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """Probabilities `[S, A]` with their labels. It serves wherever an array does.

    Actions that the log lacks come after its own. A state that the policy does not mention, and in
    which the log never acts, has a uniform row.
    """

    probs: np.ndarray
    labels: Labels

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.probs, dtype, copy=copy)


class Space(NamedTuple):
    """The states and actions that a policy must be numbered like."""

    labels: Labels
    num_states: int
    num_actions: int

    @staticmethod
    def of(steps: Steps, labels: Labels | None) -> "Space":
        labels = labels or Labels()
        num_states = (
            len(labels.states or ()) or max(steps.states.max(), steps.last_states.max()) + 1
        )
        num_actions = len(labels.actions or ()) or steps.actions.max() + 1
        check_size(int(num_states), int(num_actions))
        return Space(labels, int(num_states), int(num_actions))


def check_size(num_states: int, num_actions: int) -> None:
    if num_states * num_actions > backend.MAX_PAIRS:
        raise ValueError(
            f"{num_states:,} states x {num_actions:,} actions is above the limit of "
            f"{backend.MAX_PAIRS:,} pairs. If their numbers have gaps, read the log with "
            "as_labels=('state', 'action')."
        )


class _Entries(NamedTuple):
    """Row i gives `probs[i]` to `actions[action_codes[i]]` in `states[state_codes[i]]`."""

    states: list[Hashable] | None  # None if the rows hold in every state
    state_codes: np.ndarray
    actions: list[Hashable]
    action_codes: np.ndarray
    probs: np.ndarray
    place: Callable[[int, str], str]  # of a row's state, action or probability


def read_policy(
    source: Any,
    episodes: Episodes,
    *,
    columns: Mapping[str, Any] | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
) -> Policy:
    """A policy under the numbers of `episodes`, checked against them.

    Args:
        source: one of
            a table (a path or a data frame) with the columns `state`, `action` and `probability`.
            With no probabilities, each state takes its one action; with no states, all act alike;
            a dictionary `{state: action}` or `{state: {action: probability}}`;
            a function from a state to an action, such a dictionary, or probabilities `[A]`;
            probabilities `[S, A]` or action numbers `[S]`, in the order of `episodes.labels`.
        columns: as for `read_episodes`, and so are `decimal` and `encoding`.
    """
    steps = host_steps(episodes, "read_policy")
    return policy_for(source, episodes, steps, columns=columns, decimal=decimal, encoding=encoding)


def policy_for(source: Any, episodes: Episodes, steps: Steps, **options: Any) -> Policy:
    """`read_policy`, for a caller that has the steps already."""
    probs, labels = align_with_log(source, episodes, steps, **options)
    probs[~probs.any(-1)] = 1
    return Policy(probs / probs.sum(-1, keepdims=True), labels)


def align_with_log(
    source: Any, episodes: Episodes, steps: Steps, **options: Any
) -> tuple[np.ndarray, Labels]:
    """`align`, with a row for each of the log's states, and an action wherever it acts."""
    space = Space.of(steps, episodes.labels)
    acting = np.flatnonzero(np.bincount(steps.states))
    probs, labels = align(source, space, acting.tolist(), **options)
    _check_covers(episodes, steps, probs)
    if episodes.origin and not episodes.origin.has_states and (probs != probs[0]).any():
        raise ValueError(
            "The policy differs between states, but the log has no state column: name it with "
            "columns={'state': ...}."
        )
    return np.pad(probs, [(0, max(space.num_states - len(probs), 0)), (0, 0)]), labels


def _check_covers(episodes: Episodes, steps: Steps, probs: np.ndarray) -> None:
    """Require that `probs` has a row for each logged state, and a column for each action."""
    labels, known = episodes.labels or Labels(), np.append(probs.any(-1), False)
    if not (covered := known.take(steps.states, mode="clip")).all():
        step = int(covered.argmin())
        state = int(steps.states[step])
        cause = "gives it no action" if state < len(probs) else f"ends at state {len(probs) - 1}"
        place = place_of(episodes, steps, step, "state")
        raise ValueError(f"{place} is state {labels.state(state)!r}, but the policy {cause}.")
    if (beyond := steps.actions >= probs.shape[1]).any():
        step = int(beyond.argmax())
        raise ValueError(
            f"{place_of(episodes, steps, step, 'action')} is action "
            f"{labels.action(steps.actions[step])!r}, but the policy ends at action "
            f"{probs.shape[1] - 1}."
        )


def place_of(episodes: Episodes, steps: Steps, step: int, role: str) -> str:
    """Where a step's `role` stands: in its file if there is one, or else in its episode."""
    if episodes.origin is not None:
        return episodes.origin.place(step, role)
    episode = int(np.searchsorted(steps.lasts, step))
    return f"The {role} in step {step - steps.firsts[episode]} of episode {episode}"


def align(
    source: Any, space: Space, needed: Iterable[int], **options: Any
) -> tuple[np.ndarray, Labels]:
    """Any form of policy as probabilities, with zero rows for the states that it leaves out.

    A function is asked only about the `needed` states.
    """
    if _is_table(source):
        return _fill(_from_table(source, space, **options), space)
    if isinstance(source, Policy):
        same = source.labels.states == space.labels.states
        actions = space.labels.actions or ()
        if same and (source.labels.actions or ())[: len(actions)] == actions:
            return _from_array(source.probs, space), source.labels
        name, rows = source.labels.action, enumerate(source.probs.tolist())
        source = {source.labels.state(s): {name(a): p for a, p in enumerate(r)} for s, r in rows}
    elif callable(source):
        source = {label: source(label) for label in map(space.labels.state, needed)}
    # A pandas series is a dictionary here: its index holds the states.
    if hasattr(source, "items"):
        return _fill(_from_choices(dict(source.items()), space), space)
    return _from_array(source, space), space.labels


def _is_table(source: Any) -> bool:
    if isinstance(source, Mapping):
        return "action" in source and np.ndim(source["action"]) == 1
    return isinstance(source, str | os.PathLike) or hasattr(source, "columns")


def _from_array(policy: Any, space: Space) -> np.ndarray:
    array = checks.as_array("policy", policy)
    if checks.is_traced(array):
        raise TypeError("policy is traced, but logs are evaluated on the host: leave jit out.")
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            f"policy has shape {array.shape}; give probabilities [states, actions], or action "
            "numbers [states]."
        )
    if space.labels.states is not None and len(array) != space.num_states:
        raise ValueError(
            f"policy has {len(array):,} rows, but the states are labelled, and there are "
            f"{space.num_states:,}: follow the order of labels.states, or give a table."
        )
    if array.ndim == 1:
        whole = (
            (array >= 0) & (array < backend.MAX_PAIRS) & (array == np.floor(array.astype(float)))
        )
        remedy = "give an action number for each state, or probabilities [states, actions]"
        checks.check_entries("policy", array, ~whole, remedy)
        num_actions = max(int(array.max()) + 1, space.num_actions)
        check_size(len(array), num_actions)
        array = array[:, None] == np.arange(num_actions)
    check_size(max(len(array), space.num_states), array.shape[1])
    checks.check_distributions("policy", array, required=False)
    return array.astype(float)


def _from_choices(choices: Mapping[Hashable, Any], space: Space) -> _Entries:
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
    states, (codes, actions, probs) = list(choices), zip(*rows, strict=True)
    return _Entries(
        states,
        np.array(codes),
        list(actions),
        np.arange(len(rows)),
        checks.as_array("The policy's probabilities", probs).astype(float),
        lambda row, role: f"The policy's {role} for state {states[codes[row]]!r}",
    )


def _from_table(
    source: Any,
    space: Space,
    *,
    columns: Mapping[str, Any] | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
) -> _Entries:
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
        numbered = {}
        for role in filter(cells.has, ("state", "action")):
            numbers, labels = number_labels(cells, role, as_labels=True)
            cells.require(numbers >= 0, cells.position(role), f"every row needs its {role}")
            numbered[role] = list(labels or ()), numbers
        probs = cells.numbers("probability") if cells.has("probability") else np.ones(cells.count)

    def place(row: int, role: str) -> str:
        return cells.place(row, cells.position(role) if cells.has(role) else None)

    states, state_codes = numbered.get("state", (None, np.zeros(cells.count, int)))
    return _Entries(states, state_codes, *numbered["action"], probs, place)


def _key(label: Any) -> Hashable:
    """What two spellings of a label share: "1", 1.0 and True are all 1."""
    if isinstance(label, tuple):
        return str(tuple(map(_key, label)))
    value = read_label(unicodedata.normalize("NFC", str(label)).replace("\xa0", " ").strip())
    return int(value) if isinstance(value, int) else value


def _numbers(
    entries: _Entries, role: str, given: list[Hashable], codes: np.ndarray, known: Any
) -> tuple[np.ndarray, list[Hashable]]:
    """Each row's number for its `role`, and the labels that had to be added after the `known`."""
    keys = list(map(_key, given))
    if known is not None:
        index = {_key(label): number for number, label in enumerate(known)}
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


def _fill(entries: _Entries, space: Space) -> tuple[np.ndarray, Labels]:
    labels, probs = space.labels, entries.probs
    if (wrong := ~((probs >= 0) & (probs <= 1 + checks.ROW_SUM_TOLERANCE))).any():
        row = int(wrong.argmax())
        shown = "blank" if np.isnan(probs[row]) else probs[row]
        raise ValueError(f"{entries.place(row, 'probability')} is {shown}: give one in [0, 1].")
    actions, added = _numbers(
        entries, "action", entries.actions, entries.action_codes, labels.actions
    )
    states = entries.state_codes
    if entries.states is not None:
        states, _ = _numbers(entries, "state", entries.states, states, labels.states)
    shape = max(space.num_states, int(states.max()) + 1), max(space.num_actions, actions.max() + 1)
    check_size(*map(int, shape))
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
    table[slice(None) if entries.states is None else states, actions] = probs
    if added:
        labels = dataclasses.replace(labels, actions=(*(labels.actions or ()), *added))
    return table[: None if labels.states is None else space.num_states], labels
