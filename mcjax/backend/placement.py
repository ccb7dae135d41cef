"""Which device does the work.

An accelerator gains only from many episodes at once, so other work goes to the host's CPU.
"""

import contextlib
import functools
from collections.abc import Callable

import jax


def platform() -> str:
    """That of the device which JAX would use now."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def on_cpu() -> bool:
    return platform() == "cpu"


def devices() -> list[jax.Device]:
    """This process's devices of that kind."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=getattr(chosen, "platform", chosen))


def placed(arguments: object, *, fills_accelerator: bool) -> contextlib.AbstractContextManager:
    """The context for an eager call. A device that the user has chosen always wins."""
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    if jax.default_backend() == "cpu" or any(isinstance(x, jax.core.Tracer) for x in arrays):
        return contextlib.nullcontext()
    if committed := {device for x in arrays if x.committed for device in x.devices()}:
        return (
            jax.default_device(committed.pop()) if len(committed) == 1 else contextlib.nullcontext()
        )
    has_cpu = "cpu" in (jax.config.jax_platforms or "cpu")
    if fills_accelerator or not has_cpu or jax.default_device.value is not None:
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def on_host[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function`, whose work never fills an accelerator."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        with placed((args, list(options.values())), fills_accelerator=False):
            return function(*args, **options)

    return call
