"""Judging a fitted policy: under another log's labels, and not on the episodes that fitted it."""

import numpy as np

from mcjax.core import Episodes, Steps
from mcjax.core.episodes import part_of
from mcjax.evaluation.fit import Fit
from mcjax.evaluation.verdict import percent
from mcjax.logs.policies import Policy, align, policy_for
from mcjax.logs.space import Space, action_frequencies


def target_for(policy: object, episodes: Episodes, steps: Steps) -> tuple[Policy, list[str]]:
    """Any policy that `evaluate` takes, under the log's numbers, with notes on what was assumed."""
    if not isinstance(policy, Fit):
        return policy_for(policy, episodes, steps), []
    space, probs = Space.of(steps, episodes.labels), np.asarray(policy.policy, float)
    # A numbered state has a row even if the fit never saw it.
    if policy.log_digest and policy.visits.any():
        probs = probs * policy.visits.any(-1, keepdims=True)
    # An action that the fit never saw has probability 0.
    if policy.labels.actions is None and space.labels.actions is None:
        probs = np.pad(probs, [(0, 0), (0, max(space.num_actions - probs.shape[1], 0))])
    usual = action_frequencies(steps, space)
    known, labels = align(Policy(probs, policy.labels), space, ())
    table = np.zeros((max(len(known), len(usual)), known.shape[1]))
    table[: len(known)] = known
    new = np.flatnonzero(~table[: len(usual)].any(-1) & usual.any(-1))
    table[new, : usual.shape[1]] = usual[new]
    target = policy_for(Policy(table, labels), episodes, steps)
    if not len(new):
        return target, []
    share, example = np.isin(steps.states, new).mean(), labels.state(int(new[0]))
    if share == 1:
        raise ValueError(
            f"The fit has none of the states in which this log acts, such as "
            f"{example!r}: read both logs with the same state columns."
        )
    return target, [
        f"The fit lacks {len(new):,} of this log's states, such as {example!r}, which "
        f"have {percent(share)} of its steps. There the target acts as this log does."
    ]


def reuse(policy: object, episodes: Episodes, steps: Steps) -> list[str]:
    """A reason for doubt, if episodes count twice, or `policy` was fitted to some of them."""
    if episodes.part and len(np.unique(episodes.part.numbers)) < len(steps.lengths):
        return ["Some episodes were selected more than once, so the interval is too narrow."]
    if not isinstance(policy, Fit):
        return []
    log, numbers = part_of(episodes, steps)
    if log != policy.log_digest or not (count := np.isin(numbers, policy.log_episodes).sum()):
        return []
    return [
        f"The policy was fitted to {count:,} of these {len(numbers):,} episodes, so it looks too "
        "good on them. Use episodes.split, fit one part, and evaluate on the other."
    ]
