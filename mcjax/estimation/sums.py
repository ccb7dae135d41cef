"""Summing the steps of a batch by the table entries that they belong to."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import placement
from mcjax.core import rows
from mcjax.core.draws import IN_BOUNDS

# From a block of rows: its entries, and the terms to sum. All are `[time, lane]`.
Terms = Callable[[Any], tuple[Array, Sequence[Array]]]

# Lanes that add to the same number wait for each other, so each few have a copy of the table.
_LANES_A_COPY, _MOST_COPIED_ENTRIES = 64, 2**20


def sum_by_entry(terms: Terms, columns: Any, size: int, blocks: tuple[Any, Any]) -> list[Array]:
    """The sum `[size]` of each of the `terms`, over the range `blocks` of the `columns`."""
    count = len(jax.eval_shape(lambda: terms(rows.as_arrays(columns)))[1])
    method = _in_pairs if placement.on_cpu() else _in_copies
    return method(terms, columns, (size, count), blocks)


def _in_pairs(
    terms: Terms, columns: Any, shape: tuple[int, int], blocks: tuple[Any, Any]
) -> list[Array]:
    """On CPU a scatter costs about the same for a complex number as for a real one."""
    (size, count), pairs = shape, shape[1] // 2

    def add(totals: list[Array], block: Any) -> list[Array]:
        entries, parts = jax.tree.map(jnp.ravel, terms(block))
        packed = [lax.complex(*parts[2 * i : 2 * i + 2]) for i in range(pairs)]
        return [
            total.at[entries].add(new, **IN_BOUNDS)
            for total, new in zip(totals, [*packed, *parts[2 * pairs :]], strict=True)
        ]

    zeros = [jnp.zeros(size, complex)] * pairs + [jnp.zeros(size)] * (count % 2)
    totals = rows.fold_blocks(add, zeros, columns, blocks)
    halves = [half for pair in totals[:pairs] for half in (pair.real, pair.imag)]
    # Arithmetic that reads complex numbers is not vectorised.
    return lax.optimization_barrier([*halves, *totals[pairs:]])


def _in_copies(
    terms: Terms, columns: Any, shape: tuple[int, int], blocks: tuple[Any, Any]
) -> list[Array]:
    """An accelerator adds in no fixed order. In 64 bits, that hardly shows in the 32 we keep."""
    (size, count), lanes = shape, jax.tree.leaves(columns)[0].shape[1]
    copies = max(min(lanes // _LANES_A_COPY, _MOST_COPIED_ENTRIES // size), 1)
    firsts, kept = jnp.arange(lanes, dtype=jnp.int32) % copies * size, jnp.result_type(float)

    def add(totals: Array, block: Any) -> Array:
        entries, parts = terms(block)
        # A step with nothing to add goes out of bounds, where it costs nothing.
        matters = jnp.any(jnp.stack(parts) != 0, 0)
        places = jnp.where(matters, firsts + entries, len(totals)).ravel()
        new = jnp.stack([part.ravel() for part in parts], -1)
        with jax.enable_x64(True):
            return totals.at[places].add(jnp.float64(new), mode="drop", wrap_negative_indices=False)

    with jax.enable_x64(True):
        zeros = jnp.zeros((copies * size, count), jnp.float64)
    totals = rows.fold_blocks(add, zeros, columns, blocks)
    with jax.enable_x64(True):
        totals = totals.reshape(copies, size, count).sum(0).astype(kept)
    return list(totals.T)
