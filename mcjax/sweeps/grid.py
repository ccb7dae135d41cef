"""The axes of a sweep: their values, and the labels that name them."""

import difflib
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

import jax
import numpy as np

from mcjax.storage.identity import steady_repr
from mcjax.sweeps.curves import METRICS

MAX_SETTINGS = 2**17
RESERVED = ("seed", "episodes", "num_episodes", "num_steps", "num_cut", "optimum", *METRICS)

Label = str | float | int | bool | None
_PLAIN_TYPES = get_args(Label)
Axes = dict[str, tuple[Label, ...]]


def read_grid(grid: Any, build: Callable[..., Any]) -> tuple[Axes, list[dict[str, Any]]]:
    """Each axis's labels, and the arguments of `build` for every setting, last axis fastest."""
    example = 'such as {"epsilon": [0.05, 0.1]}'
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must be a dict from names to values, {example}; got {grid!r}.")
    if not grid:
        raise ValueError(f"grid is empty: give at least one axis, {example}.")
    _check_names(list(grid), build)
    axes = {name: _read_axis(name, values) for name, values in grid.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_SETTINGS:
        raise ValueError(f"grid has {count:,} settings, above the limit of {MAX_SETTINGS:,}.")
    values = itertools.product(*(axis.values() for axis in axes.values()))
    settings = [dict(zip(axes, setting, strict=True)) for setting in values]
    return {name: tuple(axis) for name, axis in axes.items()}, settings


def setting_at(axes: Axes, index: int) -> dict[str, Label]:
    place = np.unravel_index(index, [len(labels) for labels in axes.values()])
    return {name: labels[i] for (name, labels), i in zip(axes.items(), place, strict=True)}


def show(setting: dict[str, Label]) -> str:
    return ", ".join(f"{name}={label!r}" for name, label in setting.items())


def position(axes: Axes, name: str, value: Any) -> int:
    """Where `value`, or a number that differs from it only by rounding, is on an axis."""
    labels, wanted = axes[name], label_of(value)
    if wanted in labels:
        return labels.index(wanted)
    if isinstance(wanted, numbers.Real):
        gaps = [abs(x - wanted) if isinstance(x, numbers.Real) else math.inf for x in labels]
        if min(gaps) <= 1e-6 * abs(wanted):
            return gaps.index(min(gaps))
    raise ValueError(f"The axis {name} has no {wanted!r}: it has {', '.join(map(repr, labels))}.")


def label_of(value: Any) -> Label:
    if type(value) in _PLAIN_TYPES:
        return value
    if not isinstance(value, np.generic | np.ndarray | jax.Array):
        return getattr(value, "__name__", None) or steady_repr(value)
    if value.ndim:
        return f"{value.dtype}{list(value.shape)}"
    scalar = np.asarray(value)
    if scalar.dtype.hasobject:
        return label_of(scalar.item())
    if scalar.dtype.kind == "f":
        return float(str(scalar[()]))  # in float32, 0.1 should not turn into 0.10000000149
    # A date or a duration may give an int, which has lost its unit.
    is_plain = type(scalar.item()) in _PLAIN_TYPES and scalar.dtype.kind not in "mM"
    return scalar.item() if is_plain else str(scalar[()])


def unknown_name(name: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), known := list(known), 1)
    return f"did you mean {close[0]}?" if close else f"there are {', '.join(known) or 'none'}."


def _read_axis(name: str, values: Any) -> dict[Label, Any]:
    is_array = hasattr(values, "__array__") and np.ndim(values) > 0
    if isinstance(values, str | bytes) or not (is_array or isinstance(values, Sequence | Mapping)):
        raise TypeError(
            f"The axis {name} must be a list of values, or a dict from labels to values; got "
            f"{values!r}."
        )
    if not 0 < len(values) <= MAX_SETTINGS:
        raise ValueError(f"The axis {name} has {len(values):,} values: give 1 to {MAX_SETTINGS:,}.")
    items = list(np.asarray(values) if is_array else values)
    axis: dict[Label, Any] = {}
    for number, item in enumerate(items, 1):
        label = label_of(item)
        plain = label is item or not isinstance(label, str)
        if label != label or (label in axis and plain):
            problem = "twice" if label in axis else "as a value"
            raise ValueError(f"The axis {name} has {label!r} {problem}.")
        value = values[item] if isinstance(values, Mapping) else label if plain else item
        # Two tasks of one size look alike.
        axis[f"{label} #{number}" if label in axis else label] = value
    return axis


def _check_names(names: list[Any], build: Callable[..., Any]) -> None:
    if not callable(build):
        raise TypeError(f"build must be a function that returns (env, algorithm), got {build!r}.")
    for name in names:
        if not isinstance(name, str) or name in RESERVED:
            raise ValueError(
                f"An axis cannot be called {name!r}: give a string, but not {', '.join(RESERVED)}."
            )
    parameters = inspect.signature(build).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            raise ValueError(
                f"The grid has an axis {name}, but build has no such argument: "
                + unknown_name(name, parameters)
            )
    try:
        inspect.signature(build).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise ValueError(f"The grid's axes do not fit build: {error}.") from None
