"""What only JAX before 0.12.1 needs. On later versions nothing imports this file."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax._src import config
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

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


def can_fuse(jaxpr: Jaxpr) -> bool:
    return all(
        equation.primitive.name in _FUSIBLE
        and not _is_large_reduction(equation)
        and all(map(can_fuse, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def call_fused(function: Callable[..., list[Array]], *values: Array) -> list[Array]:
    """`function(*values)`, marked so that XLA compiles it whole."""
    # XLA aborts if it finds an argument of such a call unused. So an output reads them all, and a
    # barrier stops it from moving those that are constants into the call.
    values = jax.lax.optimization_barrier(values)
    marked = jax.jit(lambda *values: (function(*values), sum(map(_first_bit, values))))
    return set_xla_metadata(marked(*values), xla_cpu_small_call="true", inlineable="false")[0]


def _first_bit(value: Array) -> Array:
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return (value.ravel()[:1] != 0).sum()


def without_shardy() -> contextlib.AbstractContextManager[None]:
    """That partitioner fails on Philox."""
    return config.use_shardy_partitioner(False)
