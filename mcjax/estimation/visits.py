"""Which steps of an episode count toward an entry."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import batching, compiler, placement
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
_ROWS_A_TURN, _MOST_BITS = 256, 256


class Visits(NamedTuple):
    """Where returns go. Fields are `[time, lane]`."""

    entries: Column  # the flat table index of each step
    counted: Column  # booleans
    counted_for_state: Column  # and whether a counted step would count in a table of states
    # If an episode can count twice for an entry: the flat position of its first visit there.
    leaders: Array | None


def find_visits(episodes: Episodes, shape: tuple[int, ...], rule: str) -> Visits:
    """Apply a visit rule for a table of states `[S]` or of pairs `[S, A]`."""
    entries = episodes.states if len(shape) == 1 else episodes.pairs(shape[1])
    if rule == "initial":
        return Visits(entries, episodes.flagged(FIRST), episodes.flagged(FIRST), None)
    active, (rows, lanes) = episodes.flagged(ACTIVE), entries.shape
    needed = jnp.where(batching.in_any_run(episodes.may_revisit), episodes.num_rows, 0)
    if rule == "every":
        lags = _rows_since_first_visit(episodes.flags, entries, math.prod(shape), needed)
        positions = jnp.arange(rows * lanes, dtype=jnp.int32).reshape(rows, lanes)
        return Visits(entries, active, active, positions - lags * lanes)
    same_state, same_pair = _repeats(episodes, entries, (*shape, 1)[:2], needed)
    counted = Lazy(lambda step, again: step & (again == 0), active, same_pair)
    return Visits(entries, counted, Lazy(lambda again: again == 0, same_state), None)


def first_visits(episodes: Episodes, shape: tuple[int, ...] | None) -> tuple[Column, Column]:
    """Where a state, and where a pair, is new to its episode. `shape` is `(S, A)`, if known."""
    if shape is not None:
        found = find_visits(episodes, shape, "first")
        return found.counted_for_state, found.counted
    pairs = episodes.states * (episodes.actions.max() + 1) + episodes.actions
    flags, num_rows = episodes.flags, episodes.num_rows
    by_state, by_pair = (_by_sorting(flags, x, 0, num_rows) for x in (episodes.states, pairs))
    return by_state == 0, by_pair == 0


def _repeats(
    episodes: Episodes, pairs: Column, shape: tuple[int, ...], num_rows: Array
) -> tuple[Column, Column]:
    """Not 0 where a step's episode had come to its state before, and where to its pair."""
    (states, actions), lanes = shape, episodes.flags.shape[1]
    chosen = episodes.actions if actions > 1 else Lazy(jnp.zeros_like, episodes.actions)
    steps, width = (episodes.flags, episodes.states, chosen), 1 << (actions - 1).bit_length()
    if lanes >= 16 and width <= 16 and states * width <= _MOST_BITS:
        return _unpacked(_repeats_by_bit_sets(steps, states, width, num_rows))
    if actions <= 16 and _suits_lane_tables(episodes.flags.shape, states):
        return _unpacked(_repeats_by_lane_words(steps, states, num_rows))
    by_pair = by_state = _rows_since_first_visit(steps[0], pairs, states * actions, num_rows)
    if actions > 1:  # this is left out of the compiled code, unless it is used
        by_state = _rows_since_first_visit(steps[0], episodes.states, states, num_rows)
    return by_state, by_pair


def _packed(taken: Array, action: Array) -> Array:
    """Both answers in one byte, from the bits of the actions `taken` in the step's state."""
    return jnp.int8((taken != 0) + 2 * (taken >> action & 1))


def _unpacked(repeats: Array) -> tuple[Column, Column]:
    return repeats, Lazy(lambda both: both >> 1, repeats)


def _repeats_by_bit_sets(steps: Any, num_states: int, width: int, num_rows: Array) -> Array:
    """Each lane has a bit for each pair, and `width` for each state. It suits tiny tables."""
    words = jnp.arange(-(-num_states * width // 32), dtype=jnp.int32)[:, None]

    def visit(seen: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        flag, state, action = row
        first, kept = state * width, jnp.where(flag & FIRST, 0, -1)
        word, shift, kept = compiler.apart((first >> 5, first & 31, kept))
        taken = lax.reduce_or(jnp.where(word == words, seen, 0), (0,)) >> shift & kept
        bit = jnp.where(word == words, compiler.apart(1 << shift + action), 0)
        return seen & kept | bit, _packed(taken & (1 << width) - 1, action)

    nothing = jnp.zeros((len(words), steps[0].shape[1]), jnp.int32)
    return scan_rows(visit, nothing, steps, num_rows, reverse=False)


def _repeats_by_lane_words(steps: Any, num_states: int, num_rows: Array) -> Array:
    """Each lane has a word for each state: its episode's number, and a bit for each action."""
    firsts = num_states * jnp.arange(steps[0].shape[1], dtype=jnp.int32)

    def visit(carry: tuple[Array, ...], row: tuple[Array, Array, Array]) -> Any:
        (table, place, word), (flag, state, action) = carry, row
        # Writing the last step's word before reading lets XLA update the table in place.
        table = table.at[place].set(word, unique_indices=True, **IN_BOUNDS)
        number, place = (word >> 16) + (flag & FIRST != 0), firsts + state
        old = lookup(table, place)
        taken = jnp.where(old >> 16 == number, old & 0xFFFF, 0)
        word = number << 16 | taken | 1 << action
        return (table, place, word), _packed(taken, action)

    first = jnp.zeros(len(firsts) * num_states, jnp.int32), firsts, 0 * firsts
    return scan_rows(visit, first, steps, num_rows, reverse=False)


def _suits_lane_tables(shape: tuple[int, ...], size: int) -> bool:
    rows, lanes = shape
    # A row's number must fit 15 bits, and a place in the tables 31.
    return lanes >= 32 and rows < 2**15 and size <= min(8 * rows, 2**13, 2**30 // lanes)


def _rows_since_first_visit(flags: Array, entries: Column, size: int, num_rows: Array) -> Array:
    """For each step, how many rows ago its episode first came to the same entry."""
    if _suits_lane_tables(flags.shape, size):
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
