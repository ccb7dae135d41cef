"""Adding a batch of returns to a table.

Float32 sums drift when they grow long. So the batch is cut into segments, each is summed twice
(once for a rough mean, once about it), and the table merges them with compensation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mcjax.backend import placement
from mcjax.core import Count, Episodes, checks, replace, rows
from mcjax.core.draws import IN_BOUNDS, lookup
from mcjax.estimation.sums import sum_by_entry
from mcjax.estimation.table import Table
from mcjax.estimation.visits import VISIT_RULES, Visits, find_visits

SEGMENT_STEPS = 2**16
# An accelerator sums in 64 bits. Its segments need only a count that float32 holds exactly.
_COUNTABLE_STEPS = 2**24


class _Samples(NamedTuple):
    """Fields are `[time, lane]`. A sample's weight is `count * exp(log_weight)`."""

    entries: Any
    counts: Any  # the visits that each sample stands for; booleans if never more than one
    values: Any
    log_weights: Array | None


def add_returns(
    table: Table,
    episodes: Episodes,
    returns: rows.Column,
    log_weights: Array | None = None,
    *,
    visits: str | Visits = "first",
    step_size: ArrayLike | None = None,
) -> Table:
    """Average a batch's returns into a table of states `[S]` or of pairs `[S, A]`.

    Args:
        returns: `[time, lane]`, as are the `log_weights` of a weighted average.
        visits: `"first"`, `"every"` or `"initial"`.
        step_size: with one, k returns move an entry `1 - (1 - step_size)^k` toward their mean.
    """
    shape, size = table.mean.shape, table.mean.size
    chex.assert_rank(table.mean, {1, 2})
    chex.assert_equal(returns.shape, episodes.flags.shape)
    if isinstance(visits, str):
        checks.check_choice("visits", visits, VISIT_RULES)
        visits = find_visits(episodes, shape, visits)
    samples = _Samples(visits.entries, visits.counted, returns, log_weights)
    num_blocks = rows.count_blocks(samples, episodes.num_rows)
    if visits.leaders is not None:
        samples = _one_per_episode(samples, visits.leaders, num_blocks)
    # A large table gets longer segments, or merging would cost more than summing.
    steps = min(max(SEGMENT_STEPS, 4 * size), 2**22) if placement.on_cpu() else _COUNTABLE_STEPS
    span = max(steps // (rows.block_rows(samples) * returns.shape[1]), 1)

    def add_segment(segment: Array, total: Table) -> Table:
        blocks = segment * span, jnp.minimum((segment + 1) * span, num_blocks)
        return total.merge(_summarize(samples, size, blocks))

    total = table.reshape(size) if step_size is None else Table.empty((size,))
    total = lax.fori_loop(
        jnp.int32(0), rows.divide_up(num_blocks, span), add_segment, total
    ).reshape(*shape)
    return total if step_size is None else table.step_toward(total, step_size)


def _summarize(samples: _Samples, size: int, blocks: tuple[Any, Any]) -> Table:
    counts, log_scale, weight, centre = _rough_means(samples, size, blocks)
    plain = samples.log_weights is None and _types(samples).counts.dtype == bool

    def about_centre(block: _Samples) -> tuple[Array, ...]:
        weights = _weights(block, log_scale)
        gaps = _times(weights, block.values - lookup(centre, block.entries))
        # With weights of 0 and 1, the other two sums are already known.
        return (
            (gaps, gaps * gaps) if plain else (gaps, gaps * gaps, weights * gaps, weights * weights)
        )

    sums = _sum_by_entry(about_centre, samples, size, blocks)
    sums = [*sums, sums[0], weight] if plain else sums
    shift, spread, cross, weight_square = (
        total / jnp.where(weight > 0, weight, 1) for total in sums
    )
    log_scale, zero = jnp.where(weight == 0, -jnp.inf, log_scale), jnp.zeros(size)
    rough = Table(
        Count.of(counts), log_scale, weight, centre, zero, zero, weight_square, cross, spread
    )
    _, cross, spread = rough.moments(shift)
    mean = centre + shift
    return replace(rough, mean=mean, mean_error=shift - (mean - centre), cross=cross, spread=spread)


def _one_per_episode(samples: _Samples, leaders: Array, num_blocks: Array) -> _Samples:
    """Pool each episode's visits to an entry at the first of them: they are not independent."""
    shape, by_leader = leaders.shape, samples._replace(entries=leaders)
    # An episode cannot be cut into segments. Summing about its first return stops the drift.
    counts, log_scale, weight, means = _rough_means(
        by_leader, leaders.size, (jnp.int32(0), num_blocks), rows.as_arrays(samples.values).ravel()
    )
    log_weights = None
    if samples.log_weights is not None:
        log_weights = (log_scale + jnp.log(weight / jnp.maximum(counts, 1))).reshape(shape)
    return _Samples(samples.entries, counts.reshape(shape), means.reshape(shape), log_weights)


def _rough_means(
    samples: _Samples, size: int, blocks: tuple[Any, Any], guess: Array | None = None
) -> tuple[Array, ...]:
    """Each entry's count, log scale, total weight and mean, summed about `guess` `[size]`."""
    log_scale = jnp.zeros(size)
    if samples.log_weights is not None:
        # Each entry is scaled by its own largest weight, so that none overflows or underflows.
        def raise_scale(largest: Array, block: _Samples) -> Array:
            counted = jnp.where(block.counts > 0, block.log_weights, -jnp.inf)  # type: ignore[arg-type]
            return largest.at[block.entries.ravel()].max(counted.ravel(), **IN_BOUNDS)

        log_scale = rows.fold_blocks(raise_scale, log_scale - jnp.inf, samples, blocks)

    def terms(block: _Samples) -> tuple[Array, ...]:
        weights = _weights(block, log_scale)
        values = block.values if guess is None else block.values - lookup(guess, block.entries)
        sums = block.counts.astype(float), _times(weights, values)
        return sums if block.log_weights is None else (*sums, weights)

    counts, total, *weights = _sum_by_entry(terms, samples, size, blocks)
    weight = weights[0] if weights else counts
    mean = total / jnp.where(weight > 0, weight, 1)
    return counts.astype(jnp.int32), log_scale, weight, mean if guess is None else guess + mean


def _types(samples: _Samples) -> _Samples:
    return jax.eval_shape(lambda: rows.as_arrays(samples))


def _weights(block: _Samples, log_scale: Array) -> Array:
    if block.log_weights is None:
        return block.counts.astype(float)
    relative = jnp.exp(block.log_weights - lookup(log_scale, block.entries))
    return jnp.where(
        (block.counts > 0) & (block.log_weights != -jnp.inf), block.counts * relative, 0
    )


def _times(weights: Array, values: Array) -> Array:
    # Padding may hold anything, and 0 x NaN is not 0.
    return jnp.where(weights == 0, 0, weights * values)


def _sum_by_entry(
    terms: Callable[[_Samples], tuple[Array, ...]],
    samples: _Samples,
    size: int,
    blocks: tuple[Any, Any],
) -> list[Array]:
    return sum_by_entry(lambda block: (block.entries, terms(block)), samples, size, blocks)
