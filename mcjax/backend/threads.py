"""Threads, which XLA needs to use several cores for loops."""

import contextlib
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

# JAX has no public way to list the settings that a thread has made.
from jax._src import config, mesh

from mcjax.backend.placement import on_cpu


def num_threads() -> int:
    if not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Threads(ThreadPoolExecutor):
    """Threads that keep the caller's JAX settings, and wait for the arrays that they compute."""

    def submit[T](self, function: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        call = _with_current_settings(lambda: jax.block_until_ready(function(*args, **options)))
        return super().submit(contextvars.copy_context().run, call)


def in_parallel(*tasks: Callable[[], Any]) -> list[Any]:
    with Threads(max(num_threads() - 1, 1)) as pool:
        others = [pool.submit(task) for task in tasks[1:]]
        return [tasks[0](), *(future.result() for future in others)]


def _with_current_settings[T](function: Callable[[], T]) -> Callable[[], T]:
    """`function`, such that any thread calls it under the settings that this one has now."""
    options = [
        (option, value)
        for option in list(config.config_states.values())
        if (value := option.get_local()) is not config.config_ext.unset
    ]
    devices, axes = mesh.get_concrete_mesh(), jax.sharding.get_abstract_mesh()

    def call() -> T:
        with contextlib.ExitStack() as stack:
            for option, value in options:
                stack.enter_context(option(value))
            if not devices.empty:
                stack.enter_context(jax.set_mesh(devices))
            if not axes.empty:
                stack.enter_context(jax.sharding.use_abstract_mesh(axes))
            return function()

    return call
