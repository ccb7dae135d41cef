"""Which steps of an episode count toward an entry."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mcjax.core import backend
from mcjax.core.draws import CHECKED, lookup
from mcjax.core.episodes import FIRST, Episodes
from mcjax.core.rows import read_rows, write_rows

VISIT_RULES = ("first", "every", "initial")


class Visits(NamedTuple):
    """Where returns go. Fields are `[time, lane]`."""

    entries: Array  # the flat table index of each step
    counted: Array  # booleans
    # If an episode can count twice for an entry: the flat position of its first visit there.
    leaders: Array | None


def find_visits(episodes: Episodes, entries: Array, size: int, rule: str) -> Visits:
    """Apply a visit rule to `entries` `[time, lane]`, which index a table of `size` entries."""
    if rule == "initial":
        return Visits(entries, episodes.starts, None)
    if rule == "every":
        return Visits(entries, episodes.mask, first_occurrences(episodes, entries, size))

    def first_visits() -> Array:
        return episodes.mask & (first_occurrences(episodes, entries, size) == _positions(entries))

    return Visits(
        entries, lax.cond(episodes.may_revisit, first_visits, lambda: episodes.mask), None
    )


def first_occurrences(episodes: Episodes, entries: Array, size: int) -> Array:
    """For each step, the flat position of the first step of its episode with the same entry."""
    rows, lanes = entries.shape
    if lanes >= 64 and rows <= 2**15 and size <= 8 * rows:
        return _by_lane_tables(episodes, entries, size)
    if backend.on_cpu():
        return backend.fused(_by_one_table, episodes, entries, size)
    return _by_sorting(episodes, entries)


def _positions(entries: Array) -> Array:
    return jnp.arange(entries.size, dtype=jnp.int32).reshape(entries.shape)


def _by_lane_tables(episodes: Episodes, entries: Array, size: int) -> Array:
    """Walk all lanes at once, each with its own table of stamps. It suits small tables.

    A stamp rises from episode to episode and falls within one, so `max` keeps the first visit.
    Writing before reading lets XLA update the table in place.
    """
    lanes = jnp.arange(entries.shape[1], dtype=jnp.int32)

    def visit(row: Array, loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stamps, leaders, began = loop
        flags, entry = (column[0] for column in read_rows((episodes.flags, entries), row, 1))
        began, place = jnp.where(flags & FIRST != 0, row, began), lanes * size + entry
        stamps = stamps.at[place].max(began << 16 | 0xFFFF - row, unique_indices=True, **CHECKED)
        first_row = 0xFFFF - (lookup(stamps, place) & 0xFFFF)
        return stamps, write_rows(leaders, (first_row * len(lanes) + lanes)[None], row), began

    tables = jnp.zeros(len(lanes) * size, jnp.int32), jnp.zeros_like(entries), jnp.zeros_like(lanes)
    return lax.fori_loop(jnp.int32(0), episodes.num_rows, visit, tables)[1]


def _by_one_table(episodes: Episodes, entries: Array, size: int) -> Array:
    """Walk one lane after another, stamping each entry with the time of its first visit.

    One table serves all episodes, as a stamp from before an episode began counts as none.
    """
    rows, lanes = entries.shape
    flags, flat = episodes.flags.ravel(), entries.ravel()

    def read(array: Array, index: Array) -> Array:
        return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

    def write(array: Array, index: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)

    def walk_lane(lane: Array, tables: tuple[Array, Array]) -> tuple[Array, Array]:
        origin = (lane * rows + 1).astype(jnp.uint32)

        def visit(row: Array, loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            stamps, leaders, began = loop
            position, now = row * lanes + lane, origin + row.astype(jnp.uint32)
            entry = read(flat, position)
            began = jnp.maximum(began, now * (read(flags, position) & FIRST != 0))
            # An old stamp wraps round to a huge age, so `minimum` does the work of a branch.
            age = jnp.minimum(read(stamps, entry) - began, now - began)
            stamps = write(stamps, entry, began + age)
            first_row = (read(stamps, entry) - origin).astype(jnp.int32)
            return stamps, write(leaders, position, first_row * lanes + lane), began

        return lax.fori_loop(jnp.int32(0), episodes.num_rows, visit, (*tables, origin))[:2]

    tables = jnp.zeros(size, jnp.uint32), jnp.zeros(entries.size, jnp.int32)
    return lax.fori_loop(jnp.int32(0), jnp.int32(lanes), walk_lane, tables)[1].reshape(rows, lanes)


def _by_sorting(episodes: Episodes, entries: Array) -> Array:
    """Sort each lane by episode and entry. Accelerators sort fast, and walk slowly."""
    numbers = jnp.cumsum(episodes.starts, 0, dtype=jnp.int32)
    *keys, positions = lax.sort((numbers, entries, _positions(entries)), 0, num_keys=3)
    rows = jnp.arange(len(entries), dtype=jnp.int32)[:, None]
    changed = (keys[0] != jnp.roll(keys[0], 1, 0)) | (keys[1] != jnp.roll(keys[1], 1, 0))
    leaders = jnp.take_along_axis(positions, lax.cummax(jnp.where(changed, rows, 0), 0), 0)
    return jnp.zeros(entries.size, jnp.int32).at[positions].set(leaders).reshape(entries.shape)
