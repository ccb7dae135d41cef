"""`train`: run an algorithm on an environment."""

import time
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from mcjax.algorithms.protocol import Algorithm
from mcjax.backend import batching, compiler, placement, sizes, threads
from mcjax.core import Count, checks, unguarded
from mcjax.core.pytree import from_host, replace
from mcjax.envs import Env
from mcjax.envs.check import check_under_guards
from mcjax.results import Result
from mcjax.sampling.lanes import run_seed
from mcjax.storage.checkpoint import Checkpoint, by_name, locked
from mcjax.storage.files import PathLike, check_savable, file_at
from mcjax.storage.identity import describe
from mcjax.training.batch_loop import slots_in_use
from mcjax.training.conclusion import conclude, diagnose, with_counts
from mcjax.training.job import MAX_EPISODES, Job, make_job
from mcjax.training.run import advance, start
from mcjax.training.scheduler import Programs, Scheduler
from mcjax.training.shares import fork, join, run_whole
from mcjax.training.stop import Rule
from mcjax.training.supervisor import supervise

_run_seed, _start = jax.jit(run_seed), compiler.quick_jit(start)
_advance, _conclude = compiler.tuned_jit(advance), compiler.tuned_jit(conclude)
_fork, _join = compiler.tuned_jit(fork), compiler.tuned_jit(join)


@unguarded
def train(
    key: Array,
    env: Env,
    algorithm: Algorithm[Any],
    *,
    num_episodes: int,
    batch_size: int | None = None,
    stop: Rule | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
) -> Result:
    """Run `algorithm` on `env` for exactly `num_episodes` episodes, unless `stop` ends it sooner.

    Args:
        key: a JAX random key.
        env: the task.
        algorithm: a built-in algorithm, or your own `Algorithm`.
        num_episodes: the budget. Memory does not grow with it.
        batch_size: episodes an update. By default the algorithm chooses.
        stop: a rule from `mcjax.stop`.
        progress: whether to show a bar. By default long runs do, in terminals and notebooks.
        checkpoint: a file to save the run to every few seconds. The same call resumes from it, and
            one with more episodes extends it; both end as an unbroken run would.

    Returns:
        A `Result`, with `q` and `policy` `[S, A]`, and `v` `[S]`.

    Ctrl-C raises `Interrupted`, whose `result` holds the work so far.

    It also works inside `jit` and `vmap`. There it cannot raise an error for what happens during
    the run: the result has `fault` set and NaN estimates. Its counts are then int32, held at
    2^31 - 1; the exact ones stay in `.state`.
    """
    began = time.perf_counter()
    checks.check_key(key)
    job = make_job(_run_seed(key), env, algorithm, batch_size, stop)
    budget = checks.check_count("num_episodes", num_episodes, most=MAX_EPISODES)
    check_under_guards(env, may_run=not checks.is_traced(job))
    if checks.is_tracing(job):
        if progress or checkpoint is not None:
            name = "progress" if progress else "checkpoint"
            raise ValueError(f"{name} does not work inside jit or vmap: leave it out.")
        return _train_traced(replace(job, sizes=sizes.for_one_run(budget)), Count.of(budget))
    path = None if checkpoint is None else file_at("checkpoint", checkpoint)
    # A later call may extend a checkpoint, and should go on with the same sizes.
    is_long = path is not None or budget >= sizes.ACCELERATED_EPISODES
    fills = (job.merges and is_long) or (job.batch_size or 0) >= sizes.ACCELERATED_BATCH
    with locked(path), placement.placed(job, fills_accelerator=fills):
        work = _OneRun(replace(job, sizes=sizes.for_one_run()), budget, began)
        return supervise(work, work.resume_from(path) if path else None, progress)


@jax.jit
def _train_traced(job: Job, budget: Count) -> Result:
    at_once = sizes.runs_at_once(job.num_pairs, slots_in_use(job))
    run = batching.run_by_run(run_whole, job, budget, at_once=at_once)
    return with_counts(conclude(job, run)[0], Count.saturated)


class _OneRun:
    """The `Work` of an eager call."""

    def __init__(self, job: Job, budget: int, began: float) -> None:
        self._job, self._budget, self._began, self._saves = job, budget, began, False
        # `_kept` is the latest run that a longer one would pass through.
        self._run = self._kept = _start(job)

    def resume_from(self, path: Path) -> Checkpoint:
        blank, self._saves = self._run, True
        check_savable(blank.state)
        identity = {"the call": "train", **self._job.described(), **describe("key", self._job.seed)}
        checkpoint = Checkpoint(path, identity)
        if saved := checkpoint.read():
            if (held := saved.result.num_episodes) > self._budget:
                raise checkpoint.refusal(f"already holds {held:,} episodes, more than num_episodes")
            run = checkpoint.rebuild(blank, saved.resume, saved.version)
            self._run = self._kept = from_host(run, blank)
        checkpoint.prepare()
        return checkpoint

    def progress(self) -> tuple[int, int]:
        return int(self._run.totals.episodes.exact()), self._budget

    def slices(self) -> Generator[int]:
        job = jax.device_put(self._job)  # once, and not at each call
        scheduler = Scheduler(job.merges, threads.num_threads())
        programs = Programs(partial(_advance, job), partial(_fork, job), partial(_join, job))
        with compiler.meanwhile(_conclude, job, self._run) as check_conclusion:
            for whole_only in (True, False) if self._saves else (False,):
                for run in scheduler.slices(
                    programs, self._run, self._budget, whole_only=whole_only
                ):
                    check_conclusion()  # or a mistake in `estimates` would show only at the end
                    self._run, self._kept = run, run if whole_only else self._kept
                    yield self.progress()[0]

    def has_result(self) -> bool:
        return self.progress()[0] > 0 and not _conclude(self._job, self._run)[1]

    def result(self) -> Result:
        """A run that went wrong raises its error here, so it is never saved."""
        result, fault = _conclude(self._job, self._run)
        fault.raise_if_any()
        result = replace(with_counts(result, Count.exact), history=result.history.trimmed())
        diagnosis = diagnose(self._job, result, self._run.entered)
        return replace(result, diagnosis=diagnosis, seconds=time.perf_counter() - self._began)

    def resume_data(self) -> dict[str, np.ndarray]:
        return by_name(self._kept)
