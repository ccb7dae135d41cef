"""One round of training: sample a batch, update, and keep the books. All of it is traceable."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mcjax.algorithms.base import Algorithm, Estimates, MonteCarlo, full_estimates
from mcjax.backend import sizes
from mcjax.core import rows
from mcjax.core.counts import Count
from mcjax.core.episodes import ACTIVE, TERMINATED, Episodes
from mcjax.core.faults import Fault
from mcjax.core.pytree import static, strongly_typed, struct
from mcjax.envs.base import Env
from mcjax.envs.mdp import follows_tables
from mcjax.envs.signatures import check_signatures
from mcjax.sampling.actor import Actor
from mcjax.sampling.behavior import as_behavior
from mcjax.sampling.lanes import sample, share_out
from mcjax.sampling.layout import Layout, Needs, check_room, chunk_layout, whole_layout
from mcjax.training import history
from mcjax.training.history import Totals
from mcjax.training.stop import Rule

# A pooled run starts with a part of this size, and a user's algorithm keeps it.
FIRST_BATCH = 256

# How a state has been entered, from least to most telling.
NEVER, BY_TERMINATING, BY_GOING_ON = 0, 1, 2


class Batch(NamedTuple):
    """What sampling and evaluating a batch leaves behind."""

    state: Any
    totals: Totals
    fault: Fault
    entered: Array | None  # [S]; a step function reveals its terminal states only by running


class Run(NamedTuple):
    """All that a run needs to go on."""

    state: Any
    totals: Totals
    fault: Fault
    entered: Array | None
    history: Array
    part_size: Array  # the most episodes in a part of a pooled run; 0 until the first is done
    streak: Array  # checks in a row at which the stopping rule has held; -1 if it may not look
    last_estimates: Estimates | None  # when the rule last looked
    judged: Array  # and the count of episodes then


@struct
class Job:
    """The arguments of `train`."""

    seed: Array
    env: Env
    algorithm: Any
    stop: Rule | None
    budget: Count
    batch_size: int | None = static()

    @property
    def pooled(self) -> bool:
        """Whether the run is cut into parts that start from nothing, and can run side by side."""
        poolable = isinstance(self.algorithm, MonteCarlo) and self.algorithm.poolable
        return poolable and self.batch_size is None

    @property
    def num_pairs(self) -> int:
        return self.env.num_states * self.env.num_actions

    def start(self) -> Run:
        check_signatures(self.env)
        state = self.algorithm.init(self.env)
        estimates = self.estimates(state) if self.stop else None
        zero = jnp.int32(0)
        books: Any = history.blank_sums(), zero, zero, estimates, jnp.zeros(())
        return strongly_typed(Run(*self._blank_batch(state), *books))

    def going(self, run: Run, whole_only: Any = False) -> Array:
        """Whether another round follows. With `whole_only`, one that the budget cuts does not.

        Up to that round, a run is the same for any larger budget.
        """
        stopped = jnp.bool(self.stop is not None and run.streak >= self.stop.rounds)
        needed = jnp.where(whole_only, self.next_size(run), 1)
        return (run.totals.episodes.until(self.budget) >= needed) & ~run.fault.occurred & ~stopped

    def round(self, run: Run) -> Run:
        done = run.totals.episodes
        size = jnp.minimum(self.next_size(run), done.until(self.budget))
        batch = self.part(done, size) if self.pooled else self._collect(run.state, done, size)
        return self.absorb(run, batch)

    def next_size(self, run: Run) -> Any:
        if self.pooled:
            return self.part_size(run.totals.episodes.saturated(), run.part_size, jnp)
        return self._batch_size(run.state)

    def part_size(self, done: Any, largest: Any, xp: Any = np) -> Any:
        """Parts double up to the `largest`, so that short runs have a history too.

        Each pays for several passes over the tables, so with large tables they start large.
        """
        least = largest // max(sizes.for_device().share_steps // (4 * self.num_pairs), 1)
        return xp.minimum(xp.maximum(done, least), largest) + FIRST_BATCH * (largest == 0)

    def part(self, done: Count, size: Array) -> Batch:
        return self._collect(self.algorithm.init(self.env), done, size)

    def absorb(self, run: Run, batch: Batch) -> Run:
        state, totals = batch.state, run.totals + batch.totals
        if self.pooled:
            state = self.algorithm.merge(run.state, state)
            largest = jnp.where(run.part_size > 0, run.part_size, self._fitting(totals))
            run = run._replace(part_size=largest)
        elif isinstance(self.algorithm, MonteCarlo):
            state = self.algorithm.improve(state)
        run = run._replace(
            state=state,
            totals=totals,
            fault=run.fault | batch.fault,
            entered=jax.tree.map(jnp.maximum, run.entered, batch.entered),
            history=history.record(run.history, batch.totals, totals.episodes),
        )
        return self._judge(run)

    def estimates(self, state: Any) -> Estimates:
        return full_estimates(self.algorithm, state, self.env)

    def _judge(self, run: Run) -> Run:
        if self.stop is None or run.last_estimates is None:
            return run
        stop, before = self.stop, run.last_estimates
        count = run.totals.episodes.approximate()

        def judge() -> tuple[Array, Estimates, Array]:
            after = self.estimates(run.state)
            # While all returns have been 0, nothing changes because nothing was learned yet.
            holds = (jnp.nanmax(jnp.abs(after.q)) > 0) & stop.holds(before, after)
            return jnp.where(holds, run.streak + 1, 0), after, count

        due: Any = True
        if isinstance(self.algorithm, MonteCarlo):
            # An algorithm's own updates are too small for a pause in change to mean anything.
            grown = self.batch_size is not None or self.pooled or count >= 1.125 * run.judged + 64
            due = self.algorithm.worth_judging(run.state, grown) & (run.streak >= 0)
        streak, estimates, judged = lax.cond(due, judge, lambda: (run.streak, before, run.judged))
        return run._replace(streak=streak, last_estimates=estimates, judged=judged)

    def _fitting(self, totals: Totals) -> Array:
        """How many episodes like those so far make a part that is worth a thread's while."""
        steps = max(sizes.for_device().share_steps, 8 * self.num_pairs)
        work = totals.steps.approximate() + totals.unrecorded_steps
        length = work / totals.episodes.approximate()
        return jnp.maximum(steps / jnp.maximum(length, 1), FIRST_BATCH).astype(jnp.int32)

    def _batch_size(self, state: Any) -> Any:
        if not isinstance(self.algorithm, MonteCarlo):
            return self.batch_size or FIRST_BATCH
        return self.algorithm.batch_size(state, self.batch_size)

    def _blank_batch(self, state: Any) -> Batch:
        entered = None if follows_tables(self.env) else jnp.zeros(self.env.num_states, jnp.int32)
        return Batch(state, Totals.zero(), Fault.of(), entered)

    def _layout(self, state: Any, needs: Needs) -> Layout:
        size: Any = None if self.pooled else self._batch_size(state)
        if not isinstance(self.algorithm, MonteCarlo):
            layout = whole_layout(size, needs)
            check_room(layout, needs, "Lower batch_size or max_steps")
            return layout
        pairs = self.num_pairs
        if isinstance(size, int):
            return chunk_layout(pairs, needs, size, exact=True)
        return chunk_layout(pairs, needs, self.algorithm.typical_batch_size, exact=False)

    def _collect(self, state: Any, done: Count, size: Array) -> Batch:
        """Sample `size` episodes with one behaviour, and evaluate them a chunk at a time."""
        env, algorithm = self.env, self.algorithm
        behavior = algorithm.behavior(state)
        if not isinstance(algorithm, MonteCarlo):
            behavior = as_behavior("behavior", behavior, env)
        actor = Actor(env, behavior)
        layout = self._layout(state, Needs.of(env, behavior, env._state_types()))

        def add_chunk(loop: tuple[Array, Batch]) -> tuple[Array, Batch]:
            owed, batch = loop
            episodes, owed = sample(self.seed, done + batch.totals.episodes, actor, owed, layout)
            return owed, Batch(
                _evaluate(algorithm, batch.state, episodes),
                batch.totals + Totals.of(episodes.metrics),
                episodes.fault,
                None if batch.entered is None else _mark_entered(batch.entered, episodes),
            )

        def going(loop: tuple[Array, Batch]) -> Array:
            return (loop[0] > 0).any() & ~loop[1].fault.occurred

        first = share_out(size, layout.lanes), self._blank_batch(state)
        if layout.is_whole:
            return add_chunk(first)[1]
        return lax.while_loop(going, add_chunk, first)[1]


def _evaluate(algorithm: Algorithm, state: Any, episodes: Episodes) -> Any:
    if isinstance(algorithm, MonteCarlo):
        return algorithm.evaluate(state, episodes)
    return algorithm.update(state, episodes)[0]


def _mark_entered(entered: Array, episodes: Episodes) -> Array:
    def mark(entered: Array, block: tuple[Array, Array]) -> Array:
        states, flags = block
        way = jnp.where(flags & TERMINATED, BY_TERMINATING, BY_GOING_ON) * (flags & ACTIVE != 0)
        places = entered.at[states.ravel()]
        return places.max(jnp.int32(way.ravel()), mode="drop", wrap_negative_indices=False)

    columns = episodes.next_states, episodes.flags
    blocks = jnp.int32(0), rows.count_blocks(columns, episodes.num_rows)
    return rows.fold_blocks(mark, entered, columns, blocks)
