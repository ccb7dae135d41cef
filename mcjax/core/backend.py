"""Everything that depends on the hardware or the compiler: sizes, limits and loop fusion."""

import contextlib
import contextvars
import functools
import importlib
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from mcjax.core import memory
from mcjax.core.pytree import is_key
from mcjax.core.settings import with_current_settings

T = TypeVar("T")

MAX_PAIRS = 2**26
MAX_STEP_SLOTS = 2**28
# The peak of a training run, with its tables' working copies.
BYTES_A_PAIR, _BYTES_A_STEP_SLOT = 480, 32

_STATE_BYTES = 2**26

# The least and the most steps in a share of a control run's stage. Stages hold several copies
# of the tables, so very large ones have none.
SHARE_STEPS, MOST_STAGED_PAIRS = (2**17, 2**20), 2**20

# At its highest level LLVM unrolls the loops over a few lanes, and then does not vectorise them.
_CPU_OPTIONS = {"xla_backend_optimization_level": 2, "xla_cpu_prefer_vector_width": 512}


class Sizes(NamedTuple):
    lanes: int  # the most episodes that run at once
    episodes_a_lane: int  # with fewer, lanes would mostly wait for the longest episode
    chunk_rows: int  # steps that each lane samples before they reach the tables
    part_steps: int  # steps in one thread's share of a prediction run
    group_runs: int  # the most runs of a sweep that one call takes on one device
    group_pairs: int  # and the most table entries that they may have between them


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def sizes() -> Sizes:
    # The accelerator sizes are a guess that no measurement backs yet.
    if on_cpu():
        return Sizes(128, 8, 1280, 2**22, 32, 2**16)
    return Sizes(2**13, 1, 512, 2**25, 32, 2**22)


def num_threads() -> int:
    if not on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Threads(ThreadPoolExecutor):
    """Threads that keep the caller's JAX settings, and wait for the arrays that they compute."""

    def submit(self, function: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        call = with_current_settings(lambda: jax.block_until_ready(function(*args, **options)))
        return super().submit(contextvars.copy_context().run, call)


def side_by_side(*tasks: Callable[[], Any]) -> list[Any]:
    with Threads(max(num_threads() - 1, 1)) as pool:
        others = [pool.submit(task) for task in tasks[1:]]
        return [tasks[0](), *(future.result() for future in others)]


def host_bytes(device_bytes: float) -> float:
    """What arrays of JAX take of the process's memory. An accelerator has its own."""
    return device_bytes if on_cpu() else 0


def check_room_to_learn(num_pairs: int) -> None:
    needed = host_bytes(num_pairs * BYTES_A_PAIR)
    memory.check_room(needed, f"Tables of {num_pairs:,} pairs", "Merge states in observe")


def check_table_size(num_states: int, num_actions: int) -> None:
    if (pairs := int(num_states) * int(num_actions)) > MAX_PAIRS:
        raise ValueError(
            f"num_states x num_actions is {pairs:,}, above the limit of {MAX_PAIRS:,}; the tables "
            f"would need about {pairs * BYTES_A_PAIR / 1e9:,.0f} GB of memory. Merge states in "
            "observe."
        )


def check_buffer_size(step_slots: int, remedy: str) -> None:
    if step_slots > MAX_STEP_SLOTS:
        raise ValueError(
            f"These episodes need room for {step_slots:,} steps at once, above the limit of "
            f"{MAX_STEP_SLOTS:,}: about {step_slots * _BYTES_A_STEP_SLOT / 1e9:,.0f} GB of memory. "
            f"{remedy}."
        )
    memory.check_room(host_bytes(step_slots * _BYTES_A_STEP_SLOT), "These episodes", remedy)


def states_that_fit(one_state: Any) -> int:
    """How many environment states like this one a buffer may hold."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one_state))
    return max(_STATE_BYTES // max(size, 1), 1)


def check_room_for_states(buffers: float, remedy: str) -> None:
    """For so many `buffers` full of states. Following their tails makes three copies."""
    memory.check_room(host_bytes(3 * buffers * _STATE_BYTES), "The states at the cuts", remedy)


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


def once(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, which XLA would otherwise work out anew for each use of its results."""
    # jax 0.10 drops barriers before it decides that.
    return jax.lax.optimization_barrier(fused(function, *args))


def needs_marks() -> bool:
    return on_cpu() and jax.__version_info__ < (0, 12)


def partitioner() -> contextlib.AbstractContextManager[Any]:
    """The context for code on several devices. Before jax 0.12.1, Shardy fails on Philox."""
    if jax.__version_info__ >= (0, 12, 1) or jax.local_device_count() == 1:
        return contextlib.nullcontext()
    return importlib.import_module("jax._src.config").use_shardy_partitioner(False)


def tuned_jit(function: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit` for a long loop that the host calls. It cannot be called while tracing."""

    @functools.cache
    def compiled() -> Callable[..., T]:
        return jax.jit(function, compiler_options=_CPU_OPTIONS if on_cpu() else None)

    return functools.wraps(function)(lambda *args: compiled()(*args))


def _call_traced(function: Callable[..., T], args: Any, *, fuse: bool) -> T:
    # Tracing first turns the values that `function` uses, and no others, into arguments.
    closed, shapes = jax.make_jaxpr(functools.partial(function, *args), return_shape=True)()

    def call(*values: Any) -> tuple[Any, Any]:
        return jax.core.eval_jaxpr(closed.jaxpr, values), None

    def call_fused(*values: Any) -> tuple[Any, Any]:
        # XLA aborts if it finds an argument of such a call unused. So an output reads them all,
        # and a barrier stops it from moving those that are constants into the call.
        values = jax.lax.optimization_barrier(values)
        marked = jax.jit(lambda *values: (call(*values)[0], sum(map(_first_bit, values))))
        return set_xla_metadata(marked(*values), xla_cpu_small_call="true", inlineable="false")

    chosen = call_fused if fuse and _can_fuse(closed.jaxpr) else call
    return jax.tree.unflatten(
        jax.tree.structure(shapes), sequential_vmap(chosen)(*closed.consts)[0]
    )


def _first_bit(value: jax.Array) -> jax.Array:
    if is_key(value):
        value = jax.random.key_data(value)
    return (value.ravel()[:1] != 0).sum()


# What XLA can emit inside a fused call; a user's step function may hold anything else.
_FUSIBLE = frozenset(
    """
    abs add and argmax argmin bitcast_convert_type broadcast_in_dim ceil clamp clz concatenate cond
    convert_element_type copy cos cumsum custom_jvp_call custom_vmap_call div dynamic_slice
    dynamic_update_slice eq erf erf_inv exp exp2 expm1 floor gather ge gt integer_pow iota is_finite
    jit le log log1p logistic lt max min mul mulhi ne neg nextafter not optimization_barrier or pad
    population_count pow random_bits random_fold_in random_split random_unwrap random_wrap
    reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rev round rsqrt scan select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt square squeeze
    stack stop_gradient sub tanh transpose unstack while xla_metadata_value xor
    """.split()  # noqa: SIM905
)

# From 2^12 numbers on, XLA hands these to a library that a fused call cannot reach.
_REDUCTIONS, _LARGEST_REDUCTION = ("cumsum", "reduce_max", "reduce_min", "reduce_sum"), 2**11


def _is_large_reduction(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _REDUCTIONS:
        return False
    operand: Any = equation.invars[0].aval
    return operand.size > _LARGEST_REDUCTION and operand.dtype != "int32"


def _can_fuse(jaxpr: Jaxpr) -> bool:
    return all(
        equation.primitive.name in _FUSIBLE
        and not _is_large_reduction(equation)
        and all(map(_can_fuse, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
