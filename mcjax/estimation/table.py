"""Running weighted means: the textbook's updates, and a table that stays right in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.backend import compiler
from mcjax.core import Count, checks, replace, struct, unguarded


@unguarded
def weighted_update(
    mean: ArrayLike, total_weight: ArrayLike, value: ArrayLike, weight: ArrayLike
) -> tuple[Array, Array]:
    """`C += W; Q += W / C * (G - Q)`, elementwise (Sutton and Barto, eq. 5.8).

    Returns the new `(mean, total_weight)`, in the shape that the arguments broadcast to. A weight
    of 0 changes nothing.
    """
    _check_sum(total_weight, weight)
    mean, value = (jnp.asarray(x, jnp.result_type(x, float)) for x in (mean, value))
    total = jnp.add(total_weight, weight)
    share = jnp.where(total > 0, weight / total, 0)
    moved = jnp.where(share == 1, value, mean + share * jnp.subtract(value, mean))
    return jnp.where(share == 0, mean, moved), total


@unguarded
def sample_average_update(
    mean: ArrayLike, count: ArrayLike, value: ArrayLike
) -> tuple[Array, Array]:
    """`N += 1; Q += (G - Q) / N`, elementwise (Sutton and Barto, eq. 2.3).

    Returns the new `(mean, count)`, in the shape that the arguments broadcast to.
    """
    return weighted_update(mean, count, value, 1)


def _check_sum(total_weight: ArrayLike, weight: ArrayLike) -> None:
    """Whole weights stay whole, so their sum could wrap around."""
    dtype = jnp.result_type(total_weight, weight)
    if jnp.issubdtype(dtype, jnp.integer) and not checks.is_traced(total_weight, weight):
        total = np.asarray(total_weight, float) + np.asarray(weight, float)
        remedy = f"that overflows {dtype}, so give floats"
        checks.check_entries("The new total", total, total > jnp.iinfo(dtype).max, remedy)


@struct
class Table:
    """A weighted mean for each entry. All fields have the table's shape.

    Sample averages, constant steps, forgetting and importance sampling differ only in their
    weights. The unit of independence is the episode: w is the weight of all its visits to an
    entry, and D is the sum over them of weight x (return - mean).
    """

    visits: Count
    log_scale: Array  # weights are stored divided by exp(log_scale); -inf if there are none
    weight: Array  # W = sum(w)
    mean: Array
    weight_error: Array  # what rounding has dropped from `weight`
    mean_error: Array  # and from `mean`
    weight_square: Array  # sum(w * w) / W
    cross: Array  # sum(w * D) / W
    spread: Array  # sum(D * D) / W

    @staticmethod
    def empty(shape: tuple[int, ...], initial: ArrayLike = 0.0, *, weight: float = 0) -> Table:
        """No visits yet. The first return replaces `initial`, unless that has a `weight`.

        Give it a weight of 1 for constant steps, which take their share from that.
        """
        zero = jnp.zeros(shape)
        log_scale = zero if weight else zero - jnp.inf
        visits, mean = Count.of(jnp.zeros(shape, jnp.uint32)), zero + jnp.asarray(initial, float)
        return Table(visits, log_scale, zero + weight, mean, zero, zero, zero, zero, zero)

    def with_return(self, value: Array, log_weight: ArrayLike) -> Table:
        """`C += W; Q += W / C * (G - Q)` in each entry. It is a faster `merge` of one return."""
        heavier = log_weight > self.log_scale
        smaller = jnp.exp(-jnp.abs(log_weight - self.log_scale))
        kept, new = jnp.where(heavier, smaller, 1), jnp.where(heavier, 1, smaller)
        weight, weight_error = _two_sum(kept * self.weight, new + kept * self.weight_error)
        share, gap = new / weight, value - self.mean - self.mean_error
        mean, mean_error = _two_sum(
            jnp.where(share == 1, value, self.mean),
            jnp.where(share == 1, 0, share * gap + self.mean_error),
        )
        left = gap - share * gap
        moments = (
            (1 - share) * kept * old + share * new * power
            for old, power in zip(
                self.moments(share * gap), (jnp.ones(()), left, left * left), strict=True
            )
        )
        log_scale = jnp.maximum(self.log_scale, log_weight)
        return Table(self.visits + 1, log_scale, weight, mean, weight_error, mean_error, *moments)

    def merge(self, other: Table) -> Table:
        """The table of all the returns in both."""
        log_scale = jnp.maximum(self.log_scale, other.log_scale)
        old, new = self._in_units_of(log_scale), other._in_units_of(log_scale)
        weight, weight_error = _two_sum(
            old.weight, new.weight + old.weight_error + new.weight_error
        )
        total = jnp.where(weight == 0, 1, weight)
        gap = jnp.where(new.weight == 0, 0, new.mean - old.mean + (new.mean_error - old.mean_error))
        old_share, new_share, gap = compiler.apart((old.weight / total, new.weight / total, gap))
        old_shift, new_shift = gap * new_share, -gap * old_share
        # Moving the heavier mean loses the least to rounding.
        heavier = new.weight > old.weight
        mean, mean_error = _two_sum(
            jnp.where(heavier, new.mean, old.mean),
            jnp.where(heavier, new_shift + new.mean_error, old_shift + old.mean_error),
        )
        moments = (
            old_share * ours + new_share * theirs
            for ours, theirs in zip(old.moments(old_shift), new.moments(new_shift), strict=True)
        )
        return Table(
            old.visits + new.visits, log_scale, weight, mean, weight_error, mean_error, *moments
        )

    def without(self, part: Table) -> Table:
        """Undo `merge(part)`. It is accurate unless `part` has most of the weight."""
        negated = {name: -getattr(part, name) for name in ("visits", "weight", "weight_error")}
        return self.merge(replace(part, **negated))

    def step_toward(self, batch: Table, step_size: ArrayLike) -> Table:
        """`Q += step_size * (G - Q)`; k returns move `1 - (1 - step_size)^k` toward their mean."""
        visits = batch.visits.approximate()
        log_kept = jnp.where(batch.has_weight, visits * jnp.log1p(jnp.negative(step_size)), 0)
        log_taken = jnp.log(-jnp.expm1(log_kept) / batch.weight)
        batch = replace(batch, log_scale=jnp.where(batch.has_weight, log_taken, -jnp.inf))
        return self.faded(log_kept).merge(batch)

    def faded(self, log_factor: Array) -> Table:
        """Every weight multiplied by `exp(log_factor)`."""
        return replace(self, log_scale=self.log_scale + log_factor)

    def moments(self, shift: Array) -> tuple[Array, Array, Array]:
        """`weight_square`, `cross` and `spread` about a mean that lies `shift` higher."""
        cross = self.cross - shift * self.weight_square
        return self.weight_square, cross, self.spread - shift * (self.cross + cross)

    def _in_units_of(self, log_scale: Array) -> Table:
        factor = jnp.where(self.log_scale == -jnp.inf, 0, jnp.exp(self.log_scale - log_scale))
        factor = compiler.apart(factor)
        scaled = ("weight", "weight_error", "weight_square", "cross", "spread")
        return replace(self, **{name: factor * getattr(self, name) for name in scaled})

    def reshape(self, *shape: int) -> Table:
        return jax.tree.map(lambda field: field.reshape(shape), self)

    @property
    def has_weight(self) -> Array:
        return self.visits.positive & (self.log_scale != -jnp.inf)

    @property
    def total_weight(self) -> Array:
        """The textbook's cumulative C. Unlike the stored weights, it can overflow."""
        return self.weight * jnp.exp(self.log_scale)

    @property
    def estimate(self) -> Array:
        """The mean; NaN where nothing was visited, or all weights were 0."""
        return jnp.where(self.has_weight, self.mean, jnp.nan)

    @property
    def effective_size(self) -> Array:
        """`sum(w)^2 / sum(w^2)`: how many episodes of equal weight the data are worth."""
        return jnp.where(self.has_weight, self.weight / self.weight_square, 0)

    @property
    def stderr(self) -> Array:
        """The mean's standard error, clustered by episode; NaN with fewer than two episodes."""
        room = self.weight - self.weight_square
        known = self.has_weight & (room > 1e-5 * self.weight)
        return jnp.where(known, jnp.sqrt(jnp.maximum(self.spread, 0) / room), jnp.nan)

    @property
    def stderr_of_steps(self) -> Array:
        """`stderr` after constant steps, whose mean may not have left its initial value yet."""
        return with_bias(self.stderr, self.cross / self.weight_square)

    @property
    def typical_weight(self) -> Array:
        """`sum(w * w) / W`: the weight of the returns that make up the mean."""
        return self.weight_square * jnp.exp(self.log_scale)


def with_bias(stderr: Array, bias: Array) -> Array:
    """An error that includes `bias`, where that is more than noise would make it."""
    return jnp.where(jnp.abs(bias) > 3 * stderr, jnp.hypot(stderr, bias), stderr)


def rounding_error(values: Array, num_steps: ArrayLike) -> Array:
    """Each step rounds a return, and alike in every episode, so averaging does not remove it."""
    return num_steps * jnp.abs(values) * jnp.finfo(jnp.result_type(float)).epsneg


def _two_sum(first: Array, second: Array) -> tuple[Array, Array]:
    """A rounded sum, and exactly what the rounding dropped (Knuth)."""
    total = first + second
    second_part = total - first
    return total, (first - (total - second_part)) + (second - second_part)
