"""`sweep`: train on a grid of settings, with several seeds for each."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.algorithms.protocol import Algorithm
from mcjax.backend import placement, sizes
from mcjax.core import checks, unguarded
from mcjax.core.schedules import check_functions
from mcjax.envs import Env
from mcjax.sampling.lanes import run_seed
from mcjax.storage.checkpoint import Checkpoint, locked
from mcjax.storage.files import PathLike, file_at
from mcjax.storage.identity import describe, describe_env
from mcjax.sweeps import devices
from mcjax.sweeps.curves import Judge, affordable_points, choose_points
from mcjax.sweeps.families import Family, blame, build_families
from mcjax.sweeps.grid import Axes, read_grid, setting_at, show
from mcjax.sweeps.groups import Runner
from mcjax.sweeps.labelled import Sweep
from mcjax.sweeps.ledger import Ledger, own_file, read_saved
from mcjax.training.job import MAX_EPISODES, Job, make_job
from mcjax.training.stop import Rule
from mcjax.training.supervisor import supervise

MAX_SEEDS = 2**20
_KEYS_A_CALL = 1024


@unguarded
def sweep(
    key: Array,
    build: Callable[..., tuple[Env, Algorithm]],
    grid: Mapping[str, Any],
    *,
    num_seeds: int,
    num_episodes: int,
    batch_size: int | None = None,
    stop: Rule | None = None,
    points: int | Sequence[int] | None = None,
    spacing: str = "log",
    exact: bool = True,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
) -> Sweep:
    """`train` for every setting of `grid` and every seed, on all cores, devices and processes.

    Args:
        key: a JAX random key. Seed i has the key `jax.random.fold_in(key, i)` in every setting.
        build: takes one value of each axis, by name, and returns `(env, algorithm)`. Settings that
            differ only in numbers share one compilation.
        grid: for each axis a list of values, or a dict from labels to values.
        num_seeds: runs a setting.
        num_episodes: episodes a run. `batch_size` and `stop` are also those of `train`.
        points: how many points a learning curve has, or their counts of episodes. By default 20, or
            fewer for short runs on large tables. At n episodes a curve shows what `train` gives
            with `num_episodes=n`.
        spacing: `"log"`, over the last factor of 1,000, or `"even"`.
        exact: whether to measure the curves that need the task's tables.
        progress: whether to show a bar. By default long sweeps do, in terminals and notebooks.
        checkpoint: a file to save the runs to every few seconds. The same call resumes from it,
            and one with more seeds or episodes extends it.

    Returns:
        A `Sweep`: the fields of `Result` with leading axes `[*grid, seed]`.

    Every setting is checked before any run starts. Ctrl-C raises `Interrupted`, whose `result`
    holds the work so far.
    """
    began = time.perf_counter()
    checks.check_key(key)
    if checks.is_tracing(key):
        raise TypeError("sweep runs on the host: call it outside jit and vmap, or map over train.")
    num_seeds = checks.check_count("num_seeds", num_seeds, most=MAX_SEEDS)
    num_episodes = checks.check_count("num_episodes", num_episodes, most=MAX_EPISODES)
    axes, settings = read_grid(grid, build)

    def make(env: Env, algorithm: Algorithm) -> Job:
        check_functions(algorithm, num_episodes)
        return make_job(jnp.zeros(2, jnp.uint32), env, algorithm, batch_size, stop)

    families = build_families(axes, settings, build, make)
    if points is None:
        scored = [family.jobs[0].env for family in families if exact]
        points = affordable_points(scored, num_episodes)
    episodes = choose_points(points, spacing, num_episodes)

    file, saved, identity = None, [], {}
    if checkpoint is not None or jax.process_count() > 1:
        identity = _identity(key, axes, families, exact)
    with contextlib.ExitStack() as held:
        if jax.process_count() == 1:
            fills = all(_fills_accelerator(family, num_seeds) for family in families)
            held.enter_context(placement.placed(key, fills_accelerator=fills))
        with devices.failing_together():
            if checkpoint is not None:
                path = file_at("checkpoint", checkpoint)
                file = Checkpoint(own_file(path), identity)
                held.enter_context(locked(file.path))
                if saved := read_saved(file, path, num_seeds, num_episodes):
                    earlier = saved[0].result.episodes
                    episodes = np.append(earlier, episodes[episodes > earlier[-1]])
                file.prepare()
        devices.check_all_agree(repr((identity, num_seeds, episodes.tolist())))

        keys, seeds = _keys(key, num_seeds)
        judges: dict[int, Judge] | None = {} if exact else None
        runners = [Runner(family, _names(axes, family), seeds, judges) for family in families]
        ledger = Ledger(axes, keys, runners, episodes, resumable=file is not None, began=began)
        while file and saved:
            ledger.adopt(file, saved.pop())
        supervise(ledger, file, progress)
    ledger.share()
    return ledger.result()


def _fills_accelerator(family: Family, num_seeds: int) -> bool:
    enough = len(family.jobs) * num_seeds >= sizes.ACCELERATED_RUNS
    return enough and not family.jobs[0].algorithm.traits.sequential


def _names(axes: Axes, family: Family) -> list[str]:
    return [show(setting_at(axes, index)) for index in family.settings]


def _identity(key: Array, axes: Axes, families: list[Family], exact: bool) -> dict[str, str]:
    lines = {"the call": "sweep", "the grid": repr(axes), "exact": repr(bool(exact))}
    tasks: dict[int, dict[str, str]] = {}
    for family in families:
        for setting, job in zip(_names(axes, family), family.jobs, strict=True):
            if id(job.env) not in tasks:
                with blame(setting):
                    tasks[id(job.env)] = describe_env(job.env)
            described = job.described(tasks[id(job.env)])
            lines |= {f"with {setting}, {name}": line for name, line in described.items()}
    return lines | describe("key", key)


def _keys(key: Array, num_seeds: int) -> tuple[Array, np.ndarray]:
    """The key `[seed]` of each run, and the words `[seed, 2]` that `train` draws from it."""
    firsts = range(0, num_seeds, _KEYS_A_CALL)
    words, seeds = zip(*(_some_keys(key, first) for first in firsts), strict=True)
    keys = jax.device_put(np.concatenate(words)[:num_seeds])
    impl = jax.random.key_impl(key)
    return jax.random.wrap_key_data(keys, impl=impl), np.concatenate(seeds)[:num_seeds]


@jax.jit
def _some_keys(key: Array, first: int) -> tuple[Array, Array]:
    def one(seed: Array) -> tuple[Array, Array]:
        own = jax.random.fold_in(key, seed)
        return jax.random.key_data(own), run_seed(own)

    # In turn, since some kinds of key draw other bits under vmap.
    return jax.lax.map(one, first + jnp.arange(_KEYS_A_CALL))
