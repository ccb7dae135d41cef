"""Loops over `[time, lane]` arrays that stop after the rows in use.

A buffer must have room for the worst case, and is often far from full. These loops take it a block
of rows at a time, so their cost follows `num_rows`, which may be traced.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from mcjax.backend import compiler, placement
from mcjax.core.pytree import assign, static, struct

BLOCK_ROWS = 64


@struct
class Lazy:
    """`function(*columns)`, elementwise. The loops here work it out only for the rows they read."""

    columns: tuple[Any, ...]
    function: Callable[..., Any] = static()

    def __init__(self, function: Callable[..., Any], *columns: Any) -> None:
        assign(self, function=function, columns=columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return jax.tree.leaves(self)[0].shape


Column = Array | Lazy


def as_arrays(tree: Any) -> Any:
    """`tree`, with each `Lazy` turned into an array."""
    return jax.tree.map(
        lambda node: node.function(*as_arrays(node.columns)) if isinstance(node, Lazy) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Lazy),
    )


def largest_block() -> int:
    """An accelerator waits for its host after each block, so it takes larger ones if it can."""
    return BLOCK_ROWS if placement.on_cpu() else 4 * BLOCK_ROWS


def block_rows(arrays: Any) -> int:
    return math.gcd(len(jax.tree.leaves(arrays)[0]), largest_block())


def count_blocks(arrays: Any, num_rows: Any) -> Array:
    return divide_up(num_rows, block_rows(arrays))


def divide_up(count: ArrayLike, size: int) -> Array:
    # `//` allows for negative numbers, and takes ten operations to compile.
    return lax.div(jnp.int32(count) + (size - 1), jnp.int32(size))


def _flat(arrays: Any) -> Any:
    """Row after row. A CPU copies and fills such arrays with vectors, but not short rows."""
    return jax.tree.map(jnp.ravel, arrays)


def blank(shapes: Any, traced: Array) -> Any:
    """Flat zeros, as many as arrays of these `shapes` hold.

    XLA would copy zeros that are constant, or equal to others. These seem to depend on the array
    `traced`, so it writes them in place.
    """
    zeros, _ = compiler.apart((jax.tree.map(lambda x: jnp.zeros((), x.dtype), shapes), traced))
    filled = jax.tree.map(lambda x, zero: jnp.full(x.size, zero), shapes, zeros)
    return compiler.apart(filled)


def read_block(arrays: Any, number: Array, num_blocks: int) -> Any:
    """One of that many equal parts of each array, flat."""

    def read(array: Array) -> Array:
        size = array.size // num_blocks
        return lax.dynamic_slice_in_dim(array, jnp.uint32(number * size), size)

    return as_arrays(jax.tree.map(read, _flat(arrays)))


def write_block(arrays: Any, block: Any, number: Array) -> Any:
    """Put a `block` of rows into flat `arrays`, as their part of that `number`."""

    def write(arrays: Any, part: Any, number: Array) -> Any:
        def put(array: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(array, new, jnp.uint32(number * len(new)), 0)

        return jax.tree.map(put, arrays, part)

    def write_half(half: Array, arrays: Any) -> Any:
        return write(arrays, read_block(block, half, 2), 2 * number + half)

    block, (first, *others) = _flat(block), jax.tree.leaves(block)
    if not (others and placement.on_cpu()) or len(first) % 2:
        return write(arrays, block, number)
    # XLA compiles no loop whole that writes several large arrays, unless it does little else.
    return lax.fori_loop(jnp.int32(0), jnp.int32(2), write_half, arrays)


def read_entry(tree: Any, *index: Array) -> Any:
    """`leaf[index]` for every leaf, in the form that XLA compiles into a plain loop."""

    def read(leaf: Array) -> Array:
        rest = leaf.shape[len(index) :]
        corner = _corner(index, leaf)
        sizes = (*[1] * len(index), *rest)
        return lax.dynamic_slice(leaf, corner, sizes, allow_negative_indices=False).reshape(rest)

    return as_arrays(jax.tree.map(read, tree))


def write_entry(tree: Any, values: Any, *index: Array) -> Any:
    """`leaf.at[index].set(value)` for every leaf, likewise."""

    def write(leaf: Array, value: Array) -> Array:
        corner = _corner(index, leaf)
        value = value.reshape(*[1] * len(index), *value.shape)
        return lax.dynamic_update_slice(leaf, value, corner, allow_negative_indices=False)

    return jax.tree.map(write, tree, values)


def _corner(index: tuple[Array, ...], leaf: Array) -> list[ArrayLike]:
    # XLA clamps an unsigned index in fewer instructions.
    return [*map(jnp.uint32, index), *[np.uint32(0)] * (leaf.ndim - len(index))]


def fold_blocks(
    add: Callable[[Any, Any], Any], total: Any, arrays: Any, blocks: tuple[Any, Any]
) -> Any:
    """`total = add(total, block)` for each flat block in the range `blocks`."""
    room = len(jax.tree.leaves(arrays)[0]) // block_rows(arrays)
    return lax.fori_loop(*blocks, lambda i, so_far: add(so_far, read_block(arrays, i, room)), total)


def count_true(column: Column, num_rows: Any) -> Array:
    zero = jnp.int32(0)
    blocks = zero, count_blocks(column, num_rows)
    return fold_blocks(
        lambda total, block: total + block.sum(dtype=jnp.int32), zero, column, blocks
    )


def any_true(column: Column, num_rows: Any) -> Array:
    """An accelerator reads the unused rows too, which must be false, so as not to wait."""
    return count_true(column, num_rows) > 0 if placement.on_cpu() else as_arrays(column).any()


def scan_rows(
    step: Callable[[Any, Any], Any], carry: Any, arrays: Any, num_rows: Any, *, reverse: bool
) -> Any:
    """The outputs of `lax.scan` over the blocks that hold the first `num_rows` rows, or over all.

    The other rows give 0.
    """

    def scan(carry: Any, block: Any) -> Any:
        return lax.scan(
            step, carry, as_arrays(block), reverse=reverse, unroll=compiler.unrolled(16)
        )

    if num_rows is None:
        return scan(carry, arrays)[1]
    size, blocks = block_rows(arrays), count_blocks(arrays, num_rows)
    shapes, (rows, *row) = jax.eval_shape(scan, carry, arrays)[1], jax.tree.leaves(arrays)[0].shape

    def one_block(done: Array, loop: Any) -> Any:
        number = blocks - 1 - done if reverse else done
        block = compiler.apart(read_block(arrays, number, rows // size))
        carry, outputs = scan(loop[0], jax.tree.map(lambda x: x.reshape(size, *row), block))
        return carry, write_block(loop[1], outputs, number)

    filled = lax.fori_loop(jnp.int32(0), blocks, one_block, (carry, blank(shapes, blocks)))[1]
    return jax.tree.map(lambda array, like: array.reshape(like.shape), filled, shapes)


scan_back = functools.partial(scan_rows, reverse=True)
