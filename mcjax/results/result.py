"""What `train` returns."""

from typing import Any

import numpy as np
from jax import Array

from mcjax.core import checks
from mcjax.core.pytree import static, struct
from mcjax.results.estimates import KINDS_OF_TABLE
from mcjax.results.history import History
from mcjax.storage.files import Savable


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
        has_q = np.isfinite(self.q)[np.asarray(self.q_effective_size) != 0].any()
        name, unit = ("q", "pairs") if has_q else ("v", "states")
        q, stderr, size = (np.asarray(getattr(self, name + kind)) for kind in KINDS_OF_TABLE)
        if len(q := q[known := ~np.isnan(q) & (size != 0)]):
            rows[name] = f"{len(q):,} {unit} estimated, from {q.min():.4g} to {q.max():.4g}"
        if len(errors := stderr[known & ~np.isnan(stderr)]):
            rows["standard error"] = f"median {np.median(errors):.2g}, largest {errors.max():.2g}"
        lines = [f"  {name:<20}{text}" for name, text in rows.items()]
        return "\n".join([self.title, *lines, *(f"  ! {line}" for line in self.diagnosis)])
