"""Where a target policy takes actions that a log never shows."""

from typing import NamedTuple

import numpy as np

from mcjax.core.labels import Labels
from mcjax.core.packing import Steps

# An action that was never logged may be merely rare. It counts as unsupported if its importance
# ratio would have to be above this, had the logging policy taken it.
_LARGEST_HIDDEN_RATIO = 10
# In n visits, actions of total probability 3 / n all stay away one time in twenty.
_HIDDEN_VISITS = 3


class Coverage(NamedTuple):
    visits: np.ndarray  # [S]
    unlogged: np.ndarray  # [S, A], the target's probabilities of the actions never logged there
    unsupported: np.ndarray  # [S], their sum, where chance does not explain their absence

    @staticmethod
    def of(steps: Steps, target: np.ndarray) -> "Coverage":
        pairs = (steps.states * target.shape[1] + steps.actions).astype(np.intp)
        counts = np.bincount(pairs, minlength=target.size).reshape(target.shape)
        probs = np.bincount(pairs, steps.behavior_probs, target.size).reshape(target.shape)
        visits, unlogged = counts.sum(-1), target * (counts == 0)
        left_over = np.maximum(1 - (probs / np.maximum(counts, 1)).sum(-1), 0)
        room = np.minimum(left_over, _HIDDEN_VISITS / np.maximum(visits, 1))
        missing = unlogged.sum(-1) * (visits > 0)
        return Coverage(visits, unlogged, missing * (missing > _LARGEST_HIDDEN_RATIO * room))

    @property
    def unlogged_share(self) -> float:
        """The target's mean probability, at a logged step, of an action never logged there."""
        return float(self.visits @ self.unlogged.sum(-1) / self.visits.sum())

    def describe_worst(self, labels: Labels) -> str:
        state = int(np.argmax(self.visits * self.unsupported))
        action = int(self.unlogged[state].argmax())
        return (
            f"action {labels.action(action)!r} in state {labels.state(state)!r} (probability "
            f"{self.unlogged[state, action]:.3g}, never taken in {self.visits[state]:,} visits)"
        )
