"""A record of a run whose size does not grow with its length."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.core.pytree import struct

# Updates are pooled on a logarithmic scale, which needs no knowledge of the run's length.
POINTS_A_DOUBLING = 16
NUM_POINTS = 36 * POINTS_A_DOUBLING


@struct
class History:
    """The course of a run. Fields are `[point]`; a point pools the updates since the one before.

    There are at most 16 points each time the count of episodes doubles. A traced run has a fixed
    number of points, and those that it does not use are NaN.
    """

    episodes: chex.Array  # the count so far
    mean_return: chex.Array  # discounted, under the behaviour: exploration and its starts included
    mean_length: chex.Array
    cut_share: chex.Array
    # The algorithm's own numbers by name, as means in which each episode counts alike.
    metrics: dict[str, chex.Array] = dataclasses.field(default_factory=dict)

    @staticmethod
    def from_sums(sums: Array, metrics: dict[str, Array]) -> "History":
        """From `[point, 4]` episodes, returns, steps and cuts, and `[point, 2]` sums and counts."""
        count = jnp.where(sums[:, 0] > 0, sums[:, 0], jnp.nan)
        gain, steps, cuts = sums[:, 1:].T / count
        means: dict[str, chex.Array] = {name: x[:, 0] / x[:, 1] for name, x in metrics.items()}
        return History(jnp.cumsum(sums[:, 0]) + 0 * count, gain, steps, cuts, means)

    def trimmed(self) -> "History":
        """Without the unused points, as NumPy arrays."""
        used = ~np.isnan(self.episodes)
        return jax.tree.map(lambda column: np.asarray(column)[used], self)

    def until(self, num_episodes: int) -> "History":
        """Without the points that a run of `num_episodes` cannot use."""
        count = int(POINTS_A_DOUBLING * np.log2(num_episodes)) + 2
        return jax.tree.map(lambda column: column[..., :count], self)

    def __len__(self) -> int:
        return np.shape(self.episodes)[-1]
