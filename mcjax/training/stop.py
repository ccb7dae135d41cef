"""Rules that end a run before its episodes are used up.

A round is one update if `batch_size` is given, and one iteration of `MCBasic`. Otherwise it lasts
until the run has grown by an eighth, or prediction has finished a batch. For an algorithm
that has no Q, the rules read V.
"""

import jax.numpy as jnp
from jax import Array

from mcjax.core import checks, struct
from mcjax.results import Estimates

__all__ = ["QChange", "Rule", "StablePolicy", "StandardError"]


class Rule:
    """Stop once `holds` has been true for `rounds` rounds in a row. Subclass it with `struct`."""

    rounds: int = 1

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
    rounds: int = 3

    def holds(self, before: Estimates, after: Estimates) -> Array:
        old, new = before.main_table, after.main_table
        return jnp.all(jnp.isnan(new) | (jnp.abs(new - old) < self.tolerance))


@struct
class StablePolicy(Rule):
    """The greedy policy stays the same for `rounds` rounds."""

    rounds: int = 10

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
        stderr, size = after.q_stderr, after.q_effective_size
        if after.q is None:
            stderr, size = after.v_stderr, after.v_effective_size
        if stderr is None or size is None:
            raise ValueError("This algorithm gives no standard errors: stop it by another rule.")
        precise = (stderr < self.tolerance) & (size >= self.min_episodes)
        return jnp.all(precise | jnp.isnan(after.main_table))
