"""One step of policy improvement (Sutton and Barto, sections 4.2 and 5.4)."""

from typing import NamedTuple

import numpy as np

from mcjax.exact.model import Model

# Values closer than this share of the terms that they were summed from count as tied.
_TIE = 1e-13


class Lookahead(NamedTuple):
    """What each action is worth as the greedy action of an epsilon-soft policy."""

    worth: np.ndarray  # [S, A], (1 - epsilon) q(s, a) + epsilon mean_b q(s, b)
    size: np.ndarray  # [S, A], the same sum of absolute terms, which bounds its rounding error


def look_ahead(model: Model, v: np.ndarray, discount: float, epsilon: float) -> Lookahead:
    """Back up finite values `v` `[S]` by one step."""
    terms = (model.rewards, v), (model.stakes, np.abs(v))
    tables = [now + discount * model.ahead(later) for now, later in terms]
    if epsilon:
        share = epsilon / model.legal.sum(-1, keepdims=True)
        tables = [(1 - epsilon) * table + share * table.sum(-1, keepdims=True) for table in tables]
    return Lookahead(*tables)


def taken(table: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """`table[s, actions[s]]` for each state."""
    return table[np.arange(len(actions)), actions]


def improve(
    ahead: Lookahead, allowed: np.ndarray, current: np.ndarray, noise: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The first of the best `allowed` actions `[S]`, and its gain over the `current` worth `[S]`.

    The gain is 0 for a tie. Changing only for a real gain is what keeps a policy that ends from
    turning into one that waits for ever.
    """
    worth = np.where(allowed, ahead.worth, -np.inf)
    best = worth.argmax(-1)
    top = taken(worth, best)
    margin = _TIE * (taken(ahead.size, best) + np.abs(current)) + noise
    first = (worth >= (top - margin / 2)[:, None]).argmax(-1)
    return first, np.where(top - current > margin, top - current, 0)
