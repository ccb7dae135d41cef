"""Refusing work that is too large, before it starts."""

import chex
import jax

from mcjax.backend import memory
from mcjax.backend.placement import on_cpu
from mcjax.backend.sizes import MAX_STEP_SLOTS

MAX_PAIRS = 2**26
# The peak of a training run, with its tables' working copies.
BYTES_A_PAIR, _BYTES_A_STEP_SLOT = 480, 32

_STATE_BYTES = 2**26


def host_bytes(device_bytes: float) -> float:
    """What arrays of JAX take of the process's memory. An accelerator has its own."""
    return device_bytes if on_cpu() else 0


def check_room_to_learn(num_states: int, num_actions: int) -> None:
    check_table_size(num_states, num_actions)
    num_pairs = num_states * num_actions
    needed = host_bytes(num_pairs * BYTES_A_PAIR)
    memory.check_room(needed, f"Tables of {num_pairs:,} pairs", "Merge states in observe")


def check_table_size(num_states: int, num_actions: int) -> None:
    if (pairs := int(num_states) * int(num_actions)) > MAX_PAIRS:
        raise ValueError(
            f"num_states x num_actions is {pairs:,}, above the limit of {MAX_PAIRS:,}; the tables "
            f"would need about {pairs * BYTES_A_PAIR / 1e9:,.0f} GB of memory. Merge states in "
            "observe."
        )


def check_buffer_size(step_slots: int, remedy: str) -> None:
    if step_slots > MAX_STEP_SLOTS:
        raise ValueError(
            f"These episodes need room for {step_slots:,} steps at once, above the limit of "
            f"{MAX_STEP_SLOTS:,}: about {step_slots * _BYTES_A_STEP_SLOT / 1e9:,.0f} GB of memory. "
            f"{remedy}."
        )
    memory.check_room(host_bytes(step_slots * _BYTES_A_STEP_SLOT), "These episodes", remedy)


def states_that_fit(one_state: chex.ArrayTree) -> int:
    """How many environment states like this one a buffer may hold."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one_state))
    return max(_STATE_BYTES // max(size, 1), 1)


def check_room_for_states(buffers: float, remedy: str) -> None:
    """For so many `buffers` full of states. Following their tails makes three copies."""
    memory.check_room(host_bytes(3 * buffers * _STATE_BYTES), "The states at the cuts", remedy)
