"""The sequential loop: generate one episode, learn from it, and only then generate the next."""

import functools

import chex
import jax.numpy as jnp
from jax import Array, lax

from mcjax.core import Count
from mcjax.sampling import Actor, ready_behavior
from mcjax.sampling.walking import Walk, Walker
from mcjax.training.books import Batch, Totals
from mcjax.training.job import Job


def learn_one_by_one(job: Job, state: chex.ArrayTree, done: Count, size: Array) -> Batch:
    """Learn from each of the `size` episodes that follow `done` others."""
    algorithm = job.algorithm
    actor = Actor(job.env, ready_behavior(algorithm.behavior(state), job.env))
    walker = Walker(actor, job.seed, done)

    def going(loop: tuple[chex.ArrayTree, Walk]) -> Array:
        return (loop[1].episodes < size) & ~loop[1].went_wrong

    def one_episode(loop: tuple[chex.ArrayTree, Walk]) -> tuple[chex.ArrayTree, Walk]:
        state, walk = loop
        walk, episode = walker.generate(walk, functools.partial(algorithm.action_probs, state))
        return algorithm.learn(state, episode), walk

    state, walk = lax.while_loop(going, one_episode, (state, walker.begin()))
    totals = Totals.of(walk.metrics())
    return Batch(algorithm.improve(state), totals, walker.fault(walk), walk.latest.entered, {})


def block_size(job: Job, done: Count) -> Array:
    """The episodes between two entries in the books. It does not change what is learned."""
    most = min(max(2**29 // job.env.max_steps, 1), 1024)
    return jnp.minimum(jnp.maximum(done.saturated() >> 5, 16), most)
