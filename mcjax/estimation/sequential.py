"""Visiting steps one at a time, for the updates whose order matters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import compiler
from mcjax.core.episodes import FIRST, LAST, Episodes
from mcjax.core.rows import Column, read_entry, write_entry


class Change(NamedTuple):
    """`table[place] = values`."""

    place: tuple[Array, ...]
    values: Any


class _Walk(NamedTuple):
    tables: list[Any]
    # Written at the start of the next step. XLA copies a table that is read and then written.
    changes: list[Change]
    row: Array
    log_weight: Array
    going: Array


def walk_back(
    visit: Callable[[list[Any], Any, Array], tuple[list[Change], Array]],
    tables: list[Any],
    ranks: list[int],
    episodes: Episodes,
    columns: Any,
    needed: Column,
) -> list[Any]:
    """The pseudocode's two loops: for each episode in turn, for t = T-1, ..., 0.

    `changes, log_weight = visit(tables, step, log_weight)` gives a `Change` for each of `tables`,
    with as many indices as `ranks` says. `step` holds that step's entry of each of `columns`
    `[time, lane]`. Each episode starts with weight 1, and weight 0 ends it. A step is passed over
    unless it is `needed` or the first.
    """

    def changed(walk: _Walk) -> list[Any]:
        both = zip(walk.tables, walk.changes, strict=True)
        return [write_entry(table, values, *index) for table, (index, values) in both]

    def walk_lane(lane: Array, walk: _Walk) -> _Walk:
        def has(bits: int, row: Array) -> Array:
            return read_entry(episodes.flags, row, lane) & bits != 0

        def visit_step(walk: _Walk) -> _Walk:
            row = lax.while_loop(
                lambda row: ~(read_entry(needed, row, lane) | has(FIRST, row)),
                lambda row: row - 1,
                walk.row,
            )
            tables = changed(walk)
            changes, log_weight = visit(tables, read_entry(columns, row, lane), walk.log_weight)
            going = ~has(FIRST, row) & (log_weight != -jnp.inf)
            return _Walk(tables, changes, row - 1, log_weight, going)

        def walk_episode(loop: tuple[Array, _Walk]) -> tuple[Array, _Walk]:
            end = lax.while_loop(
                lambda row: (row < episodes.num_rows) & ~has(LAST, row),
                lambda row: row + 1,
                loop[0],
            )
            walk = loop[1]._replace(
                row=end, log_weight=jnp.zeros(()), going=end < episodes.num_rows
            )
            return end + 1, lax.while_loop(lambda walk: walk.going, visit_step, walk)

        return lax.while_loop(lambda loop: loop[0] < episodes.num_rows, walk_episode, (zero, walk))[
            1
        ]

    def walk_lanes() -> list[Any]:
        corners = [(zero,) * rank for rank in ranks]
        none = [
            Change(at, read_entry(table, *at)) for table, at in zip(tables, corners, strict=True)
        ]
        walk = _Walk(tables, none, zero, jnp.zeros(()), jnp.bool(False))
        return changed(lax.fori_loop(zero, jnp.int32(episodes.flags.shape[1]), walk_lane, walk))

    zero = jnp.int32(0)
    return compiler.fused(walk_lanes)
