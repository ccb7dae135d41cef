"""`train`: run an algorithm on an environment."""

import time
from pathlib import Path

import jax
from jax import Array

from mcjax.algorithms.base import Algorithm, MonteCarlo
from mcjax.algorithms.off_policy_prediction import OffPolicyPrediction
from mcjax.algorithms.prediction import Prediction
from mcjax.backend import compiler, limits
from mcjax.core import checks
from mcjax.core.counts import Count
from mcjax.core.guards import unguarded
from mcjax.core.pytree import replace
from mcjax.envs.base import Env, check_settings
from mcjax.envs.check import check_under_guards
from mcjax.sampling.lanes import run_seed
from mcjax.storage.checkpoint import Interrupted
from mcjax.storage.files import PathLike, file_at
from mcjax.storage.lock import locked
from mcjax.training import drivers
from mcjax.training.advancing import run_whole
from mcjax.training.diagnosis import diagnose
from mcjax.training.progress import progress_bar
from mcjax.training.result import Result, conclude, with_counts
from mcjax.training.resuming import Keeper
from mcjax.training.rounds import Job, Run
from mcjax.training.stop import Rule, StablePolicy

MAX_BATCH_SIZE, MAX_EPISODES = 2**30, 2**62


@unguarded
def train(
    key: Array,
    env: Env,
    algorithm: Algorithm,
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
        num_episodes: the budget. Memory does not grow with it, and changing it compiles nothing.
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
    job = make_job(key, env, algorithm, num_episodes, batch_size, stop)
    check_under_guards(env, may_run=not checks.is_traced(job))
    if checks.is_tracing(job):
        if progress or checkpoint is not None:
            name = "progress" if progress else "checkpoint"
            raise ValueError(f"{name} does not work inside jit or vmap: leave it out.")
        return _train_traced(job)
    path = None if checkpoint is None else file_at("checkpoint", checkpoint)
    with locked(path):
        return _train_on_host(job, progress, path, began)


def _train_on_host(
    job: Job, progress: bool | None, checkpoint: Path | None, began: float
) -> Result:
    def summarize(run: Run) -> Result:
        return replace(_eager_result(job, run), seconds=time.perf_counter() - began)

    keeper = Keeper(checkpoint, job, drivers.start(job), summarize)
    run = keeper.run
    try:
        with progress_bar(int(job.budget.exact()), progress, _episodes(run)) as bar:
            # A round that the budget cuts short is not kept: a longer run would not have it.
            for whole_only in (False,) if checkpoint is None else (True, False):
                for run in drivers.run_in_slices(job, run, whole_only):  # noqa: B020
                    bar.update(_episodes(run) - bar.n)
                    if whole_only:
                        keeper.keep(run)
        return keeper.finish(run)
    except KeyboardInterrupt:
        if not _episodes(run):
            raise
        raise Interrupted(keeper.finish(run)) from None


def _episodes(run: Run) -> int:
    return int(run.totals.episodes.exact())


def _eager_result(job: Job, run: Run) -> Result:
    result, fault = drivers.conclude(job, run)
    fault.raise_if_any()
    result = replace(with_counts(result, Count.exact), history=result.history.trimmed())
    return replace(result, diagnosis=diagnose(job.env, job.algorithm, result, run.entered))


def make_job(
    key: Array,
    env: Env,
    algorithm: Algorithm,
    num_episodes: int,
    batch_size: int | None,
    stop: Rule | None,
) -> Job:
    """Check the arguments of `train`."""
    checks.check_key(key)
    check_settings(env)
    limits.check_table_size(env.num_states, env.num_actions)
    limits.check_room_to_learn(env.num_states * env.num_actions)
    _check_part("algorithm", algorithm, Algorithm, "mcjax.OnPolicyControl()")
    if isinstance(algorithm, MonteCarlo):
        algorithm.check(env)
    if stop is not None:
        _check_part("stop", stop, Rule, "mcjax.stop.StablePolicy()")
    for name, part in (("env", env), ("algorithm", algorithm), ("stop", stop)):
        checks.check_integers(name, part)
    if isinstance(stop, StablePolicy) and isinstance(algorithm, Prediction | OffPolicyPrediction):
        raise ValueError(
            "stop is StablePolicy, but in prediction the policy never changes: use "
            "mcjax.stop.StandardError or QChange."
        )
    budget = Count.of(checks.check_count("num_episodes", num_episodes, most=MAX_EPISODES))
    if batch_size is not None:
        batch_size = checks.check_count("batch_size", batch_size, most=MAX_BATCH_SIZE)
    return Job(_run_seed(key), env, algorithm, stop, budget, batch_size)


def _check_part(name: str, part: object, kind: type, example: str) -> None:
    if not isinstance(part, kind):
        raise TypeError(
            f"{name} must be an instance of {kind.__name__}, such as {example}; got {part!r}."
        )
    if jax.tree_util.all_leaves([part]):
        raise TypeError(
            f"{type(part).__name__} is not a pytree: decorate the class with @mcjax.struct."
        )


@jax.jit
def _train_traced(job: Job) -> Result:
    run = compiler.run_by_run(run_whole, job)
    return with_counts(conclude(job, run)[0], Count.saturated)


_run_seed = jax.jit(run_seed)
