"""Forking a run into shares for several cores, and joining them. All of it is traceable.

A share has its own range of episode numbers. The ranges depend only on counts, and shares join in
order, so the result is the same on any number of cores.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.core import Count
from mcjax.core.pytree import replace, strongly_typed
from mcjax.training.books import Batch, Totals
from mcjax.training.job import Job
from mcjax.training.run import (
    SHARES_A_STAGE,
    Goal,
    Run,
    absorb,
    advance,
    doubling_size,
    has_halted,
    plan,
    start,
)


def fork(job: Job, base: Run, goal: Goal, first: Count) -> tuple[Run, Goal, Array]:
    """The share that begins after `first` episodes: its start, its goal and its size.

    The size is 0 if `base` is not at a stage, or the budget has no room for it.
    """
    size, left = plan(job, base, goal).share, first.until(goal.budget)
    if job.merges:
        state, whole = job.algorithm.init(job.env), doubling_size(job, base, first)
        size = jnp.where((size == 0) | (goal.whole_only & (whole > left)), 0, whole)
    else:
        state = job.algorithm.fork(base.state, base.totals.episodes.until(first))
    size, totals = jnp.minimum(size, left), replace(Totals.zero(), episodes=first)
    metrics = jax.tree.map(jnp.zeros_like, base.metrics)
    own_goal = Goal(first + size, whole_only=False, steps=jnp.inf, in_share=True)
    return strongly_typed(
        (base._replace(state=state, totals=totals, metrics=metrics), own_goal, size)
    )


def join(job: Job, base: Run, joined: Run, share: Run, goal: Goal) -> Run:
    """Add the next `share` that was forked from `base` to those `joined` so far."""
    size = joined.totals.episodes.until(share.totals.episodes)

    def add() -> Run:
        if job.merges:
            state = job.algorithm.merge(joined.state, share.state)
        else:
            state = job.algorithm.join(base.state, joined.state, share.state)
        totals = replace(share.totals, episodes=Count.of(size))
        metrics = {name: sums.sum(0) for name, sums in share.metrics.items()}
        return absorb(job, joined, Batch(state, totals, share.fault, share.entered, metrics), goal)

    return lax.cond((size > 0) & ~has_halted(job, joined), add, lambda: joined)


def run_whole(job: Job, budget: Count) -> Run:
    """A run inside the caller's own compiled code, where its shares take turns on one core."""
    goal = strongly_typed(Goal(budget, whole_only=False, steps=jnp.inf, in_share=False))
    if not (job.merges or job.lags):
        return advance(job, start(job), goal)[0]

    # One loop serves for batches and for shares, so that `advance` is compiled once.
    def batches_or_stage(base: Run) -> Run:
        staged = plan(job, base, goal).share > 0

        def take_turn(_: Array, joined: Run) -> Run:
            first = joined.totals.episodes
            own = lax.cond(staged, lambda: fork(job, base, goal, first)[:2], lambda: (base, goal))
            after = advance(job, *own)[0]
            return lax.cond(staged, lambda: join(job, base, joined, after, goal), lambda: after)

        turns = jnp.int32(jnp.where(staged & job.lags, SHARES_A_STAGE, 1))
        return lax.fori_loop(jnp.int32(0), turns, take_turn, base)

    return lax.while_loop(lambda run: sum(plan(job, run, goal)) > 0, batches_or_stage, start(job))
