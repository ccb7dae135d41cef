"""Which steps of an episode count toward an entry."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import batching, placement
from mcjax.core.draws import IN_BOUNDS, lookup
from mcjax.core.episodes import ACTIVE, FIRST, Episodes
from mcjax.core.rows import (
    Column,
    Lazy,
    as_arrays,
    read_entry,
    scan_rows,
    write_entry,
)

VISIT_RULES = ("first", "every", "initial")
_ROWS_A_TURN = 256


class Visits(NamedTuple):
    """Where returns go. Fields are `[time, lane]`."""

    entries: Column  # the flat table index of each step
    counted: Column  # booleans
    # If an episode can count twice for an entry: the flat position of its first visit there.
    leaders: Array | None


def find_visits(episodes: Episodes, shape: tuple[int, ...], rule: str) -> Visits:
    """Apply a visit rule for a table of states `[S]` or of pairs `[S, A]`."""
    entries = episodes.states if len(shape) == 1 else episodes.pairs(shape[1])
    size = math.prod(shape)
    if rule == "initial":
        return Visits(entries, episodes.flagged(FIRST), None)
    active, (rows, lanes) = episodes.flagged(ACTIVE), entries.shape
    needed = jnp.where(batching.in_any_run(episodes.may_revisit), episodes.num_rows, 0)
    task = episodes.flags, entries, size, needed
    if rule == "every":
        positions = jnp.arange(rows * lanes, dtype=jnp.int32).reshape(rows, lanes)
        return Visits(entries, active, positions - _rows_since_first_visit(*task) * lanes)
    if lanes >= 16 and size <= (256 if placement.on_cpu() else 1024):
        repeats = _repeats_by_bit_sets(*task)
    else:
        repeats = _rows_since_first_visit(*task)
    return Visits(entries, Lazy(lambda step, again: step & (again == 0), active, repeats), None)


def first_visits(episodes: Episodes, shape: tuple[int, ...] | None) -> tuple[Column, Column]:
    """Where a state, and where a pair, is new to its episode. `shape` is `(S, A)`, if known."""
    if shape is not None:
        for_v, for_q = (find_visits(episodes, table, "first") for table in (shape[:1], shape))
        return for_v.counted, for_q.counted
    pairs = episodes.states * (episodes.actions.max() + 1) + episodes.actions
    flags, num_rows = episodes.flags, episodes.num_rows
    by_state, by_pair = (_by_sorting(flags, x, 0, num_rows) for x in (episodes.states, pairs))
    return by_state == 0, by_pair == 0


def _repeats_by_bit_sets(flags: Array, entries: Column, size: int, num_rows: Array) -> Array:
    """Whether each step's episode had come to its entry before. It suits tiny tables."""

    def visit(words: list[Array], row: tuple[Array, Array]) -> tuple[list[Array], Array]:
        flag, entry = row
        seen = [jnp.where(flag & FIRST != 0, 0, word) for word in words]
        bits = [jnp.where(entry >> 5 == place, 1 << (entry & 31), 0) for place in range(len(seen))]
        again = functools.reduce(jnp.bitwise_or, map(jnp.bitwise_and, seen, bits, strict=True))
        return list(map(jnp.bitwise_or, seen, bits, strict=True)), again != 0

    nothing = [jnp.zeros(flags.shape[1], jnp.int32)] * -(-size // 32)
    return scan_rows(visit, nothing, (flags, entries), num_rows, reverse=False)


def _rows_since_first_visit(flags: Array, entries: Column, size: int, num_rows: Array) -> Array:
    """For each step, how many rows ago its episode first came to the same entry."""
    rows, lanes = flags.shape
    # A place in the lanes' tables must fit 31 bits.
    if lanes >= 32 and rows <= 2**15 and size <= min(8 * rows, 2**13, 2**30 // lanes):
        return _by_lane_tables(flags, entries, size, num_rows)
    if placement.on_cpu():
        return _by_one_table(flags, entries, size, num_rows)
    return _by_sorting(flags, entries, size, num_rows)


def _by_lane_tables(flags: Array, entries: Column, size: int, num_rows: Array) -> Array:
    """Walk all lanes at once, each with its own table of stamps. It suits small tables.

    A stamp rises from episode to episode and falls within one, so `max` keeps the first visit.
    Writing before reading lets XLA update the table in place.
    """
    lanes = jnp.arange(flags.shape[1], dtype=jnp.int32)

    def visit(row: Array, loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stamps, lags, began = loop
        flag, entry = read_entry((flags, entries), row)
        began, place = jnp.where(flag & FIRST != 0, row, began), lanes * size + entry
        stamps = stamps.at[place].max(began << 16 | 0xFFFF - row, unique_indices=True, **IN_BOUNDS)
        first_row = 0xFFFF - (lookup(stamps, place) & 0xFFFF)
        return stamps, write_entry(lags, row - first_row, row), began

    tables = jnp.zeros(len(lanes) * size, jnp.int32), jnp.zeros(flags.shape, jnp.int32), 0 * lanes
    return lax.fori_loop(jnp.int32(0), num_rows, visit, tables)[1]


class _Walk(NamedTuple):
    next_rows: Array  # [lane]
    now: Array
    stamps: Array  # [entry]
    lags: Array  # [time, lane]


def _by_one_table(flags: Array, entries: Column, size: int, num_rows: Array) -> Array:
    """Walk one episode after another, stamping each entry with the time of its first visit.

    One table serves all episodes, as a stamp from before an episode began counts as none. The
    lanes take turns of a few hundred rows, so that neighbours find those rows in the cache.
    """
    lanes = flags.shape[1]

    def take_turn(turn: Array, walk: _Walk) -> _Walk:
        window, lane = jnp.divmod(turn, lanes)

        def begins(row: Array) -> Array:
            return read_entry(flags, row, lane) & FIRST != 0

        def visit(row: Array, loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            stamps, lags, began = loop
            entry, now = read_entry(entries, row, lane), origin + row.astype(jnp.uint32)
            began = jnp.maximum(began, now * begins(row))
            # An old stamp wraps round to a huge age, so `minimum` does the work of a branch.
            age = jnp.minimum(read_entry(stamps, entry) - began, now - began)
            stamps = write_entry(stamps, began + age, entry)
            lag = (now - read_entry(stamps, entry)).astype(jnp.int32)
            return stamps, write_entry(lags, lag, row, lane), began

        first = read_entry(walk.next_rows, lane)
        end = lax.while_loop(
            lambda row: (row < num_rows) & ~begins(row),
            lambda row: row + 1,
            jnp.clip((window + 1) * _ROWS_A_TURN, first, num_rows),
        )
        origin = walk.now - first.astype(jnp.uint32)
        stamps, lags, _ = lax.fori_loop(first, end, visit, (walk.stamps, walk.lags, walk.now))
        next_rows = write_entry(walk.next_rows, end, lane)
        return _Walk(next_rows, origin + end.astype(jnp.uint32), stamps, lags)

    tables = jnp.zeros(size, jnp.uint32), jnp.zeros(flags.shape, jnp.int32)
    first = _Walk(jnp.zeros(lanes, jnp.int32), jnp.uint32(1), *tables)
    return lax.fori_loop(jnp.int32(0), lanes * -(-num_rows // _ROWS_A_TURN), take_turn, first).lags


def _by_sorting(flags: Array, entries: Column, size: int, num_rows: Array) -> Array:
    """Sort each lane by episode and entry. Accelerators sort fast, and walk slowly."""
    rows, lanes = (lax.broadcasted_iota(jnp.int32, flags.shape, axis) for axis in (0, 1))

    def sort() -> Array:
        numbers = jnp.cumsum(flags & FIRST != 0, 0, dtype=jnp.int32)
        *keys, order = lax.sort((numbers, as_arrays(entries), rows), 0, num_keys=3)
        changed = (keys[0] != jnp.roll(keys[0], 1, 0)) | (keys[1] != jnp.roll(keys[1], 1, 0))
        firsts = jnp.take_along_axis(order, lax.cummax(jnp.where(changed, rows, 0), 0), 0)
        return (0 * rows).at[order, lanes].set(order - firsts)

    return lax.cond(num_rows > 0, sort, lambda: 0 * rows)
