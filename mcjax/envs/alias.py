"""Walker's alias method: a draw costs the same however many outcomes there are."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.backend import compiler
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


def pack_alias(thresholds: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """A record of 32-bit words for each slot: its threshold, then each outcome's `columns`.

    So a draw from a large table waits for memory once, however many columns it reads.
    """
    words = [column.view(np.int32).reshape(len(thresholds), 2, -1) for column in columns]
    first, second = ([part[:, outcome] for part in words] for outcome in (0, 1))
    return np.hstack([thresholds.view(np.int32)[:, None], *first, *second])


def unpack_alias(records: Array) -> tuple[Array, list[Array]]:
    """Whether each outcome `[slot, 2]` can be drawn, and its words."""
    possible = jnp.stack([records[:, 0] != 0, jnp.ones(len(records), bool)], -1)
    return possible, list(jnp.unstack(records[:, 1:].reshape(len(records), 2, -1), axis=-1))


def draw_alias(records: Array, row: Array | int, width: int, bits: Array) -> list[Array]:
    """Draw from a row, and return the outcome's words. The first must not be negative."""
    size, flat = records.shape[1], jnp.ravel(records)
    place = jnp.broadcast_to(jnp.uint32(row) * (width * size), bits.shape)
    if width > 1:
        place = compiler.apart(place + jnp.uint32(below(bits, width)) * size)
        is_second = bits * np.uint32(width) >= jnp.uint32(lookup(flat, place))
        place += jnp.uint32(is_second) * (size // 2)
    first = lookup(flat, place := compiler.apart(place + 1))
    place = compiler.after(first, place)
    return [first, *(lookup(flat, place + word) for word in range(1, size // 2))]
