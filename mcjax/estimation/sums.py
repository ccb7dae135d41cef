"""Summing the steps of a batch by the table entries that they belong to.

The sums have 64 bits. So they do not drift, a spread can be found from them in one pass, and the
order in which an accelerator adds hardly shows in the 32 bits that are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import batching, placement
from mcjax.core import rows

# On an accelerator, lanes that add to one number wait for each other, so each few have a copy.
_LANES_A_COPY, _MOST_COPIED_ENTRIES = 64, 2**20

# On CPU, the steps that do not count go to these in turn.
_SPARE_ENTRIES = 8


class Addends(NamedTuple):
    """Fields are `[time, lane]`."""

    entries: Array
    counted: Array  # booleans; the other steps may hold anything
    numbers: Sequence[Array]


type Terms = Callable[..., Sequence[Any]]


def _as_they_are(*numbers: Array) -> Sequence[Array]:
    return numbers


def sum_by_entry(
    addends: rows.Lazy,
    size: int,
    num_rows: Any,
    terms: Terms = _as_they_are,
    finish: Callable[..., Any] = _as_they_are,
) -> Any:
    """`finish(*sums)`, where `sums` `[size]` are those of each counted step's `terms(*numbers)`.

    `addends` gives `Addends`. Both functions work in 64 bits, and then floats are rounded.
    """
    kept = jnp.result_type(float)
    count = len(jax.eval_shape(lambda: terms(*rows.as_arrays(addends).numbers)))
    blocks = jnp.int32(0), rows.count_blocks(addends, num_rows)
    method = _one_by_one if placement.on_cpu() else _into_copies
    sums = batching.run_by_run(method, addends, terms, (size, count), blocks)
    with jax.enable_x64(True):
        found = finish(*sums.T)
        return jax.tree.map(lambda x: x.astype(kept) if x.dtype == jnp.float64 else x, found)


def _one_by_one(addends: rows.Lazy, terms: Terms, shape: tuple[int, int], blocks: Any) -> Array:
    """A scatter would pass over the steps again for each term."""
    size, count = shape

    def add_block(totals: Array, block: Addends) -> Array:
        spares = size + (lax.iota(jnp.int32, len(block.entries)) & _SPARE_ENTRIES - 1)
        firsts = jnp.uint32(jnp.where(block.counted, block.entries, spares) * count)
        steps = lax.optimization_barrier([firsts, *block.numbers])

        def add_step(index: Array, totals: Array) -> Array:
            place, *numbers = rows.read_entry(steps, index)
            for offset, term in enumerate(terms(*map(jnp.float64, numbers))):
                total = rows.read_entry(totals, place + offset) + term
                totals = rows.write_entry(totals, total, place + offset)
            return totals

        with jax.enable_x64(True):
            return lax.fori_loop(jnp.uint32(0), jnp.uint32(firsts.size), add_step, totals)

    totals = rows.fold_blocks(add_block, _zeros((size + _SPARE_ENTRIES) * count), addends, blocks)
    with jax.enable_x64(True):
        return totals.reshape(-1, count)[:size]


def _into_copies(addends: rows.Lazy, terms: Terms, shape: tuple[int, int], blocks: Any) -> Array:
    (size, count), lanes = shape, addends.shape[1]
    copies = max(min(lanes // _LANES_A_COPY, _MOST_COPIED_ENTRIES // size), 1)

    def add_block(totals: Array, block: Addends) -> Array:
        firsts = lax.rem(lax.iota(jnp.int32, len(block.entries)), jnp.int32(copies)) * size
        # A step that does not count goes out of bounds, where it costs nothing.
        places = jnp.where(block.counted, firsts + block.entries, len(totals))
        with jax.enable_x64(True):
            new = terms(*(jnp.float64(number) for number in block.numbers))
            stacked = jnp.stack([jnp.broadcast_to(jnp.float64(x), places.shape) for x in new], -1)
            return totals.at[places].add(stacked, mode="drop", wrap_negative_indices=False)

    totals = rows.fold_blocks(add_block, _zeros(copies * size, count), addends, blocks)
    with jax.enable_x64(True):
        return totals.reshape(copies, size, count).sum(0)


def _zeros(*shape: int) -> Array:
    with jax.enable_x64(True):
        return jnp.zeros(shape, jnp.float64)
