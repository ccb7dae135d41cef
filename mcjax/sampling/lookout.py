"""Picking a few of the states that lanes come by, for warm starts. New ones go first."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mcjax.backend import compiler
from mcjax.core.draws import below
from mcjax.core.episodes import ACTIVE, GOES_ON, OPEN, TERMINATED, Sightings
from mcjax.sampling.actor import UNIFORM, Actor, Transitions, choose_lanes
from mcjax.sampling.behavior import WarmStarts

# A lane's blocks take turns to fill these.
FINDS_A_LANE = 8


class Finds(NamedTuple):
    """Fields are `[find, lane]`, or `[lane]` for one block."""

    env_states: Any
    merit: Array  # 0 for none, 1 for a known state and 2 for a new one


def no_finds(actor: Actor, lanes: int) -> Finds:
    shape = FINDS_A_LANE, lanes
    return Finds(actor.blank_states(*shape), jnp.zeros(shape, jnp.int32))


def watch(
    find: Finds, actor: Actor, bits: Array, row: Array, rows: int, both: Any, step: Transitions
) -> Finds:
    """Consider one of `both` the states before and after a step, at a `row` of a block's `rows`.

    The block's `bits` say which. Start states come only before a step, and a cut's only after.
    """
    starts = actor.behavior.starts
    assert isinstance(starts, WarmStarts)
    after = bits & 1 == 1
    usable = jnp.where(
        after,
        (step.flags & (ACTIVE | GOES_ON | OPEN) != 0) & (step.flags & TERMINATED == 0),
        step.flags & (ACTIVE | UNIFORM) == ACTIVE,  # a warm start would only pick itself again
    )
    numbers = compiler.apart(jnp.uint32(jnp.where(after, step.next_states, step.states)))
    is_new = starts.reached.lacks(jnp.int32(numbers), actor.env.num_states)
    merit = jnp.int32(usable * jnp.where(is_new, 2, row <= below(bits, rows)))
    env_states = jax.tree.map(lambda old, new: jnp.where(after, new, old), *both)
    return choose_lanes(merit >= jnp.maximum(find.merit, 1), Finds(env_states, merit), find)


def sightings(finds: Finds, actor: Actor) -> Sightings:
    env_states, merit = jax.tree.map(lambda x: x.reshape(finds.merit.size, *x.shape[2:]), finds)
    numbers = jnp.where(merit > 0, actor.observe(env_states), -1)
    return Sightings(numbers, jax.tree.leaves(env_states))
