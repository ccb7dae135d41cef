"""Behaviour probabilities for a log that has none."""

import numpy as np

from mcjax.core.packing import Steps

ESTIMATED = (
    "The behaviour probabilities were estimated from each state's action frequencies. That is "
    "sound only if the logging policy never changed, and looked at nothing but the state."
)


def with_behavior(steps: Steps, estimate: bool) -> Steps:
    """The steps with their own probabilities, or with `N(s, a) / N(s)` if asked to `estimate`."""
    if not estimate:
        if not steps.has_probs:
            raise ValueError(
                "The episodes have no behaviour probabilities, which importance sampling needs: "
                "name their column with columns={'behavior_prob': ...}, or ask for "
                "estimate_behavior to use each state's action frequencies."
            )
        return steps
    pairs = steps.states * (steps.actions.max() + 1) + steps.actions
    probs = np.bincount(pairs)[pairs] / np.bincount(steps.states)[steps.states]
    return steps._replace(behavior_probs=probs)
