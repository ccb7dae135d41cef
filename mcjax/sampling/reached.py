"""The states that episodes have reached, kept so that later episodes can start from them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mcjax.backend import limits
from mcjax.core import struct
from mcjax.core.draws import below, lookup
from mcjax.core.episodes import Sightings


@struct
class Reached:
    """A recent environment state for each number. `observe` may give one number to many states.

    Number n has slot `n % slots`. There is a slot for each number, unless states are very large.
    """

    numbers: Array  # [slot], -1 while the slot is empty
    leaves: list[Array]  # [slot, ...], those of the states' pytree
    filled: Array  # [slot], the slots in use come first
    count: Array  # [], and how many they are

    @staticmethod
    def nothing(num_states: int, one_state: Any) -> Reached:
        """An empty store for states of the shapes and types of `one_state`."""
        slots = min(num_states, limits.states_that_fit(one_state))
        leaves = [jnp.zeros((slots, *x.shape), x.dtype) for x in jax.tree.leaves(one_state)]
        empty = jnp.full(slots, -1, jnp.int32)
        return Reached(empty, leaves, jnp.zeros_like(empty), jnp.int32(0))

    def lacks(self, numbers: Array, num_states: int) -> Array:
        slots = numbers if len(self.numbers) == num_states else numbers % len(self.numbers)
        return lookup(self.numbers, slots, mode="clip") != numbers

    def draw(self, bits: Array, like: Any) -> Any:
        """A uniform choice for each of `bits`, as a pytree `like` the environment's states."""
        slots = lookup(self.filled, below(bits, self.count))
        return jax.tree.unflatten(jax.tree.structure(like), [leaf[slots] for leaf in self.leaves])

    def adding(self, seen: Sightings | None) -> Reached:
        if seen is None:
            return self
        size, order = len(self.numbers), jnp.arange(len(seen.numbers), dtype=jnp.int32)
        slots = jnp.where(seen.numbers >= 0, seen.numbers % size, size)
        # Each slot takes one sighting, so that all its leaves come from the same state.
        chosen = jnp.zeros(size, jnp.int32).at[slots].max(order, mode="drop")
        slots = jnp.where(lookup(chosen, slots, mode="clip") == order, slots, size)
        is_new = (slots < size) & (lookup(self.numbers, slots, mode="clip") < 0)
        places = jnp.where(is_new, self.count + jnp.cumsum(is_new, dtype=jnp.int32) - 1, size)
        numbers, leaves = jax.tree.map(
            lambda kept, new: kept.at[slots].set(new, mode="drop"),
            (self.numbers, self.leaves),
            tuple(seen),
        )
        filled = self.filled.at[places].set(slots, mode="drop")
        return Reached(numbers, leaves, filled, self.count + is_new.sum(dtype=jnp.int32))

    def merge(self, other: Reached) -> Reached:
        return other.adding(Sightings(jnp.where(other.numbers < 0, self.numbers, -1), self.leaves))
