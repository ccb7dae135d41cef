"""Numbers that change with the count of episodes so far.

These schedules are pytrees, so their parameters can be mapped over and changed without compiling
again. Any other function of the count, such as an optax schedule, works too, but each new function
compiles again.
"""

from collections.abc import Callable
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.core import checks
from mcjax.core.counts import Count
from mcjax.core.pytree import struct

__all__ = ["Exponential", "Linear", "Power"]

Schedule = ArrayLike | Callable[[Array], ArrayLike]


@struct
class Linear:
    """From `start` to `end` in a straight line over `episodes` episodes, then `end`."""

    start: float
    end: float
    episodes: float

    def __post_init__(self) -> None:
        _check(self, fractions=("start", "end"), positive=("episodes",))

    def __call__(self, count: Array) -> Array:
        done = jnp.minimum(count / self.episodes, 1)
        return (1 - done) * self.start + done * self.end


@struct
class Exponential:
    """`max(floor, start * 0.5 ** (n / half_life))` after n episodes."""

    start: float
    half_life: float
    floor: float = 0.0

    def __post_init__(self) -> None:
        _check(self, fractions=("start", "floor"), positive=("half_life",))

    def __call__(self, count: Array) -> Array:
        return jnp.maximum(self.floor, self.start * 0.5 ** (count / self.half_life))


@struct
class Power:
    """`max(floor, start * (1 + n / scale) ** -power)` after n episodes."""

    start: float = 1.0
    scale: float = 1.0
    power: float = 0.5
    floor: float = 0.0

    def __post_init__(self) -> None:
        _check(self, fractions=("start", "floor"), positive=("scale", "power"))

    def __call__(self, count: Array) -> Array:
        return jnp.maximum(self.floor, self.start * (1 + count / self.scale) ** -self.power)


def _check(schedule: object, fractions: tuple[str, ...], positive: tuple[str, ...]) -> None:
    for name in fractions:
        checks.check_fraction(name, getattr(schedule, name))
    for name in positive:
        value = checks.as_array(name, getattr(schedule, name))
        checks.check_entries(name, value, ~(value > 0), "give a number above 0")


def as_schedule(name: str, value: Any) -> Any:
    """Check a number in [0, 1] or a schedule, and return it as a pytree."""
    if not callable(value):
        checks.check_fraction(name, value)
        return value if checks.is_traced(value) else float(value)
    return jax.tree_util.Partial(value) if jax.tree_util.all_leaves([value]) else value


def check_functions(algorithm: object, num_episodes: int) -> None:
    """Try the schedules that are plain functions, whose parameters cannot be checked."""
    for name in ("epsilon", "step_size"):
        if isinstance(schedule := getattr(algorithm, name, None), jax.tree_util.Partial):
            for count in (0, num_episodes // 2, num_episodes - 1):
                if jnp.isnan(value_at(schedule, Count.of(count))):
                    raise ValueError(f"{name} is outside [0, 1] after {count:,} episodes.")


@overload
def value_at(schedule: Schedule, episodes: Count) -> Array: ...
@overload
def value_at(schedule: None, episodes: Count) -> None: ...
def value_at(schedule: Schedule | None, episodes: Count) -> Array | None:
    """The schedule's value. Outside [0, 1] it is NaN, which training reports."""
    if schedule is None:
        return None
    value = schedule(episodes.approximate()) if callable(schedule) else schedule
    value = jnp.asarray(value, float)
    slack = 1e-6  # for a schedule that rounds past its end
    return jnp.where((value >= -slack) & (value <= 1 + slack), jnp.clip(value, 0, 1), jnp.nan)
