"""Getting XLA to compile loops well, and soon."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.custom_batching import sequential_vmap

from mcjax.backend import batching, placement, threads
from mcjax.backend.placement import on_cpu

if jax.__version_info__ < (0, 12, 1):
    from mcjax.backend import older

P = ParamSpec("P")
T = TypeVar("T")
_Options = tuple[tuple[str, int], ...]

# At its highest level LLVM unrolls the loops over a few lanes, and then does not vectorise them.
_TUNED = ("xla_backend_optimization_level", 2), ("xla_cpu_prefer_vector_width", 512)
_QUICK = (("xla_backend_optimization_level", 0),)

# Up to this size of array, optimising one pass costs more than it saves.
_SMALL_ARRAY = 2**14

_COMPILED: collections.deque[object] = collections.deque(maxlen=64)


def tuned_jit(function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit` for a long loop that the host calls. It cannot be called while tracing."""
    return _jit(function, lambda args: _TUNED)


def quick_jit(function: Callable[P, T]) -> Callable[P, T]:
    """`tuned_jit` for one pass over the arguments. Its last bits may differ from that one's."""

    def choose(args: object) -> _Options:
        sizes = (getattr(leaf, "size", 1) for leaf in jax.tree.leaves(args))
        return _QUICK if max(sizes) <= _SMALL_ARRAY else _TUNED

    return _jit(function, choose)


def _jit(function: Callable[P, T], choose: Callable[[object], _Options]) -> Callable[P, T]:
    compiled = functools.cache(lambda chosen: jax.jit(function, compiler_options=dict(chosen)))

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        return compiled(choose(args) if on_cpu() else ())(*args, **options)

    return call


@contextlib.contextmanager
def meanwhile(function: Callable[..., object], *args: object) -> Iterator[Callable[[], None]]:
    """Have another core compile `function`, which will be called on such `args` after the block.

    It yields a check that raises the error of that attempt, if there has been one by then.
    """
    leaves, structure = jax.tree.flatten(args)
    kind = function, on_cpu(), structure, *map(jax.typeof, leaves)

    def attempt() -> None:
        function(*args)
        _COMPILED.append(kind)

    with threads.Threads(1) as pool:
        future = None if kind in _COMPILED else pool.submit(attempt)
        yield lambda: future.result() if future and future.done() else None


def run_by_run(function: Callable[..., T], *args: Any, at_once: int | None = None) -> T:
    """`function(*args)`, such that on CPU `vmap` runs its cases one after another.

    An accelerator takes `at_once` of them, or all. `function` may close over traced values.
    """
    if at_once is None and not on_cpu():
        return function(*args)
    return _call_traced(function, args, fuse=False, at_once=at_once or 1)


def unrolled(steps: int) -> int:
    """`unroll` for a scan. An accelerator launches kernels for each turn, and fuses within one."""
    return 1 if on_cpu() else steps


def apart(value: T) -> T:
    """Keep the loops that make and read `value` apart on CPU. An accelerator gains by fusing."""
    return jax.lax.optimization_barrier(value) if on_cpu() else value


def fused(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, with its loops compiled whole on CPU.

    Newer XLA does this by itself. Before jax 0.12 it dispatches each operation of each iteration,
    which is several times slower on few lanes, unless the call is marked.
    """
    return _call_traced(function, args, fuse=True) if needs_marks() else function(*args)


def materialized(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, which XLA would otherwise work out anew for each use of its results."""
    # jax 0.10 drops barriers before it decides that.
    return jax.lax.optimization_barrier(fused(function, *args))


def needs_marks() -> bool:
    return on_cpu() and jax.__version_info__ < (0, 12)


def partitioner() -> contextlib.AbstractContextManager[None]:
    """The context for code on several devices."""
    if jax.__version_info__ >= (0, 12, 1) or len(placement.devices()) == 1:
        return contextlib.nullcontext()
    return older.without_shardy()


def _call_traced(
    function: Callable[..., T], args: tuple[object, ...], *, fuse: bool, at_once: int = 1
) -> T:
    # Tracing first turns the values that `function` uses, and no others, into arguments.
    closed, shapes = jax.make_jaxpr(functools.partial(function, *args), return_shape=True)()

    def call(*values: Array) -> list[Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, values)

    if fuse and older.can_fuse(closed.jaxpr):
        call = functools.partial(older.call_fused, call)
    mappable = sequential_vmap(call) if on_cpu() else batching.in_groups(call, at_once)
    return jax.tree.unflatten(jax.tree.structure(shapes), mappable(*closed.consts))
