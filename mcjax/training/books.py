"""What a batch leaves behind, and the sums that become a run's history."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.core import Count, Fault, Metrics
from mcjax.core.pytree import is_key, struct
from mcjax.core.rows import read_entry, write_entry
from mcjax.results.result import NUM_POINTS, POINTS_A_DOUBLING


@struct
class Totals:
    """Sums over episodes. All fields are scalars."""

    episodes: Count
    steps: Count
    cuts: Count
    gain: Array  # the sum of the returns
    unrecorded_steps: Array

    @staticmethod
    def zero() -> Totals:
        return Totals(Count.of(0), Count.of(0), Count.of(0), jnp.zeros(()), jnp.zeros(()))

    @staticmethod
    def of(metrics: Metrics) -> Totals:
        counts = metrics.num_episodes, metrics.num_steps, metrics.num_cut
        episodes, steps, cuts = map(Count.of, counts)
        gain = metrics.mean_return * metrics.num_episodes
        return Totals(episodes, steps, cuts, gain, metrics.unrecorded_steps)

    @property
    def mean_work(self) -> Array:
        """The steps of an episode, recorded or not."""
        return (self.steps.approximate() + self.unrecorded_steps) / self.episodes.approximate()

    def as_row(self) -> Array:
        """`[4]`, in the order that `History.from_sums` reads."""
        episodes, steps, cuts = (n.approximate() for n in (self.episodes, self.steps, self.cuts))
        return jnp.stack([episodes, self.gain, steps, cuts])

    def __add__(self, other: Totals) -> Totals:
        return Totals(**{name: total + getattr(other, name) for name, total in vars(self).items()})


class Batch(NamedTuple):
    """The algorithm's state after some episodes, and what is known of them."""

    state: chex.ArrayTree
    totals: Totals
    fault: Fault
    entered: Array | None  # [S], see `sampling.entering`
    metrics: dict[str, Array]  # [2] each: the sum over episodes, and their number


def weigh_metrics(metrics: object, totals: Totals) -> dict[str, Array]:
    """The single numbers in what `update` returned, by name, as `Batch` holds them."""
    weighed, count = {}, totals.episodes.approximate()
    # The history has the episodes' own metrics already.
    for path, leaf in jax.tree.leaves_with_path(metrics, lambda node: isinstance(node, Metrics)):
        if (
            isinstance(leaf, Array | np.number | int | float)
            and jnp.ndim(leaf) == 0
            and not is_key(leaf)
        ):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "metric"
            weighed[name] = jnp.stack([count * jnp.asarray(leaf).real.astype(float), count])
    return weighed


def add_to_point(sums: chex.ArrayTree, rows: chex.ArrayTree, episodes: Count) -> chex.ArrayTree:
    """Add `rows` to `sums` `[point, ...]`, at the point of this count of `episodes`."""
    point = jnp.ceil(POINTS_A_DOUBLING * jnp.log2(episodes.approximate()) - 1e-3)
    point = jnp.clip(point, 0, NUM_POINTS - 1).astype(jnp.int32)
    return write_entry(sums, jax.tree.map(jnp.add, read_entry(sums, point), rows), point)
