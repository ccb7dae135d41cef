"""Loops and branches that suit the device, and many runs at once.

Under `vmap`, a branch whose condition differs between runs takes both ways, and such a loop copies
its whole state at each turn. So a CPU takes the runs in turn, and on an accelerator they agree.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from mcjax.backend.placement import on_cpu


def map_runs[T](function: Callable[[Any], T], cases: Any) -> T:
    """`function` over the leading axis of `cases`: in turn on CPU, and otherwise all at once."""
    return lax.map(function, cases) if on_cpu() else jax.vmap(function)(cases)


def in_any_run(flag: Array) -> Array:
    """`flag` `[]`, or whether it holds in any of the runs that are side by side."""
    return flag if on_cpu() else _in_any_case(flag)


def seldom[T](condition: Array, compute: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`lax.cond`, such that runs side by side skip `compute` when none of them needs it."""

    def for_some() -> T:
        return jax.tree.map(lambda *both: jnp.where(condition, *both), compute(), otherwise())

    return lax.cond(in_any_run(condition), compute if on_cpu() else for_some, otherwise)


def only_if[T](condition: ArrayLike, change: Callable[[T], T], tables: T) -> T:
    """`change(tables)` if `condition` holds, and else `tables`. Unlike `lax.cond`, no copy."""
    if isinstance(condition, bool | np.bool):
        return change(tables) if condition else tables
    once = lambda loop: (False, change(loop[1]))  # noqa: E731
    return lax.while_loop(lambda loop: loop[0], once, (condition, tables))[1]


def skippable[T](needed: ArrayLike, change: Callable[[T], T], tables: T) -> T:
    """`change(tables)`, which a CPU skips unless `needed`. An accelerator would wait to choose."""
    return only_if(needed, change, tables) if on_cpu() else change(tables)


def seldom_changed[T](condition: Array, change: Callable[[T], T], tables: T) -> T:
    """`seldom` for a change to large `tables`, which a CPU then does not copy."""
    if on_cpu():
        return only_if(condition, change, tables)
    return seldom(condition, lambda: change(tables), lambda: tables)


@custom_vmap
def _in_any_case(flag: Array) -> Array:
    return flag


@_in_any_case.def_vmap
def _over_cases(size: int, is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_case(flags.any(0) if is_mapped[0] else flags), False


def run_by_run[T](function: Callable[..., T], *args: Any, at_once: int | None = None) -> T:
    """`function(*args)`, such that on CPU `vmap` runs its cases one after another.

    An accelerator takes `at_once` of them, or all. `function` may close over traced values.
    """
    if at_once is None and not on_cpu():
        return function(*args)
    # Tracing first turns the values that `function` uses, and no others, into arguments.
    closed, shapes = jax.make_jaxpr(functools.partial(function, *args), return_shape=True)()

    @custom_vmap
    def call(*values: Array) -> list[Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, values)

    @call.def_vmap
    def over_cases(count: int, is_mapped: list[bool], *values: Array) -> tuple[Any, Any]:
        def one(own: list[Array | None]) -> list[Array]:
            return inner(*(y if x is None else x for x, y in zip(own, values, strict=True)))

        cases = [x if mapped else None for x, mapped in zip(values, is_mapped, strict=True)]
        inner, size = (call, None) if on_cpu() else (call.fun, at_once)
        found = lax.map(one, cases, batch_size=size)
        return found, [True] * len(found)

    return jax.tree.unflatten(jax.tree.structure(shapes), call(*closed.consts))
