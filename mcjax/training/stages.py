"""Stages, which let a long control run use two cores.

A stage has two shares. Each goes on from the same run, with its own range of episode numbers, and
does not see the other's returns until they are joined. The cuts depend only on counts, so the
result is the same on any number of cores.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mcjax.algorithms.control import Control
from mcjax.backend import sizes
from mcjax.core.counts import Count
from mcjax.core.pytree import replace
from mcjax.training.history import Totals
from mcjax.training.rounds import Batch, Job, Run

# Each share has to find out for itself that a policy is poor. With eight, the data that this
# spoils made the learned policies worse.
SHARES = 2
NO_SHARE = -1


def has_stages(job: Job) -> bool:
    joinable = isinstance(job.algorithm, Control) and job.algorithm.joinable
    judged_often = job.stop is not None and job.batch_size is not None  # after every update
    return (
        joinable
        and not judged_often
        and sizes.on_cpu()
        and job.num_pairs <= sizes.MOST_STAGED_PAIRS
    )


def share_size(job: Job, run: Run) -> Array:
    """The episodes in a share of the next stage; 0 while that would not be worth a thread."""
    if not has_stages(job):
        return jnp.int32(0)
    batch, done = job.next_size(run), run.totals.episodes.approximate()
    length = jnp.ceil(run.totals.steps.approximate() / jnp.maximum(done, 1))
    # A join passes over the tables, as a round does, so a share should have many rounds.
    work, floor = batch * length + job.num_pairs, 16 * job.num_pairs
    least, most = (jnp.ceil((steps + floor) / work) for steps in sizes.STAGE_SHARE_STEPS)
    batches = jnp.minimum(jnp.floor(job.algorithm.lag * done / SHARES / batch), most)
    # A huge batch would overflow the stage's count of episodes.
    return jnp.int32(batches) * batch * ((batches >= least) & (batch <= 2**24))


def going(job: Job, run: Run, whole_only: Any) -> Array:
    """`Job.going`, where a stage too is whole or cut short."""
    needed = SHARES * share_size(job, run) * whole_only
    return job.going(run, whole_only) & (run.totals.episodes.until(job.budget) >= needed)


def fork(job: Job, run: Run, share: Array) -> tuple[Job, Run]:
    """The job and the start of one `share` of the next stage. `NO_SHARE` is the run itself."""
    size, done = share_size(job, run), run.totals.episodes
    first, last = (jnp.minimum(n * size, done.until(job.budget)) for n in (share, share + 1))
    start = run._replace(
        state=job.algorithm.skipping(run.state, first),
        totals=replace(Totals.zero(), episodes=done + first),
        streak=jnp.int32(-1),  # only the joined run can stop
    )
    budget, start = jax.tree.map(
        lambda whole, part: jnp.where(share == NO_SHARE, whole, part),
        (job.budget, run),
        (done + last, start),
    )
    return replace(job, budget=budget), start


def join(job: Job, before: Run, joined: Run, share: Run) -> Run:
    """Add the next `share` of the stage that followed `before` to those `joined` so far."""
    state = job.algorithm.join(before.state, joined.state, share.state)
    episodes = Count.of(joined.totals.episodes.until(share.totals.episodes))
    totals = replace(share.totals, episodes=episodes)
    return job.absorb(joined, Batch(state, totals, share.fault, share.entered))
