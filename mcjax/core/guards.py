"""JAX's checks for debugging are meant for the user's code, so the library's own runs without them.

It marks unknown values with NaN, broadcasts, mixes types and moves arrays to the device.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from mcjax.core import checks

_OFF: dict[Any, Any] = {
    jax.debug_nans: False,
    jax.debug_infs: False,
    jax.numpy_rank_promotion: "allow",
    jax.numpy_dtype_promotion: "standard",
}
_TRANSFER_GUARDS = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_device,
    jax.transfer_guard_device_to_host,
)

_lifted: contextvars.ContextVar[tuple[tuple[Any, Any], ...]] = contextvars.ContextVar(
    "lifted", default=()
)


def unguarded[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function`, run with these checks lifted, and outside the caller's mesh."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        on = [(option, option.value) for option, off in _OFF.items() if option.value != off]
        with contextlib.ExitStack() as stack:
            stack.callback(_lifted.reset, _lifted.set((*_lifted.get(), *on)))
            for option, _ in on:
                stack.enter_context(option(_OFF[option]))
            for guard in _TRANSFER_GUARDS:
                if guard.value not in (None, "allow"):
                    stack.enter_context(guard("allow"))
            if not jax.sharding.get_abstract_mesh().empty and not checks.is_tracing():
                stack.enter_context(jax.set_mesh(None))
            return function(*args, **options)

    return call


def lifted() -> list[Any]:
    """The checks that the caller has on."""
    return [option for option, _ in _lifted.get()]


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """The checks that the caller asked for, while the caller's own code is traced or run."""
    with contextlib.ExitStack() as stack:
        for option, value in _lifted.get():
            stack.enter_context(option(value))
        yield
