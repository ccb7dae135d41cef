"""Policies written under a log's labels, as `[S, A]` arrays under its numbers."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mcjax.backend import limits
from mcjax.core import Labels, Steps, checks
from mcjax.core.episodes import Episodes, host_steps
from mcjax.logs.columns import Roles
from mcjax.logs.entries import fill, from_choices, from_table
from mcjax.logs.space import Space, check_pairs


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """Probabilities `[S, A]` with their labels. It serves wherever an array does.

    Actions that the log lacks come after its own. A state that the policy does not mention, and in
    which the log never acts, has a uniform row.
    """

    probs: np.ndarray
    labels: Labels

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.probs, dtype, copy=copy)


def read_policy(
    source: object,
    episodes: Episodes,
    *,
    columns: Roles | None = None,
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


def policy_for(source: object, episodes: Episodes, steps: Steps, **options: Any) -> Policy:
    """`read_policy`, for a caller that has the steps already."""
    probs, labels = align_with_log(source, episodes, steps, **options)
    probs[~probs.any(-1)] = 1
    return Policy(probs / probs.sum(-1, keepdims=True), labels)


def align_with_log(
    source: object, episodes: Episodes, steps: Steps, **options: Any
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
    source: object, space: Space, needed: Iterable[int], **options: Any
) -> tuple[np.ndarray, Labels]:
    """Any form of policy as probabilities, with zero rows for the states that it leaves out.

    A function is asked only about the `needed` states.
    """
    if _is_table(source):
        return fill(from_table(source, space, **options), space)
    if isinstance(source, Policy):
        theirs, ours = source.labels.state_columns, space.labels.state_columns
        if theirs != ours and sorted(theirs) == sorted(ours):
            raise ValueError(
                f"The policy's states have the columns {theirs}, but the log's have {ours}: read "
                "both logs with the columns in one order."
            )
        same = source.labels.states == space.labels.states
        same &= (source.labels.actions is None) == (space.labels.actions is None)
        actions = space.labels.actions or ()
        if same and (source.labels.actions or ())[: len(actions)] == actions:
            return _from_array(source.probs, space), source.labels
        name = source.labels.action
        rows = ((state, row) for state, row in enumerate(source.probs.tolist()) if any(row))
        source = {source.labels.state(s): {name(a): p for a, p in enumerate(r)} for s, r in rows}
    elif callable(source):
        source = {label: source(label) for label in map(space.labels.state, needed)}
    # A pandas series is a dictionary here: its index holds the states.
    if hasattr(source, "items"):
        return fill(from_choices(dict(source.items()), space), space)
    return _from_array(source, space), space.labels


def _is_table(source: object) -> bool:
    if isinstance(source, Mapping):
        return "action" in source and np.ndim(source["action"]) == 1
    return isinstance(source, str | os.PathLike) or hasattr(source, "columns")


def _from_array(policy: object, space: Space) -> np.ndarray:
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
        whole = (array >= 0) & (array < limits.MAX_PAIRS) & (array == np.floor(array.astype(float)))
        remedy = "give an action number for each state, or probabilities [states, actions]"
        checks.check_entries("policy", array, ~whole, remedy)
        num_actions = max(int(array.max()) + 1, space.num_actions)
        check_pairs(len(array), num_actions)
        array = array[:, None] == np.arange(num_actions)
    check_pairs(max(len(array), space.num_states), array.shape[1])
    checks.check_distributions("policy", array, required=False)
    return array.astype(float)
