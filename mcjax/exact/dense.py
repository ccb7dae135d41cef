"""The values of thousands of policies on one small task, which an accelerator solves at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mcjax.exact.model import Model

_MOST_STATES, _MOST_NUMBERS = 2**10, 2**25

# Closer to 1, only the sparse solver knows when it has lost its digits.
_LARGEST_DISCOUNT = 1 - 1e-6


def suits(model: Model, discount: float) -> bool:
    pairs, states = model.moves.shape
    small = states <= _MOST_STATES and pairs * states <= _MOST_NUMBERS
    return small and discount <= _LARGEST_DISCOUNT


def values_of(model: Model, policies: np.ndarray, discount: float) -> np.ndarray:
    """V `[policy, S]` of `policies` `[policy, S, A]`, in 64 bits."""
    moves = discount * model.moves.toarray().reshape(*model.legal.shape, -1)
    with jax.enable_x64(True):
        return np.asarray(_solve(moves, model.rewards, policies))


@jax.jit
def _solve(moves: Array, rewards: Array, policies: Array) -> Array:
    def solve_one(policy: Array) -> Array:
        probs = policy.astype(float) / policy.astype(float).sum(-1, keepdims=True)
        system = jnp.eye(len(probs)) - jnp.einsum("sa,sat->st", probs, moves)
        return jnp.linalg.solve(system, (probs * rewards).sum(-1))

    return lax.map(solve_one, policies, batch_size=_MOST_NUMBERS // len(moves) ** 2)
