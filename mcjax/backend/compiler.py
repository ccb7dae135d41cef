"""Getting XLA to compile loops well, and soon."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.custom_batching import sequential_vmap

from mcjax.backend import threads
from mcjax.backend.sizes import on_cpu

if jax.__version_info__ < (0, 12, 1):
    from mcjax.backend import older

P = ParamSpec("P")
T = TypeVar("T")

# At its highest level LLVM unrolls the loops over a few lanes, and then does not vectorise them.
_TUNED = {"xla_backend_optimization_level": 2, "xla_cpu_prefer_vector_width": 512}
_QUICK = {"xla_backend_optimization_level": 0}

# Up to this size of array, optimising one pass costs more than it saves.
_SMALL_ARRAY = 2**14

_COMPILED: collections.deque[object] = collections.deque(maxlen=64)


def tuned_jit(function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit` for a long loop that the host calls. It cannot be called while tracing."""
    compiled = functools.cache(lambda: _jit(function, _TUNED))
    return functools.wraps(function)(lambda *args, **options: compiled()(*args, **options))


def quick_jit(function: Callable[P, T]) -> Callable[P, T]:
    """`tuned_jit` for one pass over the arguments. Its last bits may differ from that one's."""
    compiled = functools.cache(lambda small: _jit(function, _QUICK if small else _TUNED))

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        sizes = (getattr(leaf, "size", 1) for leaf in jax.tree.leaves(args))
        return compiled(max(sizes) <= _SMALL_ARRAY)(*args, **options)

    return call


def _jit(function: Callable[P, T], options: dict[str, int]) -> Callable[P, T]:
    return jax.jit(function, compiler_options=options if on_cpu() else None)


@contextlib.contextmanager
def meanwhile(function: Callable[..., object], *args: object) -> Iterator[None]:
    """Have another core compile `function`, which will be called on such `args` after the block."""
    leaves, structure = jax.tree.flatten(args)
    kind = function, structure, *map(jax.typeof, leaves)
    with threads.Threads(1) as pool:
        if kind not in _COMPILED:
            _COMPILED.append(kind)
            pool.submit(function, *args)
        yield


def run_by_run(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, such that on CPU `vmap` runs its cases one after another.

    A mapped loop of varying length copies its whole state at every step, and waits for its
    slowest case. `function` may close over traced values.
    """
    return _call_traced(function, args, fuse=False) if on_cpu() else function(*args)


def map_runs(function: Callable[[Any], T], cases: Any) -> T:
    """`function` over the leading axis of `cases`: in turn on CPU, and otherwise all at once."""
    return jax.lax.map(function, cases) if on_cpu() else jax.vmap(function)(cases)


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
    if jax.__version_info__ >= (0, 12, 1) or jax.local_device_count() == 1:
        return contextlib.nullcontext()
    return older.without_shardy()


def _call_traced(function: Callable[..., T], args: tuple[object, ...], *, fuse: bool) -> T:
    # Tracing first turns the values that `function` uses, and no others, into arguments.
    closed, shapes = jax.make_jaxpr(functools.partial(function, *args), return_shape=True)()

    def call(*values: Array) -> list[Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, values)

    if fuse and older.can_fuse(closed.jaxpr):
        call = functools.partial(older.call_fused, call)
    return jax.tree.unflatten(jax.tree.structure(shapes), sequential_vmap(call)(*closed.consts))
