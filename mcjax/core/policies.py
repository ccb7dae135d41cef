"""Policies: `[S, A]` arrays of action probabilities."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.core import checks
from mcjax.core.guards import unguarded


@unguarded
def uniform_policy(action_mask: Any) -> Array:
    """Equal probability for each action that `action_mask` `[S, A]` allows.

    A state with no legal action gets all actions, so that every row is a distribution.
    """
    legal = jnp.asarray(action_mask, bool)
    legal = legal | ~legal.any(-1, keepdims=True)
    return legal.astype(float) / legal.sum(-1, keepdims=True, dtype=float)


@unguarded
def greedy(q: ArrayLike, *, action_mask: Any = None) -> Array:
    """The greedy policy `[S, A]` in action values `q` `[S, A]`. Tied actions share equally.

    An action whose value is NaN (never tried) is chosen only where all legal actions are.
    """
    return argmax_policy(*_values_and_mask(q, action_mask))


def argmax_policy(q: Array, legal: Array, current: Array | None = None) -> Array:
    """`greedy` for arrays `[..., A]`. Ties go to the `current` policy's action, else the lowest."""
    known = jnp.where(legal & ~jnp.isnan(q), q, -jnp.inf)
    best = legal & (known == known.max(-1, keepdims=True))
    if current is None:
        return uniform_policy(best)
    actions = jnp.arange(q.shape[-1], dtype=jnp.int32)
    rank = jnp.where(best & (current == 1), -1, actions + len(actions) * ~best)
    return (rank == rank.min(-1, keepdims=True)).astype(float)


@unguarded
def epsilon_greedy(q: ArrayLike, epsilon: ArrayLike, *, action_mask: Any = None) -> Array:
    """The epsilon-greedy policy `[S, A]` in `q` `[S, A]` (Sutton and Barto, section 5.4).

    Each legal action gets `epsilon / |A(s)|`, and the greedy ones share `1 - epsilon`.
    """
    checks.check_fraction("epsilon", epsilon)
    values, legal = _values_and_mask(q, action_mask)
    return soften(greedy(values, action_mask=legal), epsilon, legal)


def soften(policy: Array, epsilon: ArrayLike, action_mask: Array) -> Array:
    """Follow `policy`, but take a uniform legal action with probability `epsilon`."""
    return (1 - epsilon) * policy + epsilon * uniform_policy(action_mask)


def under_policy(policy: Array, values: Array) -> Array:
    """The mean `[S]` of `values` `[S, A]` over the actions that `policy` takes."""
    return jnp.where(policy > 0, policy * values, 0).sum(-1)


def _values_and_mask(q: ArrayLike, action_mask: Any) -> tuple[Array, Array]:
    values = jnp.asarray(q, float)
    if action_mask is None:
        return values, jnp.ones(values.shape, bool)
    checks.check_shape("action_mask", action_mask, values.shape, "the shape of q")
    return values, jnp.asarray(action_mask, bool)


def as_policy(name: str, policy: Any, legal: Any, live: Any) -> Any:
    """Check a user's policy, `[S, A]` probabilities or `[S]` action numbers, and give `[S, A]`.

    `legal` is `[S, A]` and `live` is `[S]`. Rows of states that are not live may be empty or
    illegal; they become uniform. The result is NumPy float64 unless something is traced.
    """
    policy = checks.as_array(name, policy)
    xp: Any = jnp if checks.is_traced(policy, legal, live) else np
    legal, live = xp.asarray(legal), xp.asarray(live)
    num_states, num_actions = legal.shape
    if policy.shape == (num_states,):
        chosen = policy[:, None] == np.arange(num_actions)
        remedy = f"action numbers are whole numbers from 0 to {num_actions - 1}"
        checks.check_entries(name, policy, live & ~chosen.any(-1), remedy)
        policy = chosen
    elif policy.shape != legal.shape:
        raise ValueError(
            f"{name} has shape {policy.shape}; give probabilities [states, actions] = "
            f"{legal.shape}, or action numbers [states] = ({num_states},)."
        )
    probs = xp.asarray(policy, float)
    checks.check_distributions(name, probs, required=live)
    illegal = (probs > 0) & ~legal
    if xp is np and (wrong := illegal & live[:, None]).any():
        state, action = checks.first_place(wrong)
        raise ValueError(
            f"{name} takes action {action} in state {state}, where it is illegal: give "
            "probability 0 to the actions that action_mask rules out."
        )
    unused = ~live & (illegal.any(-1) | (probs.sum(-1) == 0))
    probs = xp.where(unused[:, None], legal | ~legal.any(-1, keepdims=True), probs)
    # A traced policy cannot raise, so a bad row turns to NaN, which the sampler reports.
    sums = probs.sum(-1, keepdims=True)
    sound = unused[:, None] | ((abs(sums - 1) <= checks.ROW_SUM_TOLERANCE) & ~illegal)
    sound &= probs >= 0
    return xp.where(sound, probs / sums, np.nan)
