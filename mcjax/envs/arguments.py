"""Reading the arguments that tasks share: numbers, positions, names and text maps."""

from collections.abc import Mapping, Sequence

import chex
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mcjax.core import checks

Number = float | np.floating | Array  # one number, which may be traced


def as_number(name: str, value: Number) -> chex.Numeric:
    """One finite number: a Python float, or a tracer if it is traced."""
    array = checks.as_array(name, value)
    checks.check_shape(name, array, (), "one number, of shape []")
    if checks.is_traced(array):
        return array.astype(float)
    checks.check_entries(name, array, ~np.isfinite(array), "give a finite number")
    return float(array)


def as_fraction(name: str, value: Number) -> chex.Numeric:
    """One number in [0, 1], as `as_number` gives it."""
    checks.check_fraction(name, value)
    return as_number(name, value)


def as_flag(name: str, value: ArrayLike) -> bool:
    if np.shape(value) != () or value not in (False, True):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def as_whole(name: str, value: object, first: int, last: int) -> int:
    """A whole number from `first` to `last`, inclusive."""
    array = np.asarray(value)
    is_number = array.shape == () and array.dtype.kind in "iuf"
    if not (is_number and first <= array <= last and array % 1 == 0):
        raise ValueError(f"{name} must be a whole number from {first} to {last}, got {value!r}.")
    return int(array)


def as_position(name: str, value: object, names: Sequence[str]) -> int:
    """The place in `names` of a name, or of a number that is one already."""
    if isinstance(value, str):
        checks.check_choice(name, value, names)
        return names.index(value)
    return as_whole(name, value, 0, len(names) - 1)


def per_state(values: ArrayLike, num_states: int) -> chex.Array:
    """`values` as an array `[S, ...]`."""
    array = checks.as_array("values", values)
    if array.shape[:1] != (num_states,):
        raise ValueError(
            f"values has shape {array.shape}; its first axis must be the {num_states} states."
        )
    return array


def read_map(
    name: str,
    text: str | Sequence[str],
    legend: Mapping[str, str],
    *,
    required: str = "",
    named: Mapping[str, Sequence[str]] | None = None,
) -> tuple[str, ...]:
    """The rows of a text map, without spaces or blank lines.

    `text` is one string, a list of rows, or a key of `named`. `legend` says what each symbol
    means, and each symbol of `required` must appear.
    """
    lines = (named or {}).get(text, text.splitlines()) if isinstance(text, str) else text
    if not np.iterable(lines) or not all(isinstance(line, str) for line in lines):
        raise TypeError(f"{name} must be a string, or a list of strings, one a row; got {text!r}.")
    rows = tuple(row for line in lines if (row := "".join(line.split())))
    remedy = "use " + ", ".join(f"{symbol!r} ({meaning})" for symbol, meaning in legend.items())
    if named:
        remedy += ", or one of the names " + ", ".join(map(repr, named))
    if not rows:
        raise ValueError(f"{name} is empty: {remedy}.")
    for number, row in enumerate(rows):
        for column, symbol in enumerate(row):
            if symbol not in legend:
                raise ValueError(
                    f"{name} has {symbol!r} at row {number}, column {column}: {remedy}."
                )
        if len(row) != len(rows[0]):
            raise ValueError(
                f"{name} has {len(row)} cells in row {number} but {len(rows[0])} in row 0: give "
                "all rows the same length."
            )
    for symbol in required:
        if symbol not in "".join(rows):
            raise ValueError(f"{name} has no {legend[symbol]} cell: mark one with {symbol!r}.")
    return rows


def cells_of(rows: Sequence[str]) -> np.ndarray:
    """A map's symbols `[rows, columns]`."""
    return np.array([list(row) for row in rows])
