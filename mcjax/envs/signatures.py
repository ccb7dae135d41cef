"""Checking what an environment's methods return, by tracing them without running them."""

import dataclasses
import traceback
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import ShapeDtypeStruct
from jax.tree_util import keystr

from mcjax.core import guards
from mcjax.envs.base import Env

_NUMBERS = (bool, int, float, np.number, np.bool_, np.ndarray, jax.Array)
# A value of one kind can be stored as any later kind.
_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating)
_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def check_signatures(env: Env) -> ArrayTree:
    """Check the structure, shapes and types of what `env`'s methods return. Nothing is compiled.

    `env` must have passed `check_settings`; its leaves may be tracers. Returns the shape and type
    of each part of the state from `reset`, to which later states can be cast.
    """
    name = type(env).__name__
    for path, leaf in jax.tree.leaves_with_path(env):
        is_text = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU"
        if is_text or not isinstance(leaf, _NUMBERS):
            raise TypeError(
                f"{name}{keystr(path)} is {leaf!r}, which JAX cannot trace: declare the field "
                "with mcjax.static()."
            )
    key = jax.eval_shape(lambda: jax.random.key(0))
    number = ShapeDtypeStruct((), jnp.int32)

    state = _trace(env, "reset", key)
    _check_state(f"{name}.reset", state, state)
    index = _trace(env, "observe", state)
    if not _is_scalar(index, jnp.integer):
        raise TypeError(
            f"{name}.observe gives {_show(index)} for the state from reset, but a state's number "
            "must be one integer: return just the state from reset, and if it is not that number, "
            "define observe(self, state) to give it."
        )

    result = _trace(env, "step", key, state, number)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise TypeError(
            f"{name}.step returns {_show(result)}: return (next_state, reward, terminated), "
            "without truncated or info."
        )
    _check_state(f"{name}.step", result[0], state)
    if not _is_scalar(result[1], *_KINDS):
        raise TypeError(f"{name}.step returns {_show(result[1])} as reward: return one number.")
    if not _is_scalar(result[2], jnp.bool_):
        raise TypeError(
            f"{name}.step returns {_show(result[2])} as terminated: return one boolean, last in "
            "(next_state, reward, terminated)."
        )
    if has_reset_to(env):
        _check_state(f"{name}.reset_to", _trace(env, "reset_to", key, number), state)
    return state


def has_reset_to(env: Env) -> bool:
    """Whether `env` allows exploring starts."""
    return type(env).reset_to is not Env.reset_to


def _check_state(method: str, state: ArrayTree, first: ArrayTree) -> None:
    """Require `state` to fit where `first`, the state from `reset`, is stored."""
    structure: Any = jax.tree.structure(state)
    if structure != jax.tree.structure(first):
        raise TypeError(
            f"{method} returns the state {_show(state)}, but reset returns {_show(first)}: give "
            "every state the same structure."
        )
    parts = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(first), strict=True)
    for (path, part), original in parts:
        found = f"{method} returns {_show(part)} as state{keystr(path)}"
        if not isinstance(part, ShapeDtypeStruct):
            raise TypeError(f"{found}: use arrays, in tuples, dicts or an mcjax.struct.")
        if part.shape != original.shape:
            raise TypeError(f"{found}, but reset returns {_show(original)}: keep one shape.")
        kind, room = _kind_rank(part), _kind_rank(original)
        if part.dtype != original.dtype and (kind is None or room is None or kind > room):
            raise TypeError(
                f"{found}, but reset returns {_show(original)}: keep one type, with astype or by "
                "starting from the wider one."
            )


def _kind_rank(part: ShapeDtypeStruct) -> int | None:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(part.dtype, kind)), None)


def _is_scalar(value: ArrayTree, *kinds: Any) -> bool:
    is_single = isinstance(value, ShapeDtypeStruct) and value.shape == ()
    return is_single and any(jnp.issubdtype(value.dtype, kind) for kind in kinds)


def _show(tree: object) -> str:
    def show(part: object) -> object:
        return f"{part.dtype}{list(part.shape)}" if isinstance(part, ShapeDtypeStruct) else part

    return str(jax.tree.map(show, tree)).replace("'", "")


def _trace(env: Env, method: str, *arguments: ArrayTree) -> Any:
    """What a method returns when `env` is an argument of `jit`, with shapes in place of arrays."""
    leaves, structure = jax.tree.flatten(env)

    def attempt(known: Collection[int] = ()) -> Any:
        results = []

        def call(traced: list[object], *arguments: ArrayTree) -> None:
            mixed = [leaves[i] if i in known else leaf for i, leaf in enumerate(traced)]
            result = getattr(jax.tree.unflatten(structure, mixed), method)(*arguments)
            # Returning it would fail on what is not an array, before it can be named.
            results.append(jax.tree.map(_shape_and_type, result))

        with guards.restored():
            jax.eval_shape(call, leaves, *arguments)
        return results[0]

    name = f"{type(env).__name__}.{method}"
    try:
        return attempt()
    except dataclasses.FrozenInstanceError as error:
        raise TypeError(
            f"{name} changes the environment{_place(error, env)}: keep whatever changes in the "
            "state, and return it."
        ) from error
    except (TypeError, IndexError, ValueError) as error:
        if fields := _fields_needed(env, attempt):
            raise TypeError(
                f"{name} needs the value of {' and '.join(fields)}{_place(error, env)}, but fields "
                "are traced. Declare a field that sets a shape or decides an `if` with "
                "mcjax.static(), as in `size: int = mcjax.static(8)`."
            ) from error
        if isinstance(error, _NEEDS_A_VALUE) or "concrete values" in str(error):
            raise TypeError(
                f"{name} needs the value of a traced array{_place(error, env)}. Use jnp.where for "
                "`if`, & and | for `and` and `or`, and jax.numpy arrays for lists and NumPy. If "
                "the value is a field that sets a shape or a mode, declare it with mcjax.static()."
            ) from error
        raise


def _shape_and_type(value: object) -> object:
    if not isinstance(value, _NUMBERS):
        return value
    array = jnp.asarray(value)
    return ShapeDtypeStruct(array.shape, array.dtype)


def _fields_needed(env: Env, attempt: Callable[[Collection[int]], object]) -> list[str]:
    """The fields holding Python numbers that `attempt` succeeds only by knowing."""

    def succeeds(known: Collection[int]) -> bool:
        try:
            attempt(known)
        except Exception:
            return False
        return True

    fields: dict[str, set[int]] = {}
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(env)):
        if isinstance(leaf, int | float | np.generic):
            fields.setdefault(keystr(path[:1]).lstrip("."), set()).add(i)
    every = set().union(*fields.values())
    if not succeeds(every):
        return []
    return [field for field, own in fields.items() if not succeeds(every - own)]


def _place(error: Exception, env: Env) -> str:
    """The last line that ran in a module that defines `env`'s class or one of its parents."""
    modules = {cls.__module__ for cls in type(env).__mro__}
    places = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") in modules
    ]
    return places[-1] if places else ""
