"""Counts that stay exact past 2^32 without 64-bit integers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.core.pytree import struct


@struct
class Count:
    """Whole numbers `high * 2^32 + low`, of any shape."""

    high: Any  # uint32
    low: Any  # uint32

    @staticmethod
    def of(value: Any) -> Count:
        """From NumPy or Python integers of any size, or from JAX integers below 2^32."""
        if isinstance(value, Array):
            return Count(jnp.zeros(value.shape, jnp.uint32), value.astype(jnp.uint32))
        high, low = np.divmod(np.asarray(value, np.int64), 2**32)
        return Count(high.astype(np.uint32), low.astype(np.uint32))

    def __add__(self, other: Count | Array | int) -> Count:
        other = other if isinstance(other, Count) else Count.of(other)
        low = jnp.add(self.low, other.low)
        return Count(self.high + other.high + (low < other.low), low)

    def __neg__(self) -> Count:
        """The count that cancels this one in a sum."""
        return Count(~self.high, ~self.low) + 1

    def __gt__(self, other: Count) -> Array:
        return jnp.where(self.high == other.high, self.low > other.low, self.high > other.high)

    def until(self, end: Count) -> Array:
        """`end - self` for an `end` that is not smaller, as int32; it saturates."""
        borrow = end.low < self.low
        return Count(end.high - self.high - borrow, end.low - self.low).saturated()

    def saturated(self) -> Array:
        """As int32, with larger counts held at 2^31 - 1."""
        top = np.uint32(2**31 - 1)
        return jnp.where(self.high > 0, top, jnp.minimum(self.low, top)).astype(jnp.int32)

    def approximate(self) -> Array:
        """As floats."""
        return jnp.asarray(self.high, float) * 2.0**32 + jnp.asarray(self.low, float)

    def exact(self) -> Any:
        """As NumPy int64. Not for traced counts."""
        return np.asarray(self.high, np.int64) * 2**32 + np.asarray(self.low, np.int64)

    @property
    def positive(self) -> Array:
        return (self.high | self.low) != 0
