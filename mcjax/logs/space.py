"""What a log's steps show of its task: the states and actions, and the behaviour."""

from typing import NamedTuple

import numpy as np

from mcjax.backend import limits
from mcjax.core import Labels, Steps


class Space(NamedTuple):
    """The states and actions that a policy must be numbered like."""

    labels: Labels
    num_states: int
    num_actions: int

    @staticmethod
    def of(steps: Steps, labels: Labels | None) -> Space:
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


ESTIMATED = (
    "The behaviour probabilities were estimated from each state's action frequencies. That is "
    "sound only if the logging policy never changed, and looked at nothing but the state."
)


def action_frequencies(steps: Steps, space: Space) -> np.ndarray:
    """`N(s, a) / N(s)` `[S, A]`, and 0 where the log never acts."""
    shape = space.num_states, space.num_actions
    counts = np.bincount(steps.states * shape[1] + steps.actions, minlength=shape[0] * shape[1])
    return counts.reshape(shape) / np.maximum(counts.reshape(shape).sum(-1, keepdims=True), 1)


def with_behavior(steps: Steps, estimate: bool) -> Steps:
    """The steps with their own probabilities, or with `N(s, a) / N(s)` if asked to `estimate`."""
    if not estimate:
        if not steps.has_probs:
            raise ValueError(
                "The episodes have no behaviour probabilities, which importance sampling needs: "
                "name their column with columns={'behavior_prob': ...}, or ask for "
                "estimate_behavior to use each state's action frequencies. In evaluate, "
                "estimator='model' needs none."
            )
        return steps
    pairs = steps.states * (steps.actions.max() + 1) + steps.actions
    probs = np.bincount(pairs)[pairs] / np.bincount(steps.states)[steps.states]
    return steps._replace(behavior_probs=probs)
