"""A conformance check for environments."""

import random
from collections.abc import Callable

import jax
import numpy as np
from chex import ArrayTree
from jax import Array

from mcjax.backend import limits
from mcjax.core import checks, guards, unguarded
from mcjax.core.draws import call_with_key, random_bits
from mcjax.core.pytree import cast_like, to_host
from mcjax.envs.base import Env, check_settings
from mcjax.envs.mdp import follows_tables
from mcjax.envs.signatures import check_signatures, has_reset_to

_EPISODES = 1024
_MOST_STEPS = 256
_USE_THE_KEY = (
    "draw random numbers only from the key, with jax.random, and keep changes in the state"
)


@unguarded
def check_env(env: Env, *, key: Array | None = None) -> None:
    """Raise an error that names the method, the place and the remedy if `env` breaks the contract.

    It checks the attributes and what the methods return. Then, under `jit` and `vmap`, it plays
    random legal actions for up to 256 steps in 1,024 episodes from `reset`, and in episodes from
    every live state if there is a `reset_to`. A fault that those do not reach goes unseen.
    """
    check_settings(env)
    limits.check_table_size(env.num_states, env.num_actions)
    checks.check_integers("env", env)
    if checks.is_traced(env, key):
        raise TypeError("check_env reads values, so it cannot be traced: call it outside jit.")
    before = _global_generators()
    trial = _Trial(env, check_signatures(env), jax.random.key(0) if key is None else key)
    if _global_generators() != before:
        raise ValueError(
            f"{trial.name} uses random or numpy.random, whose draws jit turns into constants: "
            f"{_USE_THE_KEY}."
        )
    live = np.flatnonzero(env.live_states).astype(np.int32)
    if not len(live):
        raise ValueError(
            f"{trial.name} has no state to act in: action_mask is true for legal actions, and "
            "terminal_states is true only where episodes have ended."
        )
    trial.play(trial.call("reset"), "reset")
    if has_reset_to(env):
        # Whole batches of one size, so that nothing compiles again.
        for wanted in np.resize(live, (-(-len(live) // _EPISODES), _EPISODES)):
            trial.play_from(wanted, steps=_MOST_STEPS * _EPISODES // max(len(live), _EPISODES))


def check_under_guards(env: Env, *, may_run: bool = False) -> None:
    """If the caller has turned on JAX's checks for debugging, try a step function under them."""
    if not (lifted := guards.lifted()) or follows_tables(env):
        return
    needs_values = jax.debug_nans in lifted or jax.debug_infs in lifted
    (check_env if may_run and needs_values and not checks.is_tracing() else check_signatures)(env)


class _Trial:
    """Runs batches of episodes, and checks every value on the host."""

    def __init__(self, env: Env, state_types: ArrayTree, key: Array) -> None:
        self.env, self.name = env, type(env).__name__
        self.rng = np.random.default_rng(np.asarray(random_bits(key, (4,))))
        self.legal, self.live = env.legal_actions, env.live_states
        self.on_device, self.state_types = jax.device_put(env), state_types
        # Each is traced twice, since a side effect happens only while tracing.
        self.copies = {
            method: (self._compile(method), self._compile(method))
            for method in ("reset", "reset_to", "step", "observe")
        }

    def call(self, method: str, *arguments: ArrayTree) -> ArrayTree:
        """One method's results for a batch."""
        bits = self.rng.integers(2**32, size=(_EPISODES, 2), dtype=np.uint32)
        with guards.restored():
            first, second = (copy(self.on_device, bits, *arguments) for copy in self.copies[method])
        if _as_bytes(first) != _as_bytes(second):
            raise ValueError(
                f"{self.name}.{method} gives different results for the same arguments: "
                f"{_USE_THE_KEY}."
            )
        return first

    def play_from(self, wanted: np.ndarray, *, steps: int) -> None:
        state = self.call("reset_to", wanted)
        index = np.asarray(self.call("observe", state))
        if (wrong := index != wanted).any():
            raise ValueError(
                f"{self.name}.reset_to(key, {wanted[wrong][0]}) gives a state whose number is "
                f"{index[wrong][0]}: make reset_to the inverse of observe, or list the states "
                "that no episode acts in as terminal_states."
            )
        self.play(state, "reset_to", steps=max(steps, 1))

    def play(self, state: ArrayTree, method: str, *, steps: int = _MOST_STEPS) -> None:
        """Act at random from the states that `method` gave, until the episodes end."""

        def source(lane: int) -> str:
            return f"{self.name}.step, in state {index[lane]} with action {action[lane]},"

        running = np.ones(_EPISODES, bool)
        index = self._observe(state, running, running, lambda _: f"{self.name}.{method}")
        for _ in range(min(steps, self.env.max_steps)):
            # A lane whose episode has ended borrows a running one's state: `step` must accept it.
            lanes = np.where(running, np.arange(_EPISODES), running.argmax())
            state, legal = _take_lanes(state, lanes), self.legal[index[lanes]]
            action = np.argmax(legal + self.rng.random(legal.shape), -1).astype(np.int32)
            state, reward, terminated = self.call("step", state, action)
            reward, going_on = np.asarray(reward, float), running & ~np.asarray(terminated)
            if (wrong := running & ~np.isfinite(reward)).any():
                lane = int(wrong.argmax())
                raise ValueError(f"{source(lane)} gives the reward {reward[lane]}: keep it finite.")
            index, running = self._observe(state, running, going_on, source), going_on
            if not running.any():
                break

    def _observe(
        self, state: ArrayTree, reached: np.ndarray, acting: np.ndarray, source: Callable[..., str]
    ) -> np.ndarray:
        """The checked number of each lane's state. `source(lane)` says where it came from."""
        index, last = np.asarray(self.call("observe", state)), self.env.num_states - 1
        safe = np.where((index >= 0) & (index <= last), index, 0)
        for wrong, fault in (
            (
                reached & (safe != index),
                f"but states are numbered 0 to {last}, the last state of an episode included: "
                "raise num_states, or keep observe within it",
            ),
            (
                acting & ~self.legal[safe].any(-1),
                "where action_mask leaves no legal action: allow one, or end the episode there",
            ),
            (
                acting & ~self.live[safe],
                "which is in terminal_states, and the episode goes on: end it there, or take the "
                "state out of terminal_states",
            ),
        ):
            if wrong.any():
                lane = int(wrong.argmax())
                raise ValueError(f"{source(lane)} gives state {index[lane]}, {fault}.")
        return index

    def _compile(self, method: str) -> Callable[..., ArrayTree]:
        def call(env: Env, bits: Array, *arguments: ArrayTree) -> ArrayTree:
            if method == "observe":
                return env.observe(*arguments)
            result = call_with_key(getattr(env, method), bits, *arguments)
            if method == "step":
                return cast_like(result[0], self.state_types), *result[1:]
            return cast_like(result, self.state_types)

        return jax.jit(lambda env, *batch: jax.vmap(lambda *one: call(env, *one))(*batch))


@jax.jit
def _take_lanes(state: ArrayTree, lanes: Array) -> ArrayTree:
    return jax.tree.map(lambda leaf: leaf[lanes], state)


def _as_bytes(tree: ArrayTree) -> list[bytes]:
    return [leaf.tobytes() for leaf in jax.tree.leaves(to_host(tree))]


def _global_generators() -> tuple[object, ...]:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position
