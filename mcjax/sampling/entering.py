"""How each state has been entered. A step function reveals its terminal states only by running."""

import jax.numpy as jnp
from jax import Array

from mcjax.core import rows
from mcjax.core.episodes import ACTIVE, TERMINATED, Episodes
from mcjax.envs import Env, follows_tables

# From least to most telling.
NEVER, BY_TERMINATING, BY_GOING_ON = 0, 1, 2


def none_entered(env: Env) -> Array | None:
    """`[S]`, or None for tables, which tell all this themselves."""
    return None if follows_tables(env) else jnp.full(env.num_states, NEVER, jnp.int32)


def way_in(flags: Array) -> Array:
    way = jnp.where(flags & TERMINATED, BY_TERMINATING, BY_GOING_ON)
    return jnp.int32(way * (flags & ACTIVE != 0))


def mark_entered(entered: Array | None, episodes: Episodes) -> Array | None:
    def mark(entered: Array, block: tuple[Array, Array]) -> Array:
        places = entered.at[block[0]]
        return places.max(way_in(block[1]), mode="drop", wrap_negative_indices=False)

    if entered is None:
        return None
    columns = episodes.next_states, episodes.flags
    blocks = jnp.int32(0), rows.count_blocks(columns, episodes.num_rows)
    return rows.fold_blocks(mark, entered, columns, blocks)
