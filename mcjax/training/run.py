"""A run, and the compiled loop that takes it forward on one core. All of it is traceable."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from mcjax.algorithms.protocol import completed
from mcjax.backend import sizes
from mcjax.core import Count, Fault
from mcjax.core.pytree import strongly_typed
from mcjax.core.rows import divide_up
from mcjax.envs.signatures import check_signatures
from mcjax.results import Estimates
from mcjax.results.result import NUM_POINTS
from mcjax.sampling.entering import none_entered
from mcjax.training import batch_loop, sequential_loop
from mcjax.training.books import Batch, Totals, add_to_point, weigh_metrics
from mcjax.training.job import Job

# Each share of a stage has to find out for itself that a policy is poor. With eight, the data that
# this spoils made the learned policies worse.
SHARES_A_STAGE = 2


class Run(NamedTuple):
    """All that a run needs to go on. A checkpoint holds these arrays."""

    state: chex.ArrayTree
    totals: Totals
    fault: Fault
    entered: Array | None  # [S]
    history: Array  # [point, 4]
    metrics: dict[str, Array]  # [point, 2] each
    largest_batch: Array  # for a job that merges; 0 until the first batch is done
    streak: Array  # rounds in a row in which the stopping rule has held
    last_estimates: Estimates | None  # when the rule last looked
    judged: Array  # and the count of episodes then


class Goal(NamedTuple):
    """How far `advance` goes."""

    budget: Count
    # Stop before a batch or stage that the budget would cut short. Up to there, a run is the same
    # for any larger budget.
    whole_only: ArrayLike
    steps: ArrayLike  # about the most work, so that the host gets its turn
    in_share: ArrayLike  # a share makes no stages of its own, and no rule stops it


class Plan(NamedTuple):
    """What follows. Both are 0 at the end."""

    batch: Array  # the episodes of the next batch, if it is for this core
    share: Array  # or those in a share of the next stage


def start(job: Job) -> Run:
    check_signatures(job.env)
    state, zero = strongly_typed(job.algorithm.init(job.env)), jnp.int32(0)
    names = weigh_metrics(job.algorithm.batch_metrics(state), Totals.zero())
    if not (job.sequential or job.algorithm.traits.chunks):
        names |= batch_loop.learn_from_batch.eval_shape(job, state, Count.of(0), zero).metrics
    run = Run(
        state=state,
        totals=Totals.zero(),
        fault=Fault.of(),
        entered=none_entered(job.env),
        history=jnp.zeros((NUM_POINTS, 4)),
        metrics={name: jnp.zeros((NUM_POINTS, 2)) for name in names},
        largest_batch=zero,
        streak=zero,
        last_estimates=_estimates(job, state) if job.stop else None,
        judged=jnp.zeros(()),
    )
    return strongly_typed(run)


def advance(job: Job, run: Run, goal: Goal) -> tuple[Run, Plan]:
    """Learn from batch after batch, up to the `goal` or the next stage."""
    learn = sequential_loop.learn_one_by_one if job.sequential else batch_loop.learn_from_batch

    def one_batch(loop: tuple[Run, Plan, Array]) -> tuple[Run, Plan, Array]:
        run, following, steps_left = loop
        batch = learn(job, run.state, run.totals.episodes, following.batch)
        metrics = weigh_metrics(job.algorithm.batch_metrics(batch.state), batch.totals)
        run = absorb(job, run, batch._replace(metrics=batch.metrics | metrics), goal)
        work = batch.totals.steps.approximate() + batch.totals.unrecorded_steps + job.num_pairs
        return run, plan(job, run, goal), steps_left - work

    first = run, plan(job, run, goal), jnp.asarray(goal.steps, float)
    return lax.while_loop(lambda loop: (loop[1].batch > 0) & (loop[2] > 0), one_batch, first)[:2]


@jax.jit  # so that it is traced once
def plan(job: Job, run: Run, goal: Goal) -> Plan:
    batch = _batch_size(job, run)
    share = jnp.where(goal.in_share, 0, _share_size(job, run, batch))
    left = jnp.where(has_halted(job, run), 0, run.totals.episodes.until(goal.budget))
    whole = jnp.maximum(batch, share * (SHARES_A_STAGE if job.lags else 1))
    left = jnp.where(goal.whole_only & (left < whole), 0, left)
    return Plan(jnp.int32(jnp.minimum(batch, left) * (share == 0)), jnp.int32(share * (left > 0)))


def has_halted(job: Job, run: Run) -> Array:
    return run.fault.occurred | (job.stop is not None and run.streak >= job.stop.rounds)


def absorb(job: Job, run: Run, batch: Batch, goal: Goal) -> Run:
    """Enter a batch or a share in the books, and let the stopping rule look."""
    totals = run.totals + batch.totals
    sums, rows = (run.history, run.metrics), (batch.totals.as_row(), batch.metrics)
    history, metrics = add_to_point(sums, rows, totals.episodes)
    run = run._replace(state=batch.state, totals=totals, fault=run.fault | batch.fault)
    entered = jax.tree.map(jnp.maximum, run.entered, batch.entered)
    run = run._replace(entered=entered, history=history, metrics=metrics)
    if job.merges:  # the first batch shows how many episodes are worth a thread's while
        steps = max(job.sizes.share_steps, 8 * job.num_pairs)
        fitting = jnp.int32(jnp.maximum(steps / totals.mean_work, batch_loop.DEFAULT_BATCH))
        run = run._replace(largest_batch=jnp.where(run.largest_batch, run.largest_batch, fitting))
    return _judge(job, run, goal)


def doubling_size(job: Job, run: Run, done: Count) -> Array:
    """For a job that merges. Its batches double, so that short runs have a history too.

    Each pays for several passes over the tables, so with large tables they start large.
    """
    least = run.largest_batch // max(job.sizes.share_steps // (4 * job.num_pairs), 1)
    size = jnp.clip(done.saturated(), least, run.largest_batch)
    return jnp.where(run.largest_batch, size, job.sizes.first_batch)


def _batch_size(job: Job, run: Run) -> Array | int:
    if job.sequential:
        return sequential_loop.block_size(job, run.totals.episodes)
    if job.merges:
        return doubling_size(job, run, run.totals.episodes)
    return batch_loop.batch_size(job, run.state)


def _share_size(job: Job, run: Run, batch: Array | int) -> Array | int:
    """0 while a share would not be worth a thread."""
    if job.merges:
        return batch * ((run.largest_batch > 0) & (batch >= divide_up(run.largest_batch, 4)))
    if not job.lags or (lag := job.algorithm.traits.lag) is None:
        return 0
    done = run.totals.episodes.approximate()
    length = jnp.ceil(run.totals.steps.approximate() / jnp.maximum(done, 1))
    # A join passes over the tables, as a batch does, so a share should have many batches.
    work, floor = batch * length + job.num_pairs, 16 * job.num_pairs
    least, most = (jnp.ceil((steps + floor) / work) for steps in sizes.STAGE_SHARE_STEPS)
    batches = jnp.minimum(jnp.floor(lag * done / SHARES_A_STAGE / batch), most)
    # A huge batch would overflow the stage's count of episodes.
    return jnp.int32(batches) * batch * ((batches >= least) & (batch <= 2**24))


def _judge(job: Job, run: Run, goal: Goal) -> Run:
    if job.stop is None or run.last_estimates is None:
        return run
    stop, before, count = job.stop, run.last_estimates, run.totals.episodes.approximate()

    def judge() -> tuple[Array, Estimates, Array]:
        after = _estimates(job, run.state)
        # While all returns have been 0, nothing changes because nothing was learned yet.
        holds = (jnp.nanmax(jnp.abs(after.main_table)) > 0) & stop.holds(before, after)
        return jnp.where(holds, run.streak + 1, 0), after, count

    # Batches that an algorithm sizes for itself are too small for a pause to mean anything.
    traits = job.algorithm.traits
    each_batch = job.batch_size is not None or job.merges or not (traits.chunks or job.sequential)
    usual = each_batch or count >= 1.125 * run.judged + 64
    due = job.algorithm.ends_round(run.state, usual) & jnp.logical_not(goal.in_share)
    streak, estimates, judged = lax.cond(due, judge, lambda: (run.streak, before, run.judged))
    return run._replace(streak=streak, last_estimates=estimates, judged=judged)


def _estimates(job: Job, state: chex.ArrayTree) -> Estimates:
    return completed(job.algorithm.estimates(state), job.algorithm, state, job.env)
