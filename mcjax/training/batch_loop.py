"""The batch loop: lanes sample many episodes with one behaviour, and the algorithm learns."""

from typing import Any

import chex
import jax
from jax import Array, lax

from mcjax.core import Count, Fault
from mcjax.sampling import Actor, Behavior, ready_behavior
from mcjax.sampling.entering import mark_entered, none_entered
from mcjax.sampling.lanes import sample, share_out
from mcjax.sampling.layout import Layout, Needs, check_room, chunk_layout, whole_layout
from mcjax.training.books import Batch, Totals, weigh_metrics
from mcjax.training.job import MAX_BATCH_SIZE, Job

DEFAULT_BATCH = 256


@jax.jit  # so that asking for the names of its metrics does not trace it a second time
def learn_from_batch(job: Job, state: chex.ArrayTree, done: Count, size: Array) -> Batch:
    """Sample the `size` episodes that follow `done` others, and update `state` with them."""
    algorithm, chunks = job.algorithm, job.algorithm.traits.chunks
    behavior = ready_behavior(algorithm.behavior(state), job.env)
    actor, layout = Actor(job.env, behavior), _layout(job, state, behavior)

    def add_chunk(loop: tuple[Array, Batch]) -> tuple[Array, Batch]:
        owed, batch = loop
        episodes, owed = sample(job.seed, done + batch.totals.episodes, actor, owed, layout)
        totals = batch.totals + Totals.of(episodes.metrics)
        if chunks:
            state, metrics = algorithm.accumulate(batch.state, episodes), None
        else:
            state, metrics = _as_pair(algorithm.update(batch.state, episodes))
        entered = mark_entered(batch.entered, episodes)
        return owed, Batch(state, totals, episodes.fault, entered, weigh_metrics(metrics, totals))

    def going(loop: tuple[Array, Batch]) -> Array:
        return (loop[0] > 0).any() & ~loop[1].fault.occurred

    blank = Batch(state, Totals.zero(), Fault.of(), none_entered(job.env), {})
    first = share_out(size, layout.lanes), blank
    _, batch = add_chunk(first) if layout.is_whole else lax.while_loop(going, add_chunk, first)
    return batch._replace(state=algorithm.improve(batch.state)) if chunks else batch


def _as_pair(updated: Any) -> tuple[chex.ArrayTree, object]:
    if type(updated) not in (tuple, list) or len(updated) != 2:
        raise TypeError("update must return (state, metrics). With no metrics, return state, None.")
    return updated


def batch_size(job: Job, state: chex.ArrayTree) -> Array | int:
    asked = job.algorithm.next_batch_size(state, job.batch_size)
    return DEFAULT_BATCH if asked is None else asked


def slots_in_use(job: Job) -> int:
    """About how many steps the buffers of a run hold."""
    batch = (
        MAX_BATCH_SIZE if job.merges else job.batch_size or job.algorithm.traits.typical_batch_size
    )
    lanes = min(job.sizes.lanes, max(batch // job.sizes.episodes_a_lane, 16))
    return lanes * (job.sizes.chunk_rows + 2 * job.env.max_steps)


def _layout(job: Job, state: chex.ArrayTree, behavior: Behavior) -> Layout:
    needs = Needs.of(job.env, behavior, job.env._state_types(), job.sizes)
    if job.merges:
        return chunk_layout(job.num_pairs, needs, MAX_BATCH_SIZE, exact=False)
    size, traits = batch_size(job, state), job.algorithm.traits
    if traits.chunks and isinstance(size, int):
        return chunk_layout(job.num_pairs, needs, size, exact=True)
    if traits.chunks:
        return chunk_layout(job.num_pairs, needs, traits.typical_batch_size, exact=False)
    if not isinstance(size, int):
        raise TypeError("next_batch_size must give a Python int, unless traits has chunks=True.")
    layout = whole_layout(size, needs)
    check_room(layout, needs, "Lower batch_size or max_steps")
    return layout
