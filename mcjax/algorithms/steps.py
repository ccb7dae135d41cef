"""Small pieces that several algorithms share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.core import checks
from mcjax.core.episodes import Episodes
from mcjax.core.rows import read_entry
from mcjax.estimation.sequential import Change
from mcjax.estimation.table import Table
from mcjax.estimation.visits import Visits, find_visits


def state_visits(episodes: Episodes, policy: Array, rule: str) -> Visits:
    """The visits that count toward V, in a task whose policies are shaped like `policy`."""
    return find_visits(episodes, episodes.states, len(policy), rule)


def pair_visits(episodes: Episodes, policy: Array, rule: str) -> Visits:
    """The visits that count toward Q."""
    return find_visits(episodes, episodes.pairs(policy.shape[1]), policy.size, rule)


def add_one_return(
    table: Table,
    index: tuple[Array, ...],
    counted: Array,
    value: Array,
    log_weight: Array,
    step_size: Array | None,
) -> Change:
    """The change that averages one return into `table[index]`, if it is `counted`."""
    old, new = read_entry(table, *index), Table.single(value, log_weight, counted)
    return Change(index, old.merge(new) if step_size is None else old.step_toward(new, step_size))


def check_coverage(behavior: Any, needed: Any, reason: str) -> Any:
    """Require that `behavior` `[S, A]` can take every `needed` action, and return it.

    If it is traced, rows that fail turn to NaN, which the sampler reports.
    """
    missing = needed & (behavior == 0)
    if checks.is_traced(missing):
        return jnp.where(missing, jnp.nan, behavior)
    if missing.any():
        state, action = checks.first_place(missing)
        raise ValueError(
            f"behavior never takes action {action} in state {state}, which {reason}: importance "
            "sampling needs coverage, so give that action a probability above 0."
        )
    return behavior


def check_behavior_probs(episodes: Episodes) -> None:
    if np.isnan(np.asarray(episodes.behavior_probs)).any():
        raise ValueError("The episodes have no behavior_probs, which importance sampling needs.")
