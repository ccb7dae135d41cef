"""What `train` returns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.algorithms.base import Estimates
from mcjax.algorithms.greedy import Greedy
from mcjax.algorithms.loops import leave_loops
from mcjax.core import checks
from mcjax.core.counts import Count
from mcjax.core.faults import Cause, Fault
from mcjax.core.pytree import replace, static, struct
from mcjax.estimation.table import rounding_error
from mcjax.storage.files import Savable
from mcjax.training.history import History
from mcjax.training.rounds import BY_TERMINATING, Job, Run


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
    seconds: Any = None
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
        q, stderr, size = map(np.asarray, (self.q, self.q_stderr, self.q_effective_size))
        if len(q := q[known := ~np.isnan(q) & (size != 0)]):
            rows["q"] = f"{len(q):,} pairs estimated, from {q.min():.4g} to {q.max():.4g}"
        if len(errors := stderr[known & ~np.isnan(stderr)]):
            rows["standard error"] = f"median {np.median(errors):.2g}, largest {errors.max():.2g}"
        lines = [f"  {name:<20}{text}" for name, text in rows.items()]
        return "\n".join([self.title, *lines, *(f"  ! {line}" for line in self.diagnosis)])


def conclude(job: Job, run: Run) -> tuple[Result, Fault]:
    """The result of a finished run, with its counts still as `Count`."""
    found = job.estimates(run.state)
    if isinstance(job.algorithm, Greedy) and job.algorithm.ties == "split":
        key = jax.random.wrap_key_data(~job.seed, impl="philox4x32")
        work = run.totals.steps.approximate()
        found = found.under(leave_loops(key, job.env, run.state.reached, found, work))
    visits = found.visits or Count.of(jnp.zeros(found.q.shape, jnp.uint32))
    fault = run.fault | _not_finite(found)
    assert found.policy is not None
    terminal, totals = _terminal_states(job, run, found), run.totals
    length = (totals.steps.approximate() + totals.unrecorded_steps) / totals.episodes.approximate()
    result = Result(
        **reported_tables(found, terminal, horizon(length, job.env.discount), fault.occurred),
        policy=found.policy,
        visits=visits,
        num_episodes=run.totals.episodes,
        num_steps=run.totals.steps,
        num_cut=run.totals.cuts,
        history=History.from_sums(run.history),
        state=run.state,
        fault=fault.occurred,
        title=f"{type(job.algorithm).__name__} on {type(job.env).__name__}",
    )
    return result, fault


def horizon(length: Any, discount: Any) -> Array:
    """About how many rewards make up a return, in episodes of this mean `length`."""
    return 1 / jnp.maximum(1 / jnp.maximum(length, 1), 1 - discount)


def reported_tables(
    found: Estimates, terminal: Any, horizon: Any, spoiled: Any = False
) -> dict[str, Any]:
    """A result's values, errors and sizes: 0 in the `terminal` `[S]` states, NaN if not known."""

    def reported(name: str) -> Array:
        values, like = getattr(found, name), getattr(found, name[0])
        values = jnp.full(like.shape, jnp.nan) if values is None else values
        if name.endswith("stderr"):
            values = jnp.hypot(values, rounding_error(like, horizon))
        values = jnp.where(terminal.reshape(-1, *[1] * (like.ndim - 1)), 0, values)
        return jnp.where(spoiled, jnp.nan, values)

    names = [table + kind for table in "qv" for kind in ("", "_stderr", "_effective_size")]
    return {name: reported(name) for name in names}


def with_counts(result: Result, convert: Any) -> Result:
    """The result with each `Count` turned into plain numbers."""
    counts = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return replace(
        result,
        **{name: convert(count) for name, count in counts.items() if isinstance(count, Count)},
    )


def _terminal_states(job: Job, run: Run, found: Estimates) -> Array:
    declared = job.env.terminal_states
    terminal = (
        jnp.zeros(job.env.num_states, bool) if declared is None else jnp.asarray(declared, bool)
    )
    if run.entered is None:
        return terminal
    unvisited = jnp.isnan(found.q) if found.visits is None else ~found.visits.positive
    return terminal | ((run.entered == BY_TERMINATING) & unvisited.all(-1))


def _not_finite(found: Estimates) -> Fault:
    wrong = jnp.isinf(found.q)
    if found.q_effective_size is not None:
        wrong |= jnp.isnan(found.q) & (found.q_effective_size != 0)
    return Fault.of(Cause.NOT_FINITE, when=wrong.any(), state=jnp.argmax(wrong.any(-1)))
