"""Getting XLA to compile loops well, and soon."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator

import jax

from mcjax.backend import threads
from mcjax.backend.placement import on_cpu

_Options = tuple[tuple[str, int], ...]

# At its highest level LLVM unrolls the loops over a few lanes, and then does not vectorise them.
_TUNED = ("xla_backend_optimization_level", 2), ("xla_cpu_prefer_vector_width", 512)
_QUICK = (("xla_backend_optimization_level", 0),)

# Up to this size of array, optimising one pass costs more than it saves.
_SMALL_ARRAY = 2**14

_COMPILED: collections.deque[object] = collections.deque(maxlen=64)


def tuned_jit[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit` for a long loop that the host calls. It cannot be called while tracing."""
    return _jit(function, lambda args: _TUNED)


def quick_jit[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`tuned_jit` for one pass over the arguments. Its last bits may differ from that one's."""

    def choose(args: object) -> _Options:
        sizes = (getattr(leaf, "size", 1) for leaf in jax.tree.leaves(args))
        return _QUICK if max(sizes) <= _SMALL_ARRAY else _TUNED

    return _jit(function, choose)


def _jit[**P, T](function: Callable[P, T], choose: Callable[[object], _Options]) -> Callable[P, T]:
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


def unrolled(steps: int) -> int:
    """`unroll` for a scan. An accelerator launches kernels for each turn, and fuses within one."""
    return 1 if on_cpu() else steps


def apart[T](value: T) -> T:
    """Have the CPU work `value` out once, in a loop of its own. An accelerator gains by fusing."""
    return jax.lax.optimization_barrier(value) if on_cpu() else value


def after(words: jax.Array, index: jax.Array) -> jax.Array:
    """`index`, in a form that seems to need the `words`, which are never negative.

    XLA compiles no loop whole for a CPU if it could read two large tables at the same time.
    """
    return index + (words < 0) if on_cpu() else index
