"""The arguments of `train`, checked."""

import inspect
from typing import Any

import jax
from jax import Array

from mcjax.algorithms.protocol import Algorithm, check_traits
from mcjax.backend import limits, placement, sizes
from mcjax.backend.sizes import Sizes
from mcjax.core import checks, static, struct
from mcjax.envs import Env, check_settings
from mcjax.storage.identity import describe, describe_env
from mcjax.training.stop import Rule, StablePolicy

MAX_BATCH_SIZE, MAX_EPISODES = 2**30, 2**62


@struct
class Job:
    """All that decides the course of a run, however long it is."""

    seed: Array  # [2]
    env: Env
    algorithm: Algorithm[Any]
    stop: Rule | None
    batch_size: int | None = static()
    sizes: Sizes = static(sizes.NARROW)

    @property
    def num_pairs(self) -> int:
        return self.env.num_states * self.env.num_actions

    @property
    def sequential(self) -> bool:
        """Whether the sequential loop runs it. A `batch_size` asks for the batch loop."""
        return self.algorithm.traits.sequential and self.batch_size is None

    @property
    def merges(self) -> bool:
        """Whether its shares begin from `init`, so that any number can run at once."""
        return self.algorithm.traits.merges and self.batch_size is None and not self.sequential

    @property
    def lags(self) -> bool:
        """Whether its shares come in twos, and begin from what the run has learned."""
        judged_often = self.stop is not None and self.batch_size is not None  # after every update
        fits = placement.on_cpu() and self.num_pairs <= sizes.MOST_STAGED_PAIRS
        return self.algorithm.traits.lag is not None and fits and not (judged_often or self.merges)

    def described(self, env_lines: dict[str, str] | None = None) -> dict[str, str]:
        """In words, for a checkpoint to compare. The seed is left out."""
        lines = env_lines or describe_env(self.env)
        for name in ("algorithm", "stop", "batch_size"):
            lines = lines | describe(name, getattr(self, name))
        return lines | describe("jax_enable_x64", jax.config.read("jax_enable_x64"))


def make_job(
    seed: Array, env: Env, algorithm: Algorithm[Any], batch_size: int | None, stop: Rule | None
) -> Job:
    check_settings(env)
    limits.check_room_to_learn(env.num_states, env.num_actions)
    _check_part("algorithm", algorithm, Algorithm, "mcjax.OnPolicyControl()")
    algorithm.check_task(env)
    if stop is not None:
        _check_part("stop", stop, Rule, "mcjax.stop.StablePolicy()")
    for name, part in (("env", env), ("algorithm", algorithm), ("stop", stop)):
        checks.check_integers(name, part)
    check_traits(algorithm)
    if isinstance(stop, StablePolicy) and algorithm.traits.predicts:
        raise ValueError(
            "stop is StablePolicy, but in prediction the policy never changes: use "
            "mcjax.stop.StandardError or QChange."
        )
    if batch_size is not None:
        batch_size = checks.check_count("batch_size", batch_size, most=MAX_BATCH_SIZE)
    return Job(seed, env, algorithm, stop, batch_size)


def _check_part(name: str, part: object, kind: type, example: str) -> None:
    if not isinstance(part, kind):
        raise TypeError(
            f"{name} must be an instance of {kind.__name__}, such as {example}; got {part!r}."
        )
    if jax.tree_util.all_leaves([part]):
        raise TypeError(
            f"{type(part).__name__} is not a pytree: decorate the class with @mcjax.struct."
        )
    for path, leaf in jax.tree.leaves_with_path(part):
        field = getattr(path[0], "name", "")
        if name == "algorithm" and field == "traits":
            raise TypeError(
                "traits must be a class attribute and not a field: drop its annotation."
            )
        if inspect.isfunction(leaf):
            raise TypeError(
                f"{name}.{field} holds a function, which JAX cannot trace: declare that field with "
                "mcjax.static()."
            )
