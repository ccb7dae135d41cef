"""Carrying JAX's settings, which belong to a thread, into another thread."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import jax

# JAX has no public way to list the settings that a thread has made.
from jax._src import config, mesh

T = TypeVar("T")


def with_current_settings(function: Callable[[], T]) -> Callable[[], T]:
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
