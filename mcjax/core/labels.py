"""What the numbers of states and actions stand for, and where logged steps came from."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np


@dataclasses.dataclass(frozen=True, repr=False)
class Labels:
    """`states[s]` is the label of state number s, and `actions[a]` that of action a.

    None means that the numbers are their own labels. A state of several parts is a tuple, and
    `state_columns` names the parts.
    """

    states: tuple[Hashable, ...] | None = None
    actions: tuple[Hashable, ...] | None = None
    state_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for field in ("states", "actions"):
            if (given := getattr(self, field)) is not None:
                object.__setattr__(self, field, given := tuple(given))
                if len(set(given)) < len(given):
                    raise ValueError(f"Labels.{field} holds a label twice: give each its own.")
        object.__setattr__(self, "state_columns", tuple(self.state_columns))

    def state(self, number: int) -> Hashable:
        """The label of a state number."""
        return _label(self.states, number)

    def action(self, number: int) -> Hashable:
        """The label of an action number."""
        return _label(self.actions, number)

    def __repr__(self) -> str:
        def show(labels: tuple[Hashable, ...] | None) -> str:
            if labels is None or len(labels) <= 8:
                return repr(labels)
            return f"({', '.join(map(repr, labels[:4]))}, and {len(labels) - 4:,} more)"

        return f"Labels(states={show(self.states)}, actions={show(self.actions)})"


def _label(labels: tuple[Hashable, ...] | None, number: int) -> Hashable:
    return int(number) if labels is None or number >= len(labels) else labels[number]


class Origin(NamedTuple):
    """The table that episodes were read from, so that later errors can name its rows."""

    notes: tuple[str, ...]  # what the reader assumed
    has_states: bool
    # The file, row and column of a step, counted in order, and of a role: state or action.
    place: Callable[[int, str], str]


class Part(NamedTuple):
    """Which episodes of which log some are, so that no policy is judged on those that fitted it."""

    log: str  # its `Steps.digest`
    numbers: np.ndarray
