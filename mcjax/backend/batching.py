"""Loops and branches for many runs at once.

Under `vmap`, a branch whose condition differs between runs takes both ways, and such a loop copies
its whole state at each turn. So a CPU takes the runs in turn, and on an accelerator they agree.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from mcjax.backend.placement import on_cpu

T = TypeVar("T")


def map_runs(function: Callable[[Any], T], cases: Any) -> T:
    """`function` over the leading axis of `cases`: in turn on CPU, and otherwise all at once."""
    return lax.map(function, cases) if on_cpu() else jax.vmap(function)(cases)


def in_any_run(flag: Array) -> Array:
    """`flag` `[]`, or whether it holds in any of the runs that are side by side."""
    return flag if on_cpu() else _in_any_case(flag)


def seldom(condition: Array, compute: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`lax.cond`, such that runs side by side skip `compute` when none of them needs it."""

    def for_some() -> T:
        return jax.tree.map(lambda *both: jnp.where(condition, *both), compute(), otherwise())

    return lax.cond(in_any_run(condition), compute if on_cpu() else for_some, otherwise)


@custom_vmap
def _in_any_case(flag: Array) -> Array:
    return flag


@_in_any_case.def_vmap
def _over_cases(size: int, is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_case(flags.any(0) if is_mapped[0] else flags), False


def in_groups(function: Callable[..., list[Array]], size: int) -> Callable[..., list[Array]]:
    """`function`, such that `vmap` takes at most `size` of its cases at once."""
    grouped = custom_vmap(function)

    @grouped.def_vmap
    def over_cases(count: int, is_mapped: list[bool], *values: Array) -> tuple[Any, Any]:
        def one(own: list[Array | None]) -> list[Array]:
            return function(*(y if x is None else x for x, y in zip(own, values, strict=True)))

        cases = [x if mapped else None for x, mapped in zip(values, is_mapped, strict=True)]
        found = lax.map(one, cases, batch_size=size)
        return found, [True] * len(found)

    return grouped
