"""Loops over `[time, lane]` arrays that stop after the rows in use.

A buffer must have room for the worst case, and is often far from full. These loops take it a block
of rows at a time, so their cost follows `num_rows`, which may be traced.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.core import backend

BLOCK_ROWS = 128


def block_rows(arrays: Any) -> int:
    return math.gcd(len(jax.tree.leaves(arrays)[0]), BLOCK_ROWS)


def count_blocks(arrays: Any, num_rows: Any) -> Array:
    return jnp.int32(-(-num_rows // block_rows(arrays)))


def read_rows(arrays: Any, first: Array, count: int) -> Any:
    return jax.tree.map(
        lambda array: lax.dynamic_slice_in_dim(array, first, count, allow_negative_indices=False),
        arrays,
    )


def write_rows(arrays: Any, rows: Any, first: Array) -> Any:
    return jax.tree.map(
        lambda array, new: lax.dynamic_update_slice_in_dim(
            array, new, first, 0, allow_negative_indices=False
        ),
        arrays,
        rows,
    )


def fold_blocks(
    add: Callable[[Any, Any], Any], total: Any, arrays: Any, blocks: tuple[Any, Any]
) -> Any:
    """`total = add(total, block)` for each block in the range `blocks`."""
    size = block_rows(arrays)
    return lax.fori_loop(
        *blocks, lambda i, so_far: add(so_far, read_rows(arrays, i * size, size)), total
    )


def map_rows(function: Callable[[Any], Any], arrays: Any, num_rows: Any) -> Any:
    """An elementwise `function` of the rows in use; the other rows give 0."""
    return _scan_blocks(lambda carry, block: (carry, function(block)), None, arrays, num_rows)


def scan_back(step: Callable[[Any, Any], Any], carry: Any, arrays: Any, num_rows: Any) -> Any:
    """The outputs of a reversed `lax.scan` over the first `num_rows` rows, or all for None."""

    def scan(carry: Any, block: Any) -> Any:
        return lax.scan(step, carry, block, reverse=True)

    if num_rows is None:
        return scan(carry, arrays)[1]
    return _scan_blocks(scan, carry, arrays, num_rows)


def _scan_blocks(scan: Callable[[Any, Any], Any], carry: Any, arrays: Any, num_rows: Any) -> Any:
    size, blocks = block_rows(arrays), count_blocks(arrays, num_rows)

    def one_block(done: Array, loop: Any) -> Any:
        first = (blocks - 1 - done) * size
        carry, outputs = scan(loop[0], read_rows(arrays, first, size))
        return carry, write_rows(loop[1], outputs, first)

    def all_blocks() -> Any:
        shapes = jax.eval_shape(scan, carry, arrays)[1]
        empty = jax.tree.map(lambda output: jnp.zeros(output.shape, output.dtype), shapes)
        return lax.fori_loop(jnp.int32(0), blocks, one_block, (carry, empty))[1]

    return backend.fused(all_blocks)
