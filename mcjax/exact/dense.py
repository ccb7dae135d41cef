"""The values of many policies on one small task. Dense matrices solve those fastest."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcjax.backend.placement import on_cpu
from mcjax.exact.model import Model

_MOST_STATES_ON_CPU, _MOST_STATES, _MOST_NUMBERS = 2**7, 2**10, 2**24

# Closer to 1, only the sparse solver knows when it has lost its digits.
_LARGEST_DISCOUNT = 1 - 1e-6


def suits(model: Model, discount: float) -> bool:
    pairs, states = model.moves.shape
    small = states <= (_MOST_STATES_ON_CPU if on_cpu() else _MOST_STATES)
    return small and pairs * states <= _MOST_NUMBERS and discount <= _LARGEST_DISCOUNT


def values_of(model: Model, policies: np.ndarray, discount: float) -> np.ndarray:
    """V `[policy, S]` of `policies` `[policy, S, A]`, in 64 bits."""
    arrays: Any = np if on_cpu() else jnp
    moves = discount * model.moves.toarray().reshape(*model.legal.shape, -1)

    def solve(probs: np.ndarray) -> np.ndarray:
        chains = arrays.matmul(probs.swapaxes(0, 1), moves).swapaxes(0, 1)
        rewards = (probs * model.rewards).sum(-1, keepdims=True)
        return np.asarray(arrays.linalg.solve(arrays.eye(len(moves)) - chains, rewards))[..., 0]

    at_once = _MOST_NUMBERS // len(moves) ** 2
    with jax.enable_x64(True):
        return np.concatenate(
            [solve(policies[n : n + at_once]) for n in range(0, len(policies), at_once)]
        )
