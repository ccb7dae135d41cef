"""Where the sampler's episodes begin: at a reset, an exploring start or a warm start."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.core.draws import below, fast_key, key_words, lookup, random_bits
from mcjax.sampling.actor import ACT_UNIFORMLY, BEHAVE, Actor, Noise, choose_lanes
from mcjax.sampling.behavior import Starts


class Start(NamedTuple):
    """How each lane would begin an episode at one row. Fields are `[lane]`."""

    env_states: Any
    mode: Any = BEHAVE  # that of `Actor.step`, and BEHAVE in the lanes that do not begin
    actions: Array | None = None


def block_of_starts(
    actor: Actor, words: Array, shape: tuple[int, int]
) -> tuple[Any, Callable[[Any, Noise, Array, Array], Start]]:
    """Draws `[row, lane]` made from three random `words`, and a function that uses a row of them.

    It also takes the row's noise, the episodes that each lane owes, and the lanes that begin.
    """
    starts, seed, key = actor.behavior.starts, words[:2], fast_key(words[2])
    if starts is None:
        return actor.reset(seed, shape), lambda reset, *_: Start(reset)

    if isinstance(starts, Starts):

        def explore(bits: Array, noise: Noise, owed: Array, begins: Array) -> Start:
            pairs = lookup(starts.pairs, _choose(starts, bits, owed)).astype(jnp.uint32)
            states, actions = map(jnp.int32, jnp.divmod(pairs, np.uint32(actor.env.num_actions)))
            own_words = key_words(seed, bits.shape, noise.row * len(bits))
            return Start(actor.reset_to(own_words, states), ACT_UNIFORMLY * begins, actions)

        return random_bits(key, shape), explore

    # Few episodes begin in one block of a lane, so one state and one word serve for them all.
    resets, (bits, coins) = actor.reset(seed, shape), random_bits(key, (2, shape[1]))
    warm_states = starts.reached.draw(bits, resets)
    share = jnp.where(starts.reached.count > 0, starts.share, 0)

    def warm(reset: Any, noise: Noise, owed: Array, begins: Array) -> Start:
        coin = coins + jnp.uint32(noise.row) * np.uint32(0x9E3779B9)
        is_warm = begins & (coin >> 8 < jnp.uint32(share * 2**24))
        return Start(choose_lanes(is_warm, warm_states, reset), ACT_UNIFORMLY * is_warm)

    return resets, warm


def _choose(starts: Starts, bits: Array, owed: Array) -> Array:
    if starts.turn is None:
        return below(bits, starts.count)
    # No two episodes of a batch have the same number, whichever lane runs ahead.
    number = jnp.maximum(owed - 1, 0) * len(owed) + jnp.arange(len(owed), dtype=jnp.int32)
    return (starts.turn + number) % jnp.maximum(starts.count, 1)
