"""Driving one run from the host, in slices that report back.

Randomness depends only on the count of episodes, so slices and threads change no result.
"""

import collections
import functools
import time
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.algorithms.greedy import Greedy
from mcjax.backend import compiler, threads
from mcjax.core.counts import Count
from mcjax.core.pytree import signature
from mcjax.training import audit, result, stages
from mcjax.training.advancing import rounds
from mcjax.training.rounds import Batch, Job, Run
from mcjax.training.stages import NO_SHARE, SHARES

# How long compiled code runs before the host looks at the clock, the progress bar and Ctrl-C.
SLICE_SECONDS = 0.2

start, conclude = compiler.tuned_jit(Job.start), compiler.tuned_jit(result.conclude)
_compiled: collections.deque[Any] = collections.deque(maxlen=64)


class Pace:
    """How many steps of work make a slice, going by the time that slices have taken."""

    def __init__(self) -> None:
        self.steps = 2.0**16

    def adjust(self, seconds: float, used_up: bool) -> None:
        factor = min(SLICE_SECONDS / seconds, 8 if used_up else 1)
        self.steps = max(self.steps * factor, 2.0**8)


def run_in_slices(job: Job, run: Run, whole_only: bool) -> Iterator[Run]:
    """Yield the run after each slice of work. `whole_only` is that of `Job.going`.

    XLA keeps a loop on one core, so threads take the work that can be done side by side.
    """
    pool = threads.Threads(threads.num_threads())
    try:
        _compile_ahead(job, run, pool)
        yield from (_in_parts if job.pooled else _in_stages)(job, run, whole_only, pool)
    finally:
        pool.shutdown(cancel_futures=True)


def _in_stages(job: Job, run: Run, whole_only: bool, pool: Executor) -> Iterator[Run]:
    pace, going, staged = Pace(), True, False
    while going:
        began, before = time.perf_counter(), run
        work = functools.partial(_share, job, before, pace.steps, whole_only)
        if staged:
            for after, _ in pool.map(work, range(SHARES)):
                run, outlook = _join(job, before, run, after, whole_only)
        else:
            run, outlook = work(NO_SHARE)
            pace.adjust(time.perf_counter() - began, bool(np.asarray(outlook)[0]))
        going, staged = np.asarray(outlook).tolist()
        yield run


def _outlook(job: Job, run: Run, whole_only: Any) -> Array:
    """Whether the run goes on, and whether with a stage."""
    return jnp.stack([stages.going(job, run, whole_only), stages.share_size(job, run) > 0])


@compiler.tuned_jit
def _share(job: Job, run: Run, steps: Any, whole_only: Any, share: Any) -> tuple[Run, Array]:
    in_share = jnp.not_equal(share, NO_SHARE)
    own_job, run = stages.fork(job, run, share) if stages.has_stages(job) else (job, run)
    run = rounds(own_job, run, steps, whole_only & ~in_share, in_share)
    return run, _outlook(job, run, whole_only)


@compiler.tuned_jit
def _join(job: Job, before: Run, joined: Run, share: Run, whole_only: Any) -> tuple[Run, Array]:
    run = stages.join(job, before, joined, share)
    return run, _outlook(job, run, whole_only)


def _in_parts(job: Job, run: Run, whole_only: bool, pool: Executor) -> Iterator[Run]:
    cores, budget = threads.num_threads(), int(job.budget.exact())
    planned = int(run.totals.episodes.exact())
    going = planned == 0 or bool(_going(job, run))
    pending: collections.deque[Future[Batch]] = collections.deque()
    while going:
        # Until the first part is in, the size of the others is not known.
        largest = int(run.part_size)
        while planned < budget and len(pending) < (cores + 1 if largest else 1):
            size = int(job.part_size(planned, largest))
            if whole_only and planned + size > budget:
                break
            size = min(size, budget - planned)
            pending.append(pool.submit(_part, job, Count.of(planned), size))
            planned += size
        if not pending:
            return
        run, more = _absorb(job, run, pending.popleft().result())
        going = bool(more)
        yield run


def _compile_ahead(job: Job, run: Run, pool: Executor) -> None:
    """Compile the small programs while the main one does. A longer run then needs no more."""
    if (kind := signature(job)) in _compiled:
        return
    _compiled.append(kind)
    if job.pooled:
        pool.submit(_absorb, job, run, Batch(run.state, run.totals, run.fault, run.entered))
    elif stages.has_stages(job):
        pool.submit(_join, job, run, run, run, False)
    pool.submit(_conclude_and_audit, job, run)


def _conclude_and_audit(job: Job, run: Run) -> None:
    blank, _ = conclude(job, run)
    if isinstance(job.algorithm, Greedy):
        audit.gather(job.env, job.algorithm, blank, 0)


_part = compiler.tuned_jit(Job.part)
_going = jax.jit(Job.going)


@compiler.tuned_jit
def _absorb(job: Job, run: Run, batch: Batch) -> tuple[Run, Array]:
    run = job.absorb(run, batch)
    return run, job.going(run)
