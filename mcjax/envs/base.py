"""The contract that every environment keeps."""

from typing import Any

import chex
import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from mcjax.core import checks
from mcjax.core.draws import call_with_key, key_words
from mcjax.core.policies import as_policy
from mcjax.core.pytree import strongly_typed
from mcjax.envs.arguments import as_position

_MOST_LISTED_STATES = 40


class Env:
    """A task as pure functions. Subclass it, and decorate the subclass with `struct`.

    Required: `num_states`, `num_actions`, `max_steps`, `reset` and `step`.

    Attributes:
        num_states: S, the number of rows in the value tables.
        num_actions: A.
        max_steps: how many steps of an episode are recorded. It is not part of the task.
        discount: in [0, 1].
        action_mask: optional booleans `[S, A]`, true where an action is legal.
        terminal_states: optional booleans `[S]`, true where no episode ever acts.
        action_names: optional, one name an action.
    """

    num_states: int
    num_actions: int
    max_steps: int
    discount: chex.Numeric = 1.0
    action_mask: Any = None
    terminal_states: Any = None
    action_names: tuple[str, ...] | None = None

    def reset(self, key: Array) -> Any:
        """Draw the first state of an episode: a state number, or any pytree."""
        raise NotImplementedError(f"{type(self).__name__} needs a method reset(self, key).")

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, ArrayLike, ArrayLike]:
        """Take one action, and return `(next_state, reward, terminated)`."""
        raise NotImplementedError(
            f"{type(self).__name__} needs a method step(self, key, state, action)."
        )

    def observe(self, state: Any) -> Array:
        """The number of `state`, from 0 to S - 1. Override it when states are pytrees."""
        return state

    def reset_to(self, key: Array, index: Array) -> Any:
        """A state whose number is `index`. Define it to allow exploring starts."""
        raise ValueError(
            f"{type(self).__name__} cannot do exploring starts: give it a method "
            "reset_to(self, key, index) that returns the state with that number, and list the "
            "states where episodes end in terminal_states. Or use OnPolicyControl or "
            "OffPolicyControl, which need none."
        )

    def describe_state(self, index: int) -> str:
        """What a state number means."""
        return f"state {index}"

    def describe_action(self, action: int) -> str:
        """What an action number means."""
        return self.action_names[action] if self.action_names else f"action {action}"

    def action_index(self, name: str) -> int:
        """The number of the action that `describe_action` calls `name`."""
        return as_position("action", name, list(map(self.describe_action, range(self.num_actions))))

    def format_policy(self, policy: ArrayLike) -> str:
        """A policy, `[S, A]` or `[S]`, as text: here a line for each of the first live states."""
        probs, live = self._read_policy(policy), np.flatnonzero(self.live_states)
        lines = []
        for state in live[:_MOST_LISTED_STATES].tolist():
            taken = np.flatnonzero(probs[state]).tolist()
            shares = [f"{self.describe_action(a)} ({probs[state, a]:.3g})" for a in taken]
            choice = ", ".join(shares) if len(taken) > 1 else self.describe_action(taken[0])
            lines.append(f"{self.describe_state(state)}: {choice}")
        if len(live) > len(lines):
            lines.append(f"... and {len(live) - len(lines)} more")
        return "\n".join(lines)

    @property
    def legal_actions(self) -> chex.Array:
        """Booleans `[S, A]`: `action_mask`, or all true without one."""
        if self.action_mask is None:
            return np.ones((self.num_states, self.num_actions), bool)
        return checks.as_array("action_mask", self.action_mask).astype(bool)

    @property
    def live_states(self) -> chex.Array:
        """Booleans `[S]`: the states in which an episode may have to act."""
        live = self.legal_actions.any(-1)
        if self.terminal_states is None:
            return live
        return live & ~checks.as_array("terminal_states", self.terminal_states).astype(bool)

    @property
    def _can_idle(self) -> Array | bool:
        """Whether an episode might go on for ever at no cost."""
        return True

    def _read_policy(self, policy: ArrayLike) -> np.ndarray:
        return as_policy("policy", policy, self.legal_actions, self.live_states)

    def _state_types(self) -> chex.ArrayTree:
        """The shape and type of each part of a state, as the sampler holds it."""
        words = jax.ShapeDtypeStruct((2,), np.uint32)
        return jax.eval_shape(lambda words: strongly_typed(call_with_key(self.reset, words)), words)

    def _reset_many(self, seed: Array, shape: tuple[int, int]) -> chex.ArrayTree:
        """The first state `[row, lane]` of an episode that begins there. `MDP` has a faster way."""
        reset = jax.vmap(jax.vmap(lambda words: call_with_key(self.reset, words)))
        return reset(key_words(seed, shape))

    def _step_many(self, seed: Array, row: Array, bits: Array, states: Any, actions: Array) -> Any:
        """`step` in each lane of a block's `row`. `MDP` has a faster way.

        `seed` `[2]` is the block's, and `bits` `[lane]` chose the actions.
        """
        words = key_words(seed, bits.shape, row * len(bits))
        return jax.vmap(lambda *lane: call_with_key(self.step, *lane))(words, states, actions)


def check_settings(env: Env) -> None:
    """Check an environment's attributes, without running it."""
    if not isinstance(env, Env):
        raise TypeError(
            f"env must be an instance of mcjax.Env, got {env!r}. For a Gymnasium environment, "
            "use mcjax.from_gymnasium."
        )
    name = type(env).__name__
    if jax.tree_util.all_leaves([env]):
        raise TypeError(f"{name} is not a pytree: decorate the class with @mcjax.struct.")
    for size in ("num_states", "num_actions", "max_steps"):
        if not hasattr(env, size):
            raise TypeError(f"{name} has no {size}: set it as a class attribute.")
        checks.check_count(f"{name}.{size}", getattr(env, size))
    checks.check_fraction("discount", env.discount)
    for field, shape, axes in (
        ("action_mask", (env.num_states, env.num_actions), "[states, actions]"),
        ("terminal_states", (env.num_states,), "[states]"),
    ):
        if callable(value := getattr(env, field)):
            raise TypeError(f"{name}.{field} must be booleans {axes}: make the method a property.")
        if value is not None:
            checks.check_shape(f"{name}.{field}", checks.as_array(field, value), shape, axes)
