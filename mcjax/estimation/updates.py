"""The textbook's incremental means."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.core import checks
from mcjax.core.guards import unguarded


@unguarded
def weighted_update(
    mean: ArrayLike, total_weight: ArrayLike, value: ArrayLike, weight: ArrayLike
) -> tuple[Array, Array]:
    """`C += W; Q += W / C * (G - Q)`, elementwise (Sutton and Barto, eq. 5.8).

    Returns the new `(mean, total_weight)`, in the shape that the arguments broadcast to. A weight
    of 0 changes nothing.
    """
    _check_sum(total_weight, weight)
    mean, value = (jnp.asarray(x, jnp.result_type(x, float)) for x in (mean, value))
    total = jnp.add(total_weight, weight)
    share = jnp.where(total > 0, weight / total, 0)
    moved = jnp.where(share == 1, value, mean + share * jnp.subtract(value, mean))
    return jnp.where(share == 0, mean, moved), total


@unguarded
def sample_average_update(
    mean: ArrayLike, count: ArrayLike, value: ArrayLike
) -> tuple[Array, Array]:
    """`N += 1; Q += (G - Q) / N`, elementwise (Sutton and Barto, eq. 2.3).

    Returns the new `(mean, count)`, in the shape that the arguments broadcast to.
    """
    return weighted_update(mean, count, value, 1)


def _check_sum(total_weight: ArrayLike, weight: ArrayLike) -> None:
    """Whole weights stay whole, so their sum could wrap around."""
    dtype = jnp.result_type(total_weight, weight)
    if jnp.issubdtype(dtype, jnp.integer) and not checks.is_traced(total_weight, weight):
        total = np.asarray(total_weight, float) + np.asarray(weight, float)
        remedy = f"that overflows {dtype}, so give floats"
        checks.check_entries("The new total", total, total > jnp.iinfo(dtype).max, remedy)
