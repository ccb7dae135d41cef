"""Adding a batch of returns to a table: they are summed by entry, and the table merges the sums."""

import functools
import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.backend import compiler
from mcjax.core import Count, Episodes, checks, rows
from mcjax.core.draws import IN_BOUNDS, lookup
from mcjax.estimation.sums import Addends, sum_by_entry
from mcjax.estimation.table import Table
from mcjax.estimation.visits import VISIT_RULES, Visits, find_visits


class _Samples(NamedTuple):
    """Fields are `[time, lane]`. A sample's weight is `count * exp(log_weight)`."""

    entries: Any
    counts: Any  # the visits that each sample stands for; booleans if never more than one
    values: Any
    log_weights: Any


def add_returns[Tables: (Table, tuple[Table, Table])](
    table: Tables,
    episodes: Episodes,
    returns: rows.Column,
    log_weights: Array | None = None,
    *,
    visits: str | Visits = "first",
    step_size: ArrayLike | None = None,
) -> Tables:
    """Average a batch's returns into a table of states `[S]` or of pairs `[S, A]`.

    Args:
        table: one such table, or both as `(v, q)`, which takes little longer than one.
        returns: `[time, lane]`, as are the `log_weights` of a weighted average.
        visits: `"first"`, `"every"` or `"initial"`.
        step_size: with one, k returns move an entry `1 - (1 - step_size)^k` toward their mean.
    """

    def add(table: Table, batch: Table) -> Table:
        batch = compiler.apart(batch.reshape(*table.mean.shape))
        return table.merge(batch) if step_size is None else table.step_toward(batch, step_size)

    def add_to(table: Table) -> Table:
        return add(table, _table_of(table.mean.shape, episodes, returns, log_weights, visits))

    chex.assert_equal(returns.shape, episodes.flags.shape)
    if isinstance(visits, str):
        checks.check_choice("visits", visits, VISIT_RULES)
    if isinstance(table, Table):
        chex.assert_rank(table.mean, {1, 2})
        return add_to(table)
    v, q = table
    chex.assert_rank([v.mean, q.mean], [1, 2])
    if not isinstance(visits, str):
        raise TypeError("With two tables, visits must be the name of a rule.")
    if visits == "every" or log_weights is not None or _has_64_bits():
        return add_to(v), add_to(q)
    for_v, for_q = _both_tables_of(q.mean.shape, episodes, returns, visits)
    return add(v, for_v), add(q, for_q)


def _table_of(
    shape: tuple[int, ...], episodes: Episodes, returns: Any, log_weights: Any, visits: str | Visits
) -> Table:
    """The flat table of this batch alone."""
    found = find_visits(episodes, shape, visits) if isinstance(visits, str) else visits
    samples = _Samples(found.entries, found.counted, returns, log_weights)
    if found.leaders is not None:
        samples = _one_per_episode(samples, found.leaders, episodes.num_rows)
    size, is_plain = math.prod(shape), log_weights is None and found.leaders is None
    log_scale = _log_scale(samples, size, episodes.num_rows)

    def about(centre: Array | None) -> Table:
        addends = _addends(samples, log_scale, centre, is_plain)
        terms, finish = (_plain_terms, _plain_table) if is_plain else (_terms, _table)
        finish = functools.partial(finish, centre=centre, log_scale=log_scale)
        return sum_by_entry(addends, size, episodes.num_rows, terms, finish)

    # Returns of 64 bits leave the sums none to spare, so they are summed again about their means.
    return about(about(None).mean if _has_64_bits() else None)


def _both_tables_of(
    shape: tuple[int, ...], episodes: Episodes, returns: Any, rule: str
) -> tuple[Table, Table]:
    """A pair has two sums: of the returns that count for its state too, and of the others."""

    def read(pairs: Array, for_q: Array, for_v: Array, values: Array) -> Addends:
        return Addends(2 * pairs + for_v, for_q, [values])

    def finish(*sums: Array) -> tuple[Table, Table]:
        halves = [total.reshape(*shape, 2) for total in sums]
        v = _plain_table(*(half[..., 1].sum(1) for half in halves))
        return v, _plain_table(*(half[..., 0] + half[..., 1] for half in halves))

    found = find_visits(episodes, shape, rule)
    addends = rows.Lazy(read, found.entries, found.counted, found.counted_for_state, returns)
    return sum_by_entry(addends, 2 * shape[0] * shape[1], episodes.num_rows, _plain_terms, finish)


def _has_64_bits() -> bool:
    return jnp.result_type(float) == jnp.float64


def _log_scale(samples: _Samples, size: int, num_rows: Any) -> Array | None:
    """Each entry is scaled by its own largest weight, so that none overflows or underflows."""

    def raise_scale(largest: Array, block: _Samples) -> Array:
        counted = jnp.where(block.counts > 0, block.log_weights, -jnp.inf)
        return largest.at[block.entries].max(counted, **IN_BOUNDS)

    if samples.log_weights is None:
        return None
    blocks = jnp.int32(0), rows.count_blocks(samples, num_rows)
    return rows.fold_blocks(raise_scale, jnp.full(size, -jnp.inf, float), samples, blocks)


def _addends(
    samples: _Samples, log_scale: Array | None, centre: Array | None, is_plain: bool
) -> rows.Lazy:
    """Their numbers are the value, and unless `is_plain` also the count and the weight."""

    def read(entries: Array, counts: Array, values: Array, log_weights: Any) -> Addends:
        values = values if centre is None else values - lookup(centre, entries)
        if is_plain:
            return Addends(entries, counts, [values])
        weights = counts.astype(float)
        if log_scale is not None:
            relative = jnp.exp(log_weights - lookup(log_scale, entries))
            weights *= jnp.where(log_weights == -jnp.inf, 0, relative)
        # A return of weight 0 may be anything, and 0 x NaN is not 0.
        return Addends(entries, counts > 0, [jnp.where(weights == 0, 0, values), counts, weights])

    return rows.Lazy(read, *samples)


def _plain_terms(g: Array) -> list[Any]:
    return [1, g, g * g]


def _terms(g: Array, count: Array, w: Array) -> list[Array]:
    return [count, w, w * g, w * w, w * w * g, w * g * w * g]


def _plain_table(count: Array, total: Array, square: Array, **units: Any) -> Table:
    return _table(count, count, total, count, total, square, **units)


def _table(*sums: Array, centre: Array | None = None, log_scale: Array | None = None) -> Table:
    """From the `sums` of `_terms`, in 64 bits."""
    count, w, wg, ww, wwg, wgwg = sums
    share = 1 / jnp.where(w > 0, w, 1)
    shift = wg / jnp.where(w > 0, w, 1)
    cross = wwg - shift * ww
    spread = wgwg - shift * (wwg + cross)
    # A spread that rounding could have made is none, so equal returns have no error.
    varies = ~(spread < (count + 4) * np.finfo(np.float64).eps * wgwg)
    mean = shift if centre is None else centre + shift
    # The table keeps what rounding to 32 bits drops from the mean.
    kept = mean if centre is not None else jax.lax.reduce_precision(mean, 11, 23)
    return Table(
        visits=Count.of(count.astype(jnp.uint32)),
        log_scale=jnp.where(w == 0, -jnp.inf, 0 * count if log_scale is None else log_scale),
        weight=w,
        mean=kept,
        weight_error=0 * count,
        mean_error=shift - (kept - (0 if centre is None else centre)),
        weight_square=ww * share,
        cross=jnp.where(varies, cross, 0) * share,
        spread=jnp.where(varies, spread, 0) * share,
    )


def _one_per_episode(samples: _Samples, leaders: Array, num_rows: Any) -> _Samples:
    """Pool each episode's visits to an entry at the first of them: they are not independent."""
    by_leader = samples._replace(entries=leaders)
    log_scale = _log_scale(by_leader, leaders.size, num_rows)

    def finish(count: Array, total: Array, weight: Array | None = None) -> list[Any]:
        weight = count if weight is None else weight
        mean, log_weights = total / jnp.where(weight > 0, weight, 1), None
        if log_scale is not None:
            log_weights = log_scale + jnp.log(weight / jnp.maximum(count, 1))
        return jax.tree.map(lambda x: x.reshape(leaders.shape), [count, mean, log_weights])

    def terms(g: Array, count: Any = 1, w: Array | None = None) -> list[Any]:
        return [count, g] if w is None else [count, w * g, w]

    addends = _addends(by_leader, log_scale, None, is_plain=log_scale is None)
    return _Samples(samples.entries, *sum_by_entry(addends, leaders.size, num_rows, terms, finish))
