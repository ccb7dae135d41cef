"""`struct`: frozen dataclasses that JAX can trace."""

import copy
import dataclasses
import functools
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

# An environment's sizes decide array shapes, so they can never be traced.
_SIZES = ("num_states", "num_actions", "max_steps")

# Every struct that has been defined, by `stable_name`: the only classes that loading can build.
STRUCTS: dict[str, type] = {}


def static(default: Any = dataclasses.MISSING) -> Any:
    """Mark a field of a `struct` as a shape or a mode: changing it compiles again."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def struct[T](cls: type[T]) -> type[T]:
    """Turn a class into a frozen dataclass and a JAX pytree.

    Fields are leaves, so they can be mapped over and changed without compiling again. Fields
    declared with `static()` or annotated `str`, and an environment's sizes, are static.
    `__post_init__` runs when the user builds the object, never when JAX rebuilds it.
    """
    inherited = getattr(cls, "__dataclass_params__", None)
    own_init = "__init__" in vars(cls) or (inherited is not None and not inherited.init)
    dataclasses.dataclass(frozen=True, eq=False, repr=False, init=not own_init)(cls)
    if cls.__repr__ is object.__repr__:
        cls.__repr__ = _short_repr  # type: ignore[method-assign]
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    statics = [field.name for field in fields if _is_static(field)]
    leaves = [field.name for field in fields if field.name not in statics]
    floats = [field.name for field in fields if field.type in (float, "float")]

    def flatten(self: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, name) for name in leaves], tuple(getattr(self, n) for n in statics)

    def flatten_with_keys(self: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, static_values = flatten(self)
        return list(
            zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)
        ), static_values

    def unflatten(static_values: tuple[Any, ...], children: Any) -> T:
        self = object.__new__(cls)
        vars(self).update(zip((*statics, *leaves), (*static_values, *children), strict=True))
        return self

    def __init__(self: T, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        # `slip=0` and `slip=0.1` would have different types, and so compile twice.
        for name in floats:
            if isinstance(value := vars(self).get(name), int | np.integer | np.floating):
                assign(self, **{name: float(value)})

    build = cls.__init__
    cls.__init__ = functools.wraps(build)(__init__)  # type: ignore[assignment]
    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    STRUCTS[stable_name(cls)] = cls
    return cls


def stable_name(cls: type) -> str:
    """A class's name in saved files. That of a built-in one does not depend on its module."""
    package = cls.__module__.partition(".")[0]
    return f"{package if package == 'mcjax' else cls.__module__}.{cls.__qualname__}"


def _is_static(field: dataclasses.Field[Any]) -> bool:
    return field.metadata.get("static", False) or field.type in (str, "str") or field.name in _SIZES


def _short_repr(self: Any) -> str:
    def show(value: Any) -> str:
        shape = getattr(value, "shape", ())
        return f"{value.dtype}{list(shape)}" if shape else repr(value)

    names = [field.name for field in dataclasses.fields(self) if field.repr]
    shown = [f"{name}={show(getattr(self, name))}" for name in names if name[0] != "_"]
    return f"{type(self).__name__}({', '.join(shown)})"


def assign(instance: object, **values: Any) -> None:
    """Set fields of a `struct` from its own `__init__` or `__post_init__`."""
    vars(instance).update(values)


def replace[T](instance: T, **changes: Any) -> T:
    """Copy a `struct` with some fields changed, without checking it again."""
    changed = copy.copy(instance)
    assign(changed, **changes)
    return changed


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def signature(tree: Any) -> Any:
    """What decides whether two trees can share compiled code. It can be hashed."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((typed.shape, typed.dtype) for typed in map(jax.typeof, leaves))


def to_host(tree: Any) -> Any:
    """`tree` with NumPy arrays for leaves. A random key turns into its words."""
    return jax.tree.map(
        lambda leaf: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf), tree
    )


def from_host(tree: Any, model: Any) -> Any:
    """Undo `to_host`, for a tree whose random keys are where those of `model` are."""

    def restore(leaf: Any, like: Any) -> Any:
        if is_key(like):
            return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like))
        return jnp.asarray(leaf)

    return jax.tree.map(restore, tree, model)


def cast_like(tree: Any, model: Any) -> Any:
    return jax.tree.map(
        lambda leaf, like: leaf if is_key(like) else jnp.asarray(leaf, like.dtype), tree, model
    )


def strongly_typed(tree: Any) -> Any:
    """`tree` with no Python scalars or weak types, which would change in a loop."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return cast_like(arrays, arrays)
