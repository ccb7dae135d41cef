"""Walker's alias method: a draw costs the same however many outcomes there are."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.core.draws import below, lookup

_FULL = 2**32


def build_alias(probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Alias tables for the distributions `probs` `[rows, width]`.

    Each row is cut into `width` equal slots. A slot gives its own outcome below a threshold, and
    one other outcome above it. Returns the thresholds `[rows * width]` and the two outcomes of
    each slot `[rows * width * 2]`, as indices into `probs.ravel()`.
    """
    rows, width = probs.shape
    mass = (probs * (width * _FULL)).astype(np.int64)
    mass[np.arange(rows), probs.argmax(1)] += width * _FULL - mass.sum(1)
    mass = mass.ravel()
    outcomes = np.repeat(np.arange(mass.size, dtype=np.int32), 2).reshape(-1, 2)

    # Heavy slots fill the light ones in order. In integers each row's surplus equals its deficit
    # exactly, so one sweep serves all rows.
    light, heavy = np.flatnonzero(mass < _FULL), np.flatnonzero(mass > _FULL)
    deficit = np.cumsum(np.append(0, _FULL - mass[light]))
    surplus = np.cumsum(mass[heavy] - _FULL)
    outcomes[light, 1] = heavy[np.searchsorted(surplus, deficit[:-1], "right")]
    overdraft = deficit[np.searchsorted(deficit, surplus)] - surplus
    mass[heavy] = _FULL - overdraft
    outcomes[heavy, 1] = np.where(overdraft > 0, np.roll(heavy, -1), heavy)
    return np.minimum(mass, _FULL - 1).astype(np.uint32), outcomes.ravel()


def draw_alias(thresholds: Array, row: Array | int, width: int, bits: Array) -> Array:
    """Draw from a row, and return a position in the outcomes of `build_alias`."""
    if width == 1:
        return 2 * jnp.asarray(row, jnp.int32) + jnp.zeros(bits.shape, jnp.int32)
    slot = row * width + below(bits, width)
    return 2 * slot + (bits * np.uint32(width) >= lookup(thresholds, slot))
