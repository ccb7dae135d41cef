"""Calling a reversed scan on a user's arrays `[time, ...]` without compiling at every call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcjax.core import checks
from mcjax.core.rows import BLOCK_ROWS, Lazy, as_arrays

# Up to this many numbers, a copy through the host costs far less than compiling for a new length.
_LARGEST_PADDED = 2**16


def as_column(name: str, values: Any, dtype: Any) -> Any:
    """`values` as an array `[time, ...]`. A small one is on the host, where it can be padded."""
    if isinstance(values, Lazy):
        return values
    is_large = isinstance(values, jax.Array) and values.size > _LARGEST_PADDED
    if is_large or checks.is_traced(values):
        column: Any = jnp.asarray(values, dtype)
    else:
        column = np.asarray(values, jax.dtypes.canonicalize_dtype(dtype))
    if column.shape == ():
        raise ValueError(f"{name} is one number; it must be an array [time, ...].")
    return column


def for_any_length(scan: Callable[..., Any]) -> Callable[..., Any]:
    """`scan(columns, discount, num_rows, **modes)`, compiled once for many lengths.

    A row of its result must depend only on that row of `columns` and on later ones.
    """

    def scan_used(columns: Any, discount: Any, num_rows: Any, **modes: str) -> Any:
        # The scan goes on to the end of a block, and a user's unused rows may hold anything.
        if num_rows is not None:
            columns = jax.tree.map(functools.partial(_blank_from, num_rows), columns)
        return scan(columns, discount, num_rows, **modes)

    @functools.cache
    def compiled(**modes: str) -> Callable[..., Any]:
        return jax.jit(functools.partial(scan_used, **modes), inline=True)

    def call(columns: Any, discount: Any, num_rows: Any, **modes: str) -> Any:
        leaves = jax.tree.leaves(columns, is_leaf=lambda node: isinstance(node, Lazy))
        is_tracing = checks.is_tracing(columns, discount, num_rows)
        if is_tracing and any(isinstance(leaf, Lazy) for leaf in leaves):
            return scan(columns, discount, num_rows, **modes)
        # The function of a `Lazy` is new at each call, and so would be compiled again.
        columns, discount = as_arrays(columns), jnp.asarray(discount, float)
        length, size = leaves[0].shape[0], np.prod(leaves[0].shape)
        if num_rows is not None and not checks.is_traced(num_rows):
            num_rows = checks.check_count("num_rows", num_rows, least=0, most=length)
        if is_tracing or num_rows is not None or size > _LARGEST_PADDED:
            return compiled(**modes)(columns, discount, num_rows)
        extra = max(BLOCK_ROWS, 1 << (length - 1).bit_length()) - length
        padded = jax.tree.map(lambda column: _pad_before(np.asarray(column), extra), columns)
        rows = jax.device_get(compiled(**modes)(padded, discount, None))
        return jax.device_put(jax.tree.map(lambda column: column[extra:], rows))

    return call


def _blank_from(row: Any, column: jax.Array) -> jax.Array:
    is_used = jax.lax.broadcasted_iota(jnp.int32, column.shape, 0) < row
    return jnp.where(is_used, column, jnp.zeros((), column.dtype))


def _pad_before(column: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([np.zeros((rows, *column.shape[1:]), column.dtype), column])
