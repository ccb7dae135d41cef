"""The states and actions of a log."""

from typing import NamedTuple

from mcjax.backend import limits
from mcjax.core.labels import Labels
from mcjax.core.packing import Steps


class Space(NamedTuple):
    """The states and actions that a policy must be numbered like."""

    labels: Labels
    num_states: int
    num_actions: int

    @staticmethod
    def of(steps: Steps, labels: Labels | None) -> "Space":
        labels = labels or Labels()
        last_state = int(max(steps.states.max(), steps.last_states.max()))
        num_states = len(labels.states or ()) or last_state + 1
        num_actions = len(labels.actions or ()) or int(steps.actions.max()) + 1
        check_pairs(num_states, num_actions)
        return Space(labels, num_states, num_actions)


def check_pairs(num_states: int, num_actions: int) -> None:
    if num_states * num_actions > limits.MAX_PAIRS:
        raise ValueError(
            f"{num_states:,} states x {num_actions:,} actions is above the limit of "
            f"{limits.MAX_PAIRS:,} pairs. If their numbers have gaps, read the log with "
            "as_labels=('state', 'action')."
        )
