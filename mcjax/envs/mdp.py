"""Environments given by tables."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from mcjax.backend import compiler, placement
from mcjax.core import assign, checks, static, struct
from mcjax.core.draws import fast_key, random_bits, second_coordinate
from mcjax.envs import tables
from mcjax.envs.alias import draw_alias, unpack_alias
from mcjax.envs.arguments import Number
from mcjax.envs.base import Env
from mcjax.envs.tables import SHARED_ROWS, Derived, Outcomes


@struct
class MDP(Env):
    """An environment given by outcome tables: each pair has K possible outcomes.

    Args:
        probs: `[S, A, K]`, each outcome's probability. Pad short rows with zeros.
        next_states: `[S, A, K]`, where it leads. A state may be listed twice.
        rewards: `[S, A, K]`, what it pays.
        terminated: `[S, A, K]`, whether it ends the episode.
        start_probs: `[S]`.
        discount: in [0, 1].
        max_steps: how many steps of an episode are recorded. By default twice the number of
            states, within 128 to 10,000.
        action_mask: booleans `[S, A]`, true where an action is legal.

    The tables stay on the host in float64 for the exact solvers. They may also be traced.
    """

    probs: chex.Array
    next_states: chex.Array
    rewards: chex.Array
    terminated: chex.Array
    start_probs: chex.Array
    discount: chex.Numeric
    action_mask: chex.Array
    _derived: Derived
    num_states: int
    num_actions: int
    max_steps: int
    num_outcomes: int = static()

    def __init__(
        self,
        probs: ArrayLike,
        next_states: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        start_probs: ArrayLike,
        *,
        discount: Number = 1.0,
        max_steps: int | None = None,
        action_mask: ArrayLike | None = None,
    ) -> None:
        checks.check_fraction("discount", discount)
        given = (probs, next_states, rewards, terminated, start_probs)
        arrays = list(map(checks.as_array, Outcomes._fields[:5], given, strict=True))
        legal = np.ones(arrays[0].shape[:2], bool) if action_mask is None else action_mask
        outcomes = Outcomes._make([*arrays, checks.as_array("action_mask", legal)])
        tables.check_shapes(outcomes)
        num_states, num_actions, num_outcomes = outcomes.probs.shape
        assign(self, num_states=num_states, num_actions=num_actions, num_outcomes=num_outcomes)
        if max_steps is None:
            # The discount has no say: it is a leaf, and this is a shape.
            max_steps = min(max(2 * num_states, 128), 10_000)
        max_steps = checks.check_count("max_steps", max_steps)
        discount = discount if checks.is_traced(discount) else float(discount)
        if checks.is_traced(outcomes):
            derived = tables.derive_when_known(outcomes)
        else:
            outcomes = tables.clean(outcomes)
            with jax.ensure_compile_time_eval():
                derived = jax.device_put(tables.derive(outcomes, jnp.result_type(float)))
        assign(self, **outcomes._asdict(), discount=discount, max_steps=max_steps, _derived=derived)

    @staticmethod
    def from_dense(
        transitions: ArrayLike,
        rewards: ArrayLike,
        start_probs: ArrayLike,
        *,
        terminal: ArrayLike | None = None,
        discount: Number = 1.0,
        max_steps: int | None = None,
        action_mask: ArrayLike | None = None,
    ) -> MDP:
        """An `MDP` from `transitions` `[S, A, S]` and `rewards` `[S, A]` or `[S, A, S]`.

        Entering a state where `terminal` (booleans `[S]`) is true ends the episode; the rows of
        those states are not read. The other arguments are those of `MDP`.
        """
        probs = checks.as_array("transitions", transitions)
        paid = checks.as_array("rewards", rewards)
        if probs.ndim != 3 or probs.shape[0] != probs.shape[2]:
            raise ValueError(
                f"transitions has shape {probs.shape}; it must be [states, actions, states]. "
                "For [actions, states, states], pass transitions.swapaxes(0, 1)."
            )
        if paid.shape not in (probs.shape, probs.shape[:2]):
            raise ValueError(
                f"rewards has shape {paid.shape}; it must be [states, actions] = "
                f"{probs.shape[:2]} or [states, actions, states] = {probs.shape}."
            )
        num_states = len(probs)
        terminal = np.zeros(num_states, bool) if terminal is None else terminal
        ends = checks.as_array("terminal", terminal)
        checks.check_shape("terminal", ends, (num_states,), "booleans [states]")
        checks.check_entries("terminal", ends, (ends != 0) & (ends != 1), "give True or False")
        action_mask = np.ones(probs.shape[:2], bool) if action_mask is None else action_mask
        legal = checks.as_array("action_mask", action_mask)
        checks.check_shape("action_mask", legal, probs.shape[:2], "[states, actions]")

        xp: Any = jnp if checks.is_traced(probs, rewards, ends) else np
        ends = xp.asarray(ends, bool)
        unread = ends[:, None, None]
        remedy = "probabilities must be numbers of at least 0"
        checks.check_entries("transitions", probs, ~((probs >= 0) | unread), remedy)
        fine = xp.isfinite(paid) | ends.reshape(-1, *[1] * (paid.ndim - 1))
        checks.check_entries("rewards", paid, ~fine, "rewards must be finite")

        # Only the outcomes that can happen are copied, as the dense tables can be large.
        impossible = xp.where(unread, ~np.eye(num_states, dtype=bool)[:, None], probs == 0)
        width = max(num_states - impossible.sum(-1).min(), 1) if xp is np else num_states
        next_states = xp.argsort(impossible, axis=-1, stable=True)[..., :width].astype(np.int32)
        paid = xp.broadcast_to(paid.reshape(*probs.shape[:2], -1), probs.shape)
        probs = xp.where(unread, np.arange(width) == 0, xp.take_along_axis(probs, next_states, -1))
        checks.check_distributions("transitions", probs, required=legal.astype(bool))
        paid = xp.where(unread, 0, xp.take_along_axis(paid, next_states, -1))
        outcomes = probs, next_states, paid, ends[next_states], start_probs
        return MDP(*outcomes, discount=discount, max_steps=max_steps, action_mask=legal)

    @property
    def live_states(self) -> chex.Array:
        """Booleans `[S]`: a start reaches these through outcomes that do not terminate."""
        return checks.as_array("live_states", self._derived.live)

    @property
    def terminal_states(self) -> chex.Array:
        """Booleans `[S]`: only terminating outcomes reach these."""
        return checks.as_array("terminal_states", self._derived.terminal)

    @property
    def _can_idle(self) -> Array | bool:
        return self._derived.can_idle if follows_tables(self) else True

    def reset(self, key: Array) -> Array:
        return self._start(random_bits(key))

    def reset_to(self, key: Array, index: Array) -> Array:
        return jnp.asarray(index, jnp.int32)

    def step(
        self, key: Array, state: Array | int, action: Array | int
    ) -> tuple[Array, Array, Array]:
        for name, value, size in (
            ("state", state, self.num_states),
            ("action", action, self.num_actions),
        ):
            number = checks.as_array(name, value)
            wrong = (number < 0) | (number >= size)
            checks.check_entries(name, number, wrong, f"give a number from 0 to {size - 1}")
        bits = random_bits(key)
        pair = jnp.int32(state) * self.num_actions + jnp.int32(action)
        return self._move(second_coordinate(bits), pair)

    def _start(self, bits: Array) -> Array:
        return draw_alias(self._derived.starts, 0, self.num_states, bits)[0]

    def _reset_many(self, seed: Array, shape: tuple[int, int]) -> Array:
        def draw(every: int) -> Array:
            bits = random_bits(fast_key(seed[0]), (-(-shape[0] // every), shape[1]))
            return jnp.repeat(self._start(compiler.apart(bits)), every, 0)[: shape[0]]

        if not placement.on_cpu():  # where a choice costs more than the draws
            return draw(1)
        only_start = self._derived.only_start
        shared = self._derived.never_brief & (self.max_steps >= SHARED_ROWS)
        ways = lambda: draw(1), lambda: draw(SHARED_ROWS), lambda: jnp.full(shape, only_start)
        return lax.switch(jnp.where(only_start >= 0, 2, jnp.int32(shared)), ways)

    def _step_many(self, seed: Array, row: Array, bits: Array, states: Any, actions: Array) -> Any:
        return self._move(second_coordinate(bits) + seed[0], states * self.num_actions + actions)

    def _outcomes(self) -> tuple[Array, Array, Array, Array]:
        """`[S, A, 2K]` each: whether it can happen, the next state, the reward, whether it ends."""
        possible, words = unpack_alias(self._derived.moves)
        columns = possible, *_outcome(*words)
        return jax.tree.map(lambda x: x.reshape(self.num_states, self.num_actions, -1), columns)

    def _move(self, bits: Array, pair: Array) -> tuple[Array, Array, Array]:
        return _outcome(*draw_alias(self._derived.moves, pair, self.num_outcomes, bits))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(states={self.num_states}, actions={self.num_actions}, "
            f"discount={self.discount}, max_steps={self.max_steps})"
        )


def _outcome(link: Array, *reward: Array) -> tuple[Array, Array, Array]:
    """The next state, the reward and whether the episode ends, from their 32-bit words."""
    kept = jnp.result_type(float)
    with jax.enable_x64(True):
        if len(reward) == 1:
            paid = lax.bitcast_convert_type(reward[0], jnp.float32)
        else:
            paid = lax.bitcast_convert_type(jnp.stack(reward, -1), jnp.float64)
        return link >> 1, paid.astype(kept), link & 1 == 1


def follows_tables(env: Env) -> bool:
    """Whether the environment is an `MDP` whose dynamics no subclass has changed."""
    methods = ("reset", "reset_to", "step", "observe")
    return all(getattr(type(env), name) is getattr(MDP, name) for name in methods)
