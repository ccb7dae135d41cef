"""One episode and one step at a time, for the updates whose order matters.

Tables change in place here. XLA would copy one at every step if it could move a read past a write,
so each entry is read by `_read` before it is written.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mcjax.backend import compiler
from mcjax.core import Step, Trajectory
from mcjax.core.episodes import FIRST, GOES_ON, LAST, Episodes
from mcjax.core.policies import argmax_policy
from mcjax.core.pytree import strongly_typed
from mcjax.core.rows import Column, Lazy, read_entry, write_entry
from mcjax.estimation.table import Table
from mcjax.estimation.visits import first_visits


def add_return(
    table: Table,
    entry: Array | tuple[Array, ...],
    value: Array,
    step_size: Array | float | None = None,
    *,
    log_weight: ArrayLike = 0.0,
) -> Table:
    """Average one return into `table[entry]`, or with a `step_size` take that step toward it."""
    index = entry if isinstance(entry, tuple) else (entry,)
    if len(index) != table.mean.ndim:
        raise ValueError(
            f"entry does not suit a table of shape {table.mean.shape}: give step.state for a table "
            "of states, and step.pair for one of pairs."
        )
    old = _read(table, *index)
    if step_size is not None:
        old, log_weight = old.faded(jnp.log1p(-step_size)), jnp.log(step_size)
    return write_entry(table, old.with_return(value, log_weight), *index)


def argmax_at(state: Array, q: Array, legal: Array, policy: Array, ties: str) -> Array:
    """`policy` `[S, A]`, with the row of this `state` made greedy in `q`."""
    current = _read(policy, state) if ties == "keep" else None
    values, allowed = read_entry((q, legal), state)
    return write_entry(policy, argmax_policy(values, allowed, current), state)


def _read[T](table: T, *index: Array) -> T:
    return compiler.apart(read_entry(table, *index))


def learn_in_order[T](
    learn: Callable[[T, Trajectory], T],
    state: T,
    episodes: Episodes,
    shape: tuple[int, ...] | None,
    tails: Column | None = None,
    *,
    v: Array | None = None,
) -> T:
    """`state = learn(state, episode)` for each of `episodes`, lane by lane.

    `shape` is `(S, A)`, or None if that is not known. `tails` and `v` are as for `step_returns`.
    """
    zero, num_rows = jnp.int32(0), episodes.num_rows
    firsts = first_visits(episodes, shape)
    columns = episodes.states, episodes.actions, episodes.rewards, episodes.behavior_probs, *firsts
    rests: Column = (
        Lazy(jnp.zeros_like, episodes.rewards) if tails is None else episodes.if_cut(tails)
    )
    if v is not None:
        later = jnp.roll(episodes.step_returns(episodes.discount, v=v), -1, 0)
        rests = Lazy(jnp.where, episodes.flagged(GOES_ON), later, episodes.where_left_open(v))

    def learn_lane(lane: Array, state: T) -> T:
        def next_row_with(bits: int, row: Array) -> Array:
            def lacks(row: Array) -> Array:
                return (row < num_rows) & (read_entry(episodes.flags, row, lane) & bits == 0)

            return lax.while_loop(lacks, lambda row: row + 1, row)

        def learn_episode(loop: tuple[Array, T]) -> tuple[Array, T]:
            first, last = loop[0], next_row_with(LAST, loop[0])

            def step_at(time: Array) -> Step:
                return Step(time, *read_entry(columns, first + time, lane))

            rest = read_entry(rests, last, lane)
            episode = Trajectory(last + 1 - first, rest, episodes.discount, step_at)
            return next_row_with(FIRST, last + 1), learn(loop[1], episode)

        loop = next_row_with(FIRST, zero), state
        return lax.while_loop(lambda loop: loop[0] < num_rows, learn_episode, loop)[1]

    lanes = jnp.int32(episodes.flags.shape[1])
    return lax.fori_loop(zero, lanes, learn_lane, strongly_typed(state))
