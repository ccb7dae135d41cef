"""The compiled loops that repeat rounds and stages. All of it is traceable."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import compiler
from mcjax.core.rows import read_entry, write_entry
from mcjax.training import stages
from mcjax.training.rounds import Job, Run
from mcjax.training.stages import NO_SHARE, SHARES


def run_whole(job: Job) -> Run:
    return advance(job, *begin(job), jnp.inf, False)[0]


def begin(job: Job) -> tuple[Run, Run | None]:
    """A new run, and a blank `ahead` for `advance`."""
    run = job.start()
    ahead = jax.tree.map(lambda leaf: jnp.stack([leaf] * SHARES), run)
    return run, ahead if stages.has_stages(job) else None


def advance(job: Job, run: Run, ahead: Any, steps: Any, whole_only: Any) -> tuple[Run, Any, Array]:
    """Work for about so many `steps` on one core. Return the run, `ahead` and whether more follows.

    `ahead` `[share]` keeps the whole rounds of the latest stage, so that if the budget cuts it
    short, a call with a larger budget need not repeat them. It changes no result.
    """
    going = functools.partial(stages.going, job, whole_only=whole_only)
    if ahead is None:
        run = rounds(job, run, steps, whole_only)
        return run, None, going(run)

    def work(loop: tuple[Array, Run, Run]) -> tuple[Array, Run, Run]:
        left, before, ahead = loop
        after, ahead = _stage_or_rounds(job, before, ahead, left, whole_only)
        return left - _cost(job, before, after), after, ahead

    _, run, ahead = _while_steps_are_left(going, work, steps, run, ahead)
    return run, ahead, going(run)


def rounds(job: Job, run: Run, steps: Any, whole_only: Any, in_share: Any = False) -> Run:
    """Rounds worth about so many `steps`, up to the next stage; `in_share`, up to the budget."""

    def going(run: Run) -> Array:
        return job.going(run, whole_only) & (in_share | (stages.share_size(job, run) == 0))

    def work(loop: tuple[Array, Run]) -> tuple[Array, Run]:
        after = job.round(loop[1])
        return loop[0] - _cost(job, loop[1], after), after

    steps = jnp.where(in_share, jnp.inf, steps)
    loop = functools.partial(_while_steps_are_left, going, work, steps, run)
    # With one episode a round, dispatching each operation would cost more than running it.
    return (compiler.fused(loop) if getattr(job.algorithm, "sequential", False) else loop())[1]


def _stage_or_rounds(
    job: Job, run: Run, ahead: Run, steps: Any, whole_only: Any
) -> tuple[Run, Run]:
    """One loop does both, so that a round is compiled once.

    A share takes two turns: one for its whole rounds, and one for the rest and the join.
    """
    staged = stages.share_size(job, run) > 0

    def take_turn(turn: Array, loop: tuple[Run, Run]) -> tuple[Run, Run]:
        (joined, ahead), (share, is_last) = loop, jnp.divmod(turn, 2)
        own_job, fresh = stages.fork(job, run, jnp.where(staged, share, NO_SHARE))
        kept = read_entry(ahead, share)
        start = lax.cond(
            staged & (kept.totals.episodes > fresh.totals.episodes), lambda: kept, lambda: fresh
        )
        after = rounds(own_job, start, steps, jnp.where(staged, is_last == 0, whole_only), staged)
        return lax.switch(
            staged + is_last,
            (
                lambda: (after, ahead),
                lambda: (joined, write_entry(ahead, after, share)),
                lambda: (stages.join(job, run, joined, after), ahead),
            ),
        )

    turns = jnp.int32(jnp.where(staged, 2 * SHARES, 1))
    return lax.fori_loop(jnp.int32(0), turns, take_turn, (run, ahead))


def _while_steps_are_left(going: Callable[[Run], Array], work: Any, steps: Any, *carry: Any) -> Any:
    first: Any = jnp.asarray(steps, float), *carry
    return lax.while_loop(lambda loop: (loop[0] > 0) & going(loop[1]), work, first)


def _cost(job: Job, before: Run, after: Run) -> Array:
    recorded = before.totals.steps.until(after.totals.steps)
    return after.totals.unrecorded_steps - before.totals.unrecorded_steps + recorded + job.num_pairs
