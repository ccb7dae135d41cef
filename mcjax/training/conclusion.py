"""From a run to its `Result`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.algorithms.protocol import completed
from mcjax.core import Cause, Count, Fault, replace
from mcjax.diagnosis import terminal_starts
from mcjax.results import Estimates, History
from mcjax.results.result import Result
from mcjax.sampling import Starts
from mcjax.sampling.entering import BY_TERMINATING
from mcjax.training.job import Job
from mcjax.training.run import Run


def conclude(job: Job, run: Run) -> tuple[Result, Fault]:
    """The result of a run, with its counts still as `Count`. It is traceable."""
    env, algorithm, totals = job.env, job.algorithm, run.totals
    key = jax.random.wrap_key_data(~job.seed, impl="philox4x32")
    found = algorithm.final_estimates(run.state, env, key, totals.steps.approximate())
    found = completed(found, algorithm, run.state, env)
    assert found.policy is not None
    fault = run.fault | _not_finite(found)
    result = Result(
        **found.reported(env, _terminal_states(job, run, found), totals.mean_work, fault.occurred),
        policy=found.policy,
        visits=found.visits or Count.of(jnp.zeros(found.policy.shape, jnp.uint32)),
        num_episodes=totals.episodes,
        num_steps=totals.steps,
        num_cut=totals.cuts,
        history=History.from_sums(run.history, run.metrics),
        state=run.state,
        fault=fault.occurred,
        title=f"{type(algorithm).__name__} on {type(env).__name__}",
    )
    return result, fault


def with_counts(result: Result, convert: Callable[[Count], ArrayLike]) -> Result:
    """The result with each `Count` turned into plain numbers."""
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    counts = {name: convert(count) for name, count in fields.items() if isinstance(count, Count)}
    return replace(result, **counts)


def diagnose(job: Job, result: Result, entered: ArrayLike | None) -> tuple[str, ...]:
    """Reasons to doubt a `result` that is on the host."""
    if not result.num_episodes or result.fault:
        return ()
    signs = terminal_starts(job.env, entered)
    # Such starts make Q itself unsound, and then the algorithm would blame the wrong cause.
    if signs and isinstance(getattr(job.algorithm.behavior(result.state), "starts", None), Starts):
        return tuple(signs)
    lines = job.algorithm.diagnose(job.env, result)
    lines = [lines] if isinstance(lines, str) else lines
    return tuple(lines or _nothing_known(job, result))


def _nothing_known(job: Job, result: Result) -> list[str]:
    if not np.isnan(np.asarray(result.v))[np.asarray(job.env.live_states)].all():
        return []
    given = jax.eval_shape(job.algorithm.estimates, result.state)
    if given.q is None and given.v is None:
        return []
    return ["No state has a value. Look for a NaN or an overflow in the algorithm's update."]


def _terminal_states(job: Job, run: Run, found: Estimates) -> Array:
    declared = job.env.terminal_states
    terminal = jnp.zeros(job.env.num_states, bool) | (declared is not None and jnp.bool(declared))
    if run.entered is None:
        return terminal
    visits = found.counted_visits
    unvisited = jnp.isnan(found.main_table) if visits is None else ~visits.positive
    return terminal | (run.entered == BY_TERMINATING) & unvisited.reshape(len(terminal), -1).all(-1)


def _not_finite(found: Estimates) -> Fault:
    wrong = jnp.isinf(found.main_table)
    if found.q is not None and found.q_effective_size is not None:
        wrong |= jnp.isnan(found.q) & (found.q_effective_size != 0)
    wrong = wrong.reshape(len(wrong), -1).any(-1)
    return Fault.of(Cause.NOT_FINITE, when=wrong.any(), state=jnp.argmax(wrong))
