"""How the built-in algorithms check their settings, and what a user's own loop hands them."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.algorithms.protocol import Algorithm
from mcjax.backend import batching, limits
from mcjax.core import checks, replace, unguarded
from mcjax.core.episodes import ACTIVE, Episodes, Metrics
from mcjax.envs import Env, check_settings


def checked_init[Kind: Algorithm[Any], State](
    init: Callable[[Kind, Env], State],
) -> Callable[[Kind, Env], State]:
    """`init`, compiled, after checks of the task and of the algorithm's settings."""
    compiled = jax.jit(init)

    @unguarded
    @functools.wraps(init)
    def call(self: Kind, env: Env) -> State:
        check_settings(env)
        limits.check_room_to_learn(env.num_states, env.num_actions)
        if not checks.is_traced(self):
            self.check_task(env)
        return compiled(self, env)

    return call


@unguarded
def checked_update[State](
    algorithm: Algorithm[State], state: Any, episodes: Episodes, *needs: Callable[[Episodes], None]
) -> tuple[State, Metrics]:
    """`Algorithm.update`, compiled, for a `state` with a `policy`. Each of `needs` is a check."""
    if not isinstance(episodes, Episodes):
        raise TypeError(
            f"episodes must be Episodes, got {type(episodes).__name__}: use rollout or "
            "Episodes.from_lists."
        )
    if np.ndim(episodes.flags) != 2:
        raise ValueError("episodes holds several batches: map update over them with jax.vmap.")
    if not checks.is_traced(episodes):
        episodes.fault.raise_if_any()
        _check_indices(episodes, *state.policy.shape)
        _check_legal(episodes, getattr(state, "legal", None))
        for check in needs:
            check(episodes)
    return _update(algorithm, state, replace(episodes, size=None)), episodes.metrics


@jax.jit
def _update[State](algorithm: Algorithm[State], state: Any, episodes: Episodes) -> State:
    # The tables are indexed without bounds checks, and these episodes may be another task's.
    states = jnp.clip(episodes.states, 0, state.policy.shape[0] - 1)
    actions = jnp.clip(episodes.actions, 0, state.policy.shape[1] - 1)
    inside = (states == episodes.states) & (actions == episodes.actions)
    rewards = jnp.where(inside, episodes.rewards, jnp.nan)
    episodes = replace(episodes, states=states, actions=actions, rewards=rewards)
    return batching.run_by_run(lambda: Algorithm.update(algorithm, state, episodes)[0])


def _check_indices(episodes: Episodes, num_states: int, num_actions: int) -> None:
    for name, size in (("states", num_states), ("actions", num_actions)):
        if (largest := np.asarray(getattr(episodes, name)).max()) >= size:
            raise ValueError(
                f"episodes.{name} holds {largest}, but the task has only {size} {name}: pass the "
                "episodes of the environment that init was given."
            )


def _check_legal(episodes: Episodes, legal: chex.Array | None) -> None:
    if legal is None or checks.is_traced(legal) or (legal := np.asarray(legal)).all():
        return
    states, actions, flags = jax.device_get((episodes.states, episodes.actions, episodes.flags))
    if (wrong := (flags & ACTIVE != 0) & ~legal[states, actions]).any():
        place = checks.first_place(wrong)
        raise ValueError(
            f"The episodes take action {actions[place]} in state {states[place]}, where it is "
            "illegal: correct the episodes, or allow it in action_mask."
        )


def check_behavior_probs(episodes: Episodes) -> None:
    if np.isnan(np.asarray(episodes.behavior_probs)).any():
        raise ValueError("The episodes have no behavior_probs, which importance sampling needs.")


def check_tails(episodes: Episodes, tails: Array | None) -> None:
    if tails is None and (num_cut := int(episodes.metrics.num_cut)):
        raise ValueError(
            f"{num_cut:,} of the episodes were cut, and lack the rest of their returns: sample "
            "them with this algorithm's behavior(state), or pass at_cut='keep'."
        )


def check_coverage(behavior: Array, needed: chex.Array, reason: str) -> Array:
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


def check_initial_q(values: ArrayLike, env: Env) -> None:
    """Require one finite number, or one for each pair."""
    if np.ndim(values) != 0:
        shape = env.num_states, env.num_actions
        checks.check_shape("initial_q", values, shape, "one number or an array of shape")
    if not checks.is_traced(values):
        checks.check_entries(
            "initial_q", values, ~np.isfinite(np.asarray(values)), "give finite values"
        )


def as_floats(name: str, values: ArrayLike | None) -> Array | None:
    """Numbers as one float leaf, whether they came as an int, a list or an array."""
    return None if values is None else checks.as_array(name, values).astype(float)


def as_leaf(name: str, policy: ArrayLike | None) -> Array | None:
    """A policy as one leaf. Its shape is checked once the task is known."""
    return None if policy is None else checks.as_array(name, policy)
