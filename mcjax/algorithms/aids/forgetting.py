"""Giving less weight to the returns of old policies, and reporting a recent average of Q."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.algorithms.control_state import ControlState
from mcjax.core import replace
from mcjax.core.policies import under_policy
from mcjax.estimation.table import Table, weighted_update, with_bias

# An entry whose returns have faded this much more than is usual has no standard error.
_STALE = 0.03


def forget(state: ControlState, count: Array, forgetting: float) -> ControlState:
    """Fade the old returns before `count` more episodes: episode n weighs `n ** forgetting`."""
    fade = -forgetting * jnp.log1p(count / jnp.maximum(state.num_episodes.approximate(), 1))
    return replace(state, q=state.q.faded(fade), cuts=state.cuts and state.cuts.faded(fade))


def smooth(state: ControlState, count: Array, smoothing: ArrayLike | None) -> ControlState:
    """Add Q to its recent average, for the `count` episodes that were just counted."""
    if (faded := fade_smoothed(state, count, smoothing).smoothed) is None:
        return state
    return replace(
        state, smoothed=weighted_update(*faded, state.values, count * state.q.has_weight)
    )


def fade_smoothed(state: ControlState, count: Array, smoothing: ArrayLike | None) -> ControlState:
    if state.smoothed is None or smoothing is None:
        return state
    before = jnp.maximum(state.num_episodes.approximate() - count, 1)
    kept = jnp.where(count > 0, jnp.exp(-jnp.log1p(count / before) / smoothing), 1)
    return replace(state, smoothed=(state.smoothed[0], kept * state.smoothed[1]))


def join_smoothed(later: ControlState, base: ControlState, earlier: ControlState) -> ControlState:
    """`later`, with what `earlier` has added to the average of `base`."""
    if not (later.smoothed and earlier.smoothed and base.smoothed):
        return later
    both = weighted_update(*later.smoothed, *earlier.smoothed)
    mean, weight = weighted_update(*both, base.smoothed[0], -base.smoothed[1])
    # With little smoothing, nothing is left of `earlier`, which `later` never saw.
    mean = jnp.where(earlier.q.has_weight & (earlier.smoothed[1] == 0), later.values, mean)
    return replace(later, smoothed=(mean, weight))


def freshness(q: Table, forgetting: ArrayLike) -> Array:
    """`[S, A]`, up to 1. The spread of old returns says nothing of today's policy."""
    usual = (forgetting + 1) / (2 * forgetting + 1)
    return jnp.minimum(2 * q.typical_weight / usual, 1)


def recent_stderr(q: Table, forgetting: ArrayLike) -> Array:
    fresh = freshness(q, forgetting)
    return jnp.where(fresh > _STALE, q.stderr / jnp.sqrt(fresh), jnp.nan)


def with_drift(
    state: ControlState, stderr: Array, forgetting: ArrayLike, smoothing: ArrayLike | None
) -> Array:
    """A mean that is still moving is off by its speed times its delay."""
    if state.smoothed is None or smoothing is None:
        return stderr
    delays = jnp.maximum(smoothing * (forgetting + 1) * freshness(state.q, forgetting), 1e-3)
    return with_bias(stderr, (state.values - state.smoothed[0]) / delays)


def recent_gain(state: ControlState, ties: str) -> Array:
    """`[S]`: how much the latest improvements have raised V."""
    before = state.values if state.smoothed is None else state.smoothed[0]
    best_before = state.argmax(jnp.where(state.q.has_weight, before, jnp.nan), ties)
    return under_policy(state.policy, state.values) - under_policy(best_before, before)
