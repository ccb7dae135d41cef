"""Turning 32 random bits into a choice, and looking tables up without bounds checks."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mcjax.backend import compiler

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def lookup(table: Any, index: Array, **checks: Any) -> Array:
    """`table[index]` for indices that were already checked, unless `checks` gives a mode."""
    if jnp.size(index) == 1 and jnp.ndim(table) == 1 and not checks:  # the sequential loop
        found = lax.dynamic_slice_in_dim(table, jnp.uint32(index).reshape(()), 1)
        return found.reshape(jnp.shape(index))
    # A gather is not vectorised, and the barriers keep other work out of its loop. XLA clamps an
    # unsigned index in fewer instructions.
    index = compiler.apart(jnp.uint32(index))
    return compiler.apart(jnp.asarray(table).at[index].get(**IN_BOUNDS | checks))


def random_bits(key: Array, shape: tuple[int, ...] = ()) -> Array:
    return jax.random.bits(key, shape, jnp.uint32)


def below(bits: Array, bound: Array | int) -> Array:
    """A uniform integer in [0, bound): the high half of the 64-bit product `bits * bound`."""
    wide = jnp.broadcast_to(jnp.asarray(bound, jnp.uint32), bits.shape)
    return lax.mulhi(bits, wide).astype(jnp.int32)


def second_coordinate(bits: Array) -> Array:
    """Bits for a second choice, after `bits` made a first by comparison with thresholds.

    Multiplying by 2^32 over the golden ratio spreads the pairs (bits, result) evenly over the
    square, so that every joint probability of the two choices is right to about 1e-8. Adding a
    random word, which many such draws can share, makes it exact. This saves a random word a step.
    """
    return bits * np.uint32(0x9E3779B9)


def fast_key(bits: Array) -> Array:
    """A key made of one random word, for drawing many. Philox is faster than JAX's default."""
    return jax.random.wrap_key_data(bits[None], impl="philox2x32")


def key_words(seed: Array, shape: tuple[int, ...], first: Any = 0) -> Array:
    """The words `[*shape, 2]` of distinct 64-bit keys, counted from the random `seed` `[2]`.

    JAX's generators are ciphers, so keys that differ at all give independent draws.
    """
    numbers = jnp.uint32(first) + jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return jnp.stack([seed[0] + numbers, jnp.broadcast_to(seed[1], shape)], -1)


def call_with_key(method: Callable[..., Any], words: Array, *args: Any) -> Any:
    """`method(key, *args)`, with the key of `words` `[2]`: a fast one, unless `method` could tell.

    It can if it keeps the key in the state, or calls a sampler such as `jax.random.poisson`.
    """

    def call(impl: str) -> Any:
        return method(jax.random.wrap_key_data(words, impl=impl), *args)

    def types(impl: str) -> Any:
        return jax.tree.leaves(jax.eval_shape(lambda: call(impl)))

    try:
        indifferent = types("philox4x32") == types("threefry2x32")
    except NotImplementedError, TypeError, ValueError:
        indifferent = False
    return call("philox4x32" if indifferent else "threefry2x32")
