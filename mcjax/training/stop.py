"""Rules that end a run before its episodes are used up.

A round is one update if `batch_size` is given, and one iteration of `MCBasic`. Otherwise it lasts
until the run has grown by an eighth, or prediction has finished a part.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from mcjax.algorithms.base import Estimates
from mcjax.core import checks
from mcjax.core.pytree import struct

__all__ = ["QChange", "Rule", "StablePolicy", "StandardError"]


class Rule:
    """Stop once `holds` has been true for `rounds` rounds in a row. Subclass it with `struct`."""

    rounds: Any = 1

    def holds(self, before: Estimates, after: Estimates) -> Array:
        """Whether a round that changed the estimates from `before` to `after` counts."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        if not checks.is_traced(self.rounds):
            checks.check_count("rounds", self.rounds)
        if hasattr(self, "tolerance"):
            checks.check_not_negative("tolerance", self.tolerance)


@struct
class QChange(Rule):
    """No entry of Q changes by `tolerance` or more, and none is new, for `rounds` rounds."""

    tolerance: float
    rounds: Any = 3

    def holds(self, before: Estimates, after: Estimates) -> Array:
        return jnp.all(jnp.isnan(after.q) | (jnp.abs(after.q - before.q) < self.tolerance))


@struct
class StablePolicy(Rule):
    """The greedy policy stays the same for `rounds` rounds."""

    rounds: Any = 10

    def holds(self, before: Estimates, after: Estimates) -> Array:
        return jnp.all(before.policy == after.policy)


@struct
class StandardError(Rule):
    """Every visited entry of Q has a standard error below `tolerance`.

    An entry also needs `min_episodes` effective episodes, as a few equal returns show no error.
    """

    tolerance: float
    min_episodes: float = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_not_negative("min_episodes", self.min_episodes)

    def holds(self, before: Estimates, after: Estimates) -> Array:
        if after.q_stderr is None or after.q_effective_size is None:
            raise ValueError("This algorithm gives no standard errors: stop it by another rule.")
        precise = (after.q_stderr < self.tolerance) & (after.q_effective_size >= self.min_episodes)
        return jnp.all(precise | jnp.isnan(after.q))
