"""Checks of arguments and of optional packages. They pass over values that are being traced."""

import importlib
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcjax.core.pytree import is_key

# Wide enough for a long row of float32 probabilities, narrow enough to catch (.33, .33, .33).
ROW_SUM_TOLERANCE = 1e-4


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, whose value is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_tracing(*trees: Any) -> bool:
    """Whether a computation on `trees` would be traced; inside `jit` even constants are."""
    return is_traced(trees) or is_traced(jax.lax.neg(np.int32(0)))


def as_array(name: str, value: Any) -> Any:
    """A NumPy array of the numbers in `value`, or a JAX array if they are traced."""
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError:
        raise ValueError(f"{name} is ragged: give all its rows the same length.") from None
    if array.dtype.hasobject and any(map(_exceeds_64_bits, array.flat)):
        try:
            array = array.astype(float)
        except OverflowError:
            raise ValueError(f"{name} holds a number too large for a float.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}.")
    return array


def _exceeds_64_bits(value: Any) -> bool:
    return isinstance(value, int) and abs(value) >= 2**63


def first_place(wrong: Any) -> tuple[int, ...]:
    """The index of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(wrong), np.shape(wrong)))


def subscript(name: str, place: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, place))}]" if place else name


def check_entries(name: str, values: Any, wrong: Any, remedy: str) -> None:
    """Raise an error that names the first entry of `values` where `wrong` holds."""
    if not is_traced(wrong) and np.any(wrong):
        place = first_place(wrong)
        raise ValueError(f"{subscript(name, place)} is {np.asarray(values)[place]}: {remedy}.")


def check_shape(name: str, array: Any, shape: tuple[int, ...], axes: str) -> None:
    if np.shape(array) != shape:
        raise ValueError(f"{name} has shape {np.shape(array)}; it must be {axes} = {shape}.")


def check_fraction(name: str, value: Any) -> None:
    """Require one number in [0, 1]."""
    array = as_array(name, value)
    if array.shape != ():
        raise ValueError(
            f"{name} must be one number, got shape {array.shape}; map over several with jax.vmap."
        )
    check_entries(name, array, ~((array >= 0) & (array <= 1)), "give a number in [0, 1]")


def check_count(name: str, value: Any, *, least: int = 1, most: float = np.inf) -> int:
    """Require a whole number that is known before tracing; 1e6 counts as one."""
    if is_traced(value):
        raise TypeError(f"{name} is traced, but must be a Python int: make it a static argument.")
    number: Any = value.item() if getattr(value, "shape", None) == () else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_number and least <= number < np.inf and number % 1 == 0):
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    if int(number) > most:
        raise ValueError(f"{name} is {int(number):,}, above the limit of {most:,}: give less.")
    return int(number)


def check_integers(name: str, tree: Any) -> None:
    """Require the integers in `tree` to fit JAX's, which would overflow or wrap them around."""
    widest = np.iinfo(jax.dtypes.canonicalize_dtype(int))
    remedy = f"JAX's integers have {widest.bits} bits, so give a smaller number"
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_numpy = isinstance(leaf, np.ndarray | np.generic)
        if isinstance(leaf, int) or (is_numpy and leaf.dtype == np.int64):
            wrong = (leaf < widest.min) | (leaf > widest.max)
            check_entries(name + jax.tree_util.keystr(path), leaf, wrong, remedy)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_distributions(name: str, probs: Any, *, required: Any = True) -> None:
    """Require probabilities that sum to 1 along the last axis.

    Rows where `required` is false may also be all zero.
    """
    if is_traced(probs, required):
        return
    check_entries(name, probs, ~(probs >= 0), "probabilities must be numbers of at least 0")
    sums = probs.sum(-1, dtype=np.float64)
    wrong = ~(np.abs(sums - 1) <= ROW_SUM_TOLERANCE) & (required | (sums != 0))
    if wrong.any():
        place = first_place(wrong)
        raise ValueError(
            f"{subscript(name, place)} sums to {sums[place]:.6g}, not 1: give probabilities, "
            "or divide by their sum."
        )


def check_key(key: Any) -> None:
    dtype, shape, typed = getattr(key, "dtype", None), getattr(key, "shape", None), is_key(key)
    if not ((typed and shape == ()) or (not typed and dtype == np.uint32 and np.ndim(key) == 1)):
        got = repr(key) if not shape else f"an array of shape {shape}"
        raise TypeError(
            f"key must be one JAX random key, such as jax.random.key(0); got {got}. Map over "
            "several with jax.vmap."
        )


def check_not_negative(name: str, value: Any) -> None:
    """Require one finite number of at least 0."""
    array = as_array(name, value)
    check_shape(name, array, (), "one number, of shape")
    check_entries(
        name, array, ~((array >= 0) & (array < np.inf)), "give a finite number of at least 0"
    )


def import_extra(module: str, *, extra: str, needed_by: str) -> Any:
    """Import `module`, or raise an error that names the `extra` of mcjax that provides it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # A package that is there, but lacks something of its own, needs another remedy.
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{needed_by} needs {package}, which is not installed: install mcjax with its "
            f"{extra} extra.",
            name=package,
        ) from None
