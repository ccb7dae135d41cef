"""Describing a task or an algorithm in words, so that a checkpoint can tell what has changed."""

import hashlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, jaxprs_in_params

from mcjax.core.pytree import cast_like, strongly_typed, to_host
from mcjax.envs import Env, follows_tables
from mcjax.envs.signatures import has_reset_to
from mcjax.storage.trees import parts_of

_SCHEDULES = ("algorithm.epsilon", "algorithm.step_size")


def describe(name: str, value: Any) -> dict[str, str]:
    """A line for `value`, and one for each of its parts, by dotted names that begin with `name`."""
    if isinstance(value, jax.tree_util.Partial) and name in _SCHEDULES:
        counts = jnp.append(0, 10 ** jnp.arange(0, 10, 0.25))
        return {name: f"a function {_digest_numbers([value(count) for count in counts])}"}
    if value is None or (parts := parts_of(value)) is None:
        lines = {name: _describe_leaf(value)}
        if inspect.isfunction(value):
            lines[f"the set of numbers in {name}"] = str(sorted(_captured_floats(value, set())))
        return lines
    kind = type(value).__name__
    lines = {name: f"a {kind} of {list(parts)}" if kind in ("tuple", "list", "dict") else kind}
    for field, part in parts.items():
        if field != "_derived":
            lines |= describe(f"{name}.{field}", part)
    return lines


def describe_env(env: Env) -> dict[str, str]:
    """`describe`, with what the fields of a step function's class do not show."""
    lines = describe("env", env)
    if follows_tables(env):
        return lines
    for name in (
        "num_states",
        "num_actions",
        "max_steps",
        "discount",
        "action_mask",
        "terminal_states",
    ):
        lines |= describe(f"env.{name}", getattr(env, name))
    # The code tells every change, but only within one version. The walks serve across versions.
    version = f"jax {jax.__version__} on {jax.default_backend()}"
    code = _traced_methods(env)
    constants = " ".join(map(digest, _constants(code.jaxpr)))
    return lines | {
        "env.step": f"a function {_digest_numbers(_random_walks(env))}",
        f"the code of env under {version}": digest(code.lower().as_text()),
        f"the data that env's methods read under {version}": digest(constants),
    }


def digest(array: Any) -> str:
    """Of an array's bytes, or of a string."""
    data = array.encode() if isinstance(array, str) else to_host(array).ravel().view(np.uint8)
    return hashlib.sha256(data).hexdigest()[:16]


def steady_repr(value: Any) -> str:
    """`repr`, without the addresses that change from one process to the next."""
    return re.sub(r" at 0x\w+", "", repr(value))


def _describe_leaf(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = to_host(value)
        return f"an array {digest(array)} of shape {array.shape}" if array.ndim else str(array)
    return steady_repr(value)


def _captured_floats(value: Any, seen: set[int]) -> set[float]:
    """Those that a function closes over, such as the learning rate of an optimiser."""
    if isinstance(value, float | np.floating):
        return {float(value)} if value == value else set()
    if not (isinstance(value, tuple) or inspect.isfunction(value)) or id(value) in seen:
        return set()
    seen.add(id(value))
    parts = value if isinstance(value, tuple) else inspect.getclosurevars(value).nonlocals.values()
    return {number for part in parts for number in _captured_floats(part, seen)}


def _digest_numbers(numbers: Any) -> str:
    # Another machine may round the last bits another way.
    mantissas, exponents = np.frexp(np.array(numbers, float))
    return digest(np.ldexp(np.round(mantissas * 2**12), exponents))


def _traced_methods(env: Env) -> jax.stages.Traced:
    def methods(env: Env, key: Array, index: Array) -> Any:
        state = strongly_typed(env.reset(key))
        restarted = env.reset_to(key, index) if has_reset_to(env) else None
        return state, restarted, env.observe(state), env.step(key, state, index)

    return jax.jit(methods).trace(env, jax.random.key(0), jnp.int32(0))


def _constants(jaxpr: Any) -> Iterator[Any]:
    """The arrays that the code closes over. Newer JAX leaves the large ones out of its text."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (operand.val for operand in equation.invars if isinstance(operand, Literal))
        for inner in jaxprs_in_params(equation.params):
            yield from _constants(inner)


@jax.jit
def _random_walks(env: Env) -> Array:
    """Sums of states and of rewards. They do not use the sampler, whose draws may change."""
    legal = jnp.asarray(env.legal_actions)

    def step(state: Any, key: Array) -> tuple[Any, Array]:
        act, move, restart = jax.random.split(key, 3)
        draws = 1 + jax.random.uniform(act, legal.shape[1:], jnp.float32)
        action = jnp.argmax(legal[env.observe(state)] * draws).astype(jnp.int32)
        following, reward, terminated = env.step(move, state, action)
        onward = jax.lax.cond(
            terminated,
            lambda: cast_like(env.reset(restart), state),
            lambda: cast_like(following, state),
        )
        return onward, jnp.array([env.observe(following), reward], float)

    def walk(key: Array) -> Array:
        first = strongly_typed(env.reset(key))
        return jax.lax.scan(step, first, jax.random.split(key, 256))[1].sum(0)

    return jax.vmap(walk)(jax.random.split(jax.random.key(0, impl="threefry2x32"), 16))
