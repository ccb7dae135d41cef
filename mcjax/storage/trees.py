"""Nested values as JSON and named arrays, and back. docs/saving.md defines the format."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcjax.core import Labels
from mcjax.core.pytree import STRUCTS, assign, is_key, stable_name
from mcjax.storage.schema import FIELDS

type Node = "bool | int | float | str | list[Node] | dict[str, Node] | None"


def encode(value: object, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """`value` as JSON. Its arrays go into `arrays`, under names made from `path`."""

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{path}.{index}", arrays) for index, item in enumerate(items)]

    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _encode_array(value, path, arrays)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return each(value)
    if type(value) is tuple:
        return {"tuple": each(value)}
    if isinstance(value, Mapping):
        values = [encode(item, f"{path}.{key}", arrays) for key, item in value.items()]
        return {"keys": each(value), "values": values}
    name = stable_name(type(value))
    fields = {field: getattr(value, field) for field in FIELDS.get(name, ())} or parts_of(value)
    if fields is None:
        raise TypeError(f"{path} is a {type(value).__name__}, which cannot be saved.")
    encoded = {field: encode(part, f"{path}.{field}", arrays) for field, part in fields.items()}
    return {"class": name, "fields": encoded}


def parts_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, or the children of any other pytree node. None for a leaf."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if jax.tree_util.all_leaves([value]):
        return None
    children = jax.tree.leaves_with_path(value, is_leaf=lambda node: node is not value)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def _encode_array(value: Any, path: str, arrays: dict[str, np.ndarray]) -> dict[str, str]:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{path} is traced: save it outside jit and vmap.")
    if is_key(value):
        impl = str(jax.random.key_impl(value))
        return _encode_array(jax.random.key_data(value), path, arrays) | {"key": impl}
    if value.dtype.hasobject:
        raise TypeError(f"{path} is an array of Python objects, which cannot be saved.")
    path = re.sub(r"[^\w.]", "_", path, flags=re.ASCII)
    while path in arrays:
        path += "_"
    arrays[path] = np.asarray(value)
    kind = "scalar" if np.isscalar(value) else "jax" if isinstance(value, jax.Array) else "numpy"
    return {"array": path, "kind": kind, "dtype": value.dtype.name}


def decode(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Undo `encode`. It imports nothing and calls no constructor."""
    if isinstance(node, list):
        return [decode(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return _decode_array(node, arrays[node["array"]])
    if "tuple" in node:
        return tuple(decode(node["tuple"], arrays))
    if "keys" in node:
        return dict(zip(decode(node["keys"], arrays), decode(node["values"], arrays), strict=True))
    fields = {name: decode(part, arrays) for name, part in node["fields"].items()}
    if (name := node["class"]) in FIELDS and set(fields) != set(FIELDS[name]):
        raise ValueError(f"its {name} has other fields")
    known: Any = {**STRUCTS, stable_name(Labels): Labels}.get(name)
    if known is None:
        return fields
    filled = _defaults(known) | fields
    if set(filled) != {field.name for field in dataclasses.fields(known)}:
        return fields
    assign(value := object.__new__(known), **filled)
    return value


def _defaults(kind: Any) -> dict[str, object]:
    """For the fields that a class has gained since the file was written."""
    defaults = {}
    for field in dataclasses.fields(kind):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
    return defaults


def _decode_array(node: dict[str, str], array: Any) -> Any:
    if array.dtype.kind == "V":  # NumPy's format has no name for types such as bfloat16
        array = array.view(jnp.dtype(node["dtype"]))
    if "key" in node:
        return jax.random.wrap_key_data(array, impl=node["key"])
    # Without x64, JAX would round what was saved in 64 bits.
    if node["kind"] == "jax" and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jnp.asarray(array)
    return array[()] if node["kind"] == "scalar" else array
