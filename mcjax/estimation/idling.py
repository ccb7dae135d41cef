"""Noticing that episodes have begun to go round a loop that pays nothing.

Completed by V, their returns would confirm whatever V claims, and the policy would stay in the
loop. Counted as they are, with nothing to follow, they lead it out.

One episode cannot tell such a loop from a long way to a reward. But news of rewards and endings
keeps coming back along a way, from cut to cut, and none reaches a loop.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from mcjax.core import rows
from mcjax.core.draws import IN_BOUNDS, lookup, second_coordinate
from mcjax.core.episodes import ACTIVE, CUT, GOES_ON, OPEN, TERMINATED, Episodes


def age_of_news(before: Array, episodes: Episodes, policy: Array) -> Array:
    """`[S]`: how many episodes ago `policy` was last seen to lead to a reward or an end."""
    ages = before + episodes.metrics.num_episodes

    def step(later: Array, row: Any) -> tuple[Array, Array]:
        stops, is_open, state, action, reward, next_state = row
        age = jnp.where(stops, is_open * lookup(ages, next_state, mode="clip"), later)
        own = lookup(policy.ravel(), state * policy.shape[1] + action) > 0
        age = jnp.where(own, jnp.where(reward == 0, age, 0), jnp.inf)
        return age, age

    def add(least: Array, block: Any) -> Array:
        age, states, flags = block
        age = jnp.where(flags & (ACTIVE | GOES_ON | OPEN) != 0, age, jnp.inf)
        return least.at[states].min(age, **IN_BOUNDS)

    steps = episodes.states, episodes.actions, episodes.rewards, episodes.next_states
    columns: Any = episodes.stops(), episodes.left_open(), *steps
    ahead = rows.scan_back(step, jnp.zeros(episodes.flags.shape[1]), columns, episodes.num_rows)
    columns = ahead, episodes.states, episodes.flags
    blocks = jnp.int32(0), rows.count_blocks(columns, episodes.num_rows)
    return rows.fold_blocks(add, ages, columns, blocks)


def end_some(chances: Array, episodes: Episodes) -> Array:
    """The flags `[time, lane]`, after ending episodes by the `chances` `[S]` of where they stop."""
    flags = episodes.flags
    places = jnp.arange(flags.size, dtype=jnp.uint32).reshape(flags.shape)
    draws = second_coordinate(places).astype(float) / 2.0**32
    ended = rows.as_arrays(episodes.left_open())
    ended &= draws < lookup(chances, episodes.next_states, mode="clip")
    as_ended = flags & ~(CUT | OPEN) | TERMINATED * (flags & ACTIVE != 0)
    return jnp.where(ended, as_ended, flags).astype(flags.dtype)
