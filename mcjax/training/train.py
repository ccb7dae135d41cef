"""`train`: run an algorithm on an environment."""

import time

import jax
from jax import Array

from mcjax.algorithms.base import Algorithm, MonteCarlo
from mcjax.algorithms.off_policy_prediction import OffPolicyPrediction
from mcjax.algorithms.prediction import Prediction
from mcjax.core import backend, checks
from mcjax.core.counts import Count
from mcjax.core.pytree import replace
from mcjax.envs.base import Env, check_settings
from mcjax.sampling.lanes import run_seed
from mcjax.training import drivers
from mcjax.training.diagnosis import diagnose
from mcjax.training.progress import progress_bar
from mcjax.training.result import Result, conclude, with_counts
from mcjax.training.rounds import Job
from mcjax.training.stop import Rule, StablePolicy

MAX_BATCH_SIZE = 2**30


def train(
    key: Array,
    env: Env,
    algorithm: Algorithm,
    *,
    num_episodes: int,
    batch_size: int | None = None,
    stop: Rule | None = None,
    progress: bool | None = None,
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

    It also works inside `jit` and `vmap`. There it cannot raise an error for what happens during
    the run: the result has `fault` set and NaN estimates. Its counts are then int32, held at
    2^31 - 1; the exact ones stay in `.state`.
    """
    began = time.perf_counter()
    job = make_job(key, env, algorithm, num_episodes, batch_size, stop)
    if checks.is_tracing(job):
        if progress:
            raise ValueError("progress cannot be shown inside jit or vmap: leave it out.")
        return _train_traced(job)

    run = drivers.start(job)
    with progress_bar(int(num_episodes), progress) as bar:
        for run in drivers.run_in_slices(job, run):  # noqa: B020
            bar.update(int(run.totals.episodes.exact()) - bar.n)
    result, fault = _conclude(job, run)
    fault.raise_if_any()
    result = replace(with_counts(result, Count.exact), history=result.history.trimmed())
    return replace(
        result,
        diagnosis=diagnose(env, algorithm, result, run.entered),
        seconds=time.perf_counter() - began,
    )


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
    backend.check_table_size(env.num_states, env.num_actions)
    _check_part("algorithm", algorithm, Algorithm, "mcjax.OnPolicyControl()")
    if isinstance(algorithm, MonteCarlo):
        algorithm.check(env)
    if stop is not None:
        _check_part("stop", stop, Rule, "mcjax.stop.StablePolicy()")
    if isinstance(stop, StablePolicy) and isinstance(algorithm, Prediction | OffPolicyPrediction):
        raise ValueError(
            "stop is StablePolicy, but in prediction the policy never changes: use "
            "mcjax.stop.StandardError or QChange."
        )
    budget = Count.of(checks.check_count("num_episodes", num_episodes, most=2**62))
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
    run = backend.run_by_run(drivers.run_whole, job)
    return with_counts(conclude(job, run)[0], Count.saturated)


_run_seed = jax.jit(run_seed)
_conclude = jax.jit(conclude)
