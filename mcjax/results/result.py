"""What `train` returns."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.core import checks, static, struct
from mcjax.results.estimates import KINDS_OF_TABLE
from mcjax.storage.files import Savable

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
    def from_sums(sums: Array, metrics: dict[str, Array]) -> History:
        """From `[point, 4]` episodes, returns, steps and cuts, and `[point, 2]` sums and counts."""
        count = jnp.where(sums[:, 0] > 0, sums[:, 0], jnp.nan)
        gain, steps, cuts = sums[:, 1:].T / count
        means: dict[str, chex.Array] = {name: x[:, 0] / x[:, 1] for name, x in metrics.items()}
        return History(jnp.cumsum(sums[:, 0]) + 0 * count, gain, steps, cuts, means)

    def trimmed(self) -> History:
        """Without the unused points, as NumPy arrays."""
        used = ~np.isnan(self.episodes)
        return jax.tree.map(lambda column: np.asarray(column)[used], self)

    def until(self, num_episodes: int) -> History:
        """Without the points that a run of `num_episodes` cannot use."""
        count = int(POINTS_A_DOUBLING * np.log2(num_episodes)) + 2
        return jax.tree.map(lambda column: column[..., :count], self)

    def __len__(self) -> int:
        return np.shape(self.episodes)[-1]


@struct
class Result(Savable):
    """The estimates of a run, and how it went. Printing it gives a summary.

    In the values and their standard errors, an entry that was never visited is NaN, and a terminal
    state is 0. After prediction, `policy` is the policy whose values these are. After control it
    is greedy in `q`, and `v` is `q` at its action.

    Attributes:
        q: `[S, A]`.
        v: `[S]`.
        policy: `[S, A]`.
        visits: `[S, A]`, the returns behind each entry of q.
        q_stderr: `[S, A]`, clustered by episode.
        v_stderr: `[S]`.
        q_effective_size: `[S, A]`, how many episodes of equal weight each estimate is worth.
        v_effective_size: `[S]`.
        num_steps: recorded steps inside episodes.
        num_cut: episodes that reached max_steps.
        state: the algorithm's.
        fault: true if a traced run went wrong; its estimates are then NaN.
        seconds: the time that an eager call took, compilation included.
        diagnosis: signs that an eager run is not learning.
    """

    q: Array
    v: Array
    policy: Array
    visits: Any
    q_stderr: Array
    v_stderr: Array
    q_effective_size: Array
    v_effective_size: Array
    num_episodes: Any
    num_steps: Any
    num_cut: Any
    history: History
    state: Any
    fault: Array
    title: str = ""
    seconds: float | None = None
    diagnosis: tuple[str, ...] = static(())

    def __repr__(self) -> str:
        if checks.is_traced(self) or np.ndim(self.q) != 2:
            return f"Result({self.title}, q of shape {np.shape(self.q)})"
        if self.fault:
            return f"{self.title}: the run went wrong; call train outside jit to see why."
        episodes, steps = int(self.num_episodes), int(self.num_steps)
        if not episodes:
            return f"{self.title}: no episodes yet."
        timing = "" if self.seconds is None else f" in {self.seconds:.2f} s"
        rows = {
            "episodes": f"{episodes:,}{timing}",
            "steps": f"{steps:,} ({steps / episodes:.3g} an episode)",
            "latest mean return": f"{self.history.trimmed().mean_return[-1]:.4g}",
        }
        has_q = np.isfinite(np.asarray(self.q))[np.asarray(self.q_effective_size) != 0].any()
        name, unit = ("q", "pairs") if has_q else ("v", "states")
        q, stderr, size = (np.asarray(getattr(self, name + kind)) for kind in KINDS_OF_TABLE)
        if len(q := q[known := ~np.isnan(q) & (size != 0)]):
            rows[name] = f"{len(q):,} {unit} estimated, from {q.min():.4g} to {q.max():.4g}"
        if len(errors := stderr[known & ~np.isnan(stderr)]):
            rows["standard error"] = f"median {np.median(errors):.2g}, largest {errors.max():.2g}"
        lines = [f"  {name:<20}{text}" for name, text in rows.items()]
        return "\n".join([self.title, *lines, *(f"  ! {line}" for line in self.diagnosis)])
