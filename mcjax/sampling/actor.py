"""One step of every lane: choose actions, step the environment, and check what it returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mcjax.backend import compiler
from mcjax.core import Cause, Fault, checks
from mcjax.core.draws import call_with_key, fast_key, lookup, random_bits
from mcjax.core.policies import uniform_policy
from mcjax.core.pytree import cast_like, strongly_typed
from mcjax.envs import MDP, Env, follows_tables
from mcjax.sampling.behavior import Behavior, WarmStarts

# Which policy a lane follows at a step.
BEHAVE, ACT_UNIFORMLY, FOLLOW_TARGET = 0, 1, 2

# Bits of `Transitions.flags` that only the sampler reads. The first two hold that choice.
UNIFORM, ON_TARGET, FAULTY, BAD_START = 128, 256, 512, 1024


class Transitions(NamedTuple):
    """Steps as they are sampled: `[lane]` arrays, or `[time, lane]` once stacked."""

    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    flags: Array


class Noise(NamedTuple):
    """The randomness of one row of a block."""

    seed: Array  # [2], the block's own, for the environment
    row: Array  # []
    bits: Array  # [lane], for the actions

    @staticmethod
    def of_block(words: Array, shape: tuple[int, int]) -> Noise:
        """From three random `words`, with a leading axis for `lax.scan`."""
        seeds = jnp.broadcast_to(words[1:3], (shape[0], 2))
        rows = jnp.asarray(np.arange(shape[0], dtype=np.int32))
        return Noise(seeds, rows, random_bits(fast_key(words[0]), shape))


class Actor:
    """An environment and a behaviour, prepared for stepping many lanes."""

    def __init__(self, env: Env, behavior: Behavior) -> None:
        if behavior.least_steps is not None and behavior.follow_tails:
            raise ValueError("least_steps takes the place of tails: also pass follow_tails=False.")
        chex.assert_shape(behavior.policy, (env.num_states, env.num_actions))
        self.env, self.behavior = env, behavior
        self.discount = jnp.asarray(env.discount, float)
        self.on_tables = follows_tables(env)
        self._dynamics: Any = MDP if self.on_tables else Env
        self.may_revisit = jnp.bool(env._derived.has_cycle if self.on_tables else True)  # type: ignore[attr-defined]
        self._live = jnp.asarray(env.live_states)
        policy, legal = jnp.asarray(behavior.policy, float), jnp.asarray(env.legal_actions)
        uniform, target = uniform_policy(legal), behavior.target
        # A bad row of a traced target is NaN.
        checked = policy if target is None else jnp.where(jnp.isnan(target), jnp.nan, policy)
        self.fault = _check_numbers(checked, legal, self._live, self.discount)
        # Policies are stacked, so that a lane picks its own by an offset.
        policies = [policy, uniform] if isinstance(behavior.starts, WarmStarts) else [policy]
        if target is not None and (behavior.least_steps is not None or behavior.warm_on_target):
            policies = [policy, uniform, jnp.asarray(target, float)]
        bounds = _bounds(jnp.concatenate(policies))
        self._thresholds = bounds[:, :-1].ravel()
        # Rounding moves a tiny probability by enough to bias an importance weight.
        drawn = jnp.diff(bounds[: len(policy)]).astype(float) / 2.0**31
        own = jnp.where(policy < 1e-4, drawn, policy)
        self._probs = jnp.concatenate([own, uniform, *policies[2:]]).ravel()

    def reset(self, seed: Array, shape: tuple[int, int]) -> Any:
        return strongly_typed(self._dynamics._reset_many(self.env, seed, shape))

    def blank_states(self, *shape: int) -> Any:
        types = self.env._state_types()
        return jax.tree.map(lambda leaf: jnp.zeros((*shape, *leaf.shape), leaf.dtype), types)

    def reset_each(self, words: Array, bits: Array) -> Any:
        """A first state for each lane. Tables use its `bits`, and a step function its `words`."""
        if isinstance(self.env, MDP) and self.on_tables:
            return self.env._start(bits)
        return strongly_typed(jax.vmap(lambda own: call_with_key(self.env.reset, own))(words))

    def reset_to(self, words: Array, indices: Array) -> Any:
        return jax.vmap(lambda *lane: call_with_key(self.env.reset_to, *lane))(words, indices)

    def observe(self, env_states: Any) -> Array:
        return jax.vmap(self.env.observe)(env_states).astype(jnp.int32)

    def inside(self, indices: Array) -> Array:
        """State numbers that are safe to look up. `move` reports those that were not."""
        return indices if self.on_tables else jnp.clip(indices, 0, self.env.num_states - 1)

    def probability(self, steps: Transitions) -> Array:
        """The probability that each step's action had."""
        rows = steps.states + self.env.num_states * ((steps.flags & (UNIFORM | ON_TARGET)) >> 7)
        return lookup(self._probs, rows * self.env.num_actions + steps.actions)

    def step(
        self, noise: Noise, env_states: Any, mode: Any = BEHAVE, forced: Array | None = None
    ) -> tuple[Any, Transitions, Array]:
        """Return the next environment states, the step, and where it terminated.

        `mode` `[lane]` says which policy to follow. A lane that acts uniformly takes the action
        `forced`, if that is given.
        """

        def choose(states: Array) -> Array:
            if forced is None:
                return self._choose(noise.bits, states + self.env.num_states * mode)
            return jnp.where(mode == ACT_UNIFORMLY, forced, self._choose(noise.bits, states))

        following, step, terminated = self.move(noise, env_states, choose)
        return following, step._replace(flags=step.flags | UNIFORM * mode), terminated

    def move(
        self, noise: Noise, env_states: Any, choose: Callable[[Array], Array]
    ) -> tuple[Any, Transitions, Array]:
        """`step`, with the actions that `choose` gives for the states' numbers `[lane]`."""
        env, indices = self.env, self.observe(env_states)
        actions = compiler.apart(choose(states := self.inside(indices)))
        outcome = self._dynamics._step_many(env, *noise, env_states, actions)
        following, rewards, terminated = outcome if self.on_tables else compiler.apart(outcome)
        following = cast_like(following, env_states)
        rewards, next_states = rewards.astype(float), self.observe(following)

        faulty, flags = ~jnp.isfinite(rewards), jnp.int32(0)
        if not self.on_tables:
            faulty |= (indices != states) | (next_states < 0) | (next_states >= env.num_states)
            if env.action_mask is not None or env.terminal_states is not None:
                faulty |= ~lookup(self._live, states)
            next_states = jnp.where(indices != states, indices, next_states)
            flags |= BAD_START * (indices != states)
        flags |= FAULTY * faulty
        return (
            following,
            Transitions(states, actions, rewards, next_states, flags),
            terminated.astype(bool),
        )

    def _choose(self, bits: Array, rows: Array) -> Array:
        """A branch-free binary search for the last action whose threshold the draw reaches."""
        first = place = jnp.uint32(rows * self.env.num_actions)
        remaining = self.env.num_actions
        while remaining > 1:
            half = remaining // 2
            middle = compiler.apart(place + half)
            place = jnp.where(bits >> 1 >= lookup(self._thresholds, middle), middle, middle - half)
            remaining -= half
        return jnp.int32(place - first)

    def first_fault(self, steps: Transitions) -> Fault:
        """The earliest faulty step among `steps` `[time, lane]`."""

        def locate() -> Fault:
            place = jnp.argmax(faulty.ravel())
            step = Transitions._make(column.ravel()[place] for column in steps)
            outside = (step.next_states < 0) | (step.next_states >= self.env.num_states)
            cause = jnp.where(outside, int(Cause.BAD_STATE), int(Cause.BAD_REWARD))
            cause = jnp.where(self._live[step.states], cause, int(Cause.NO_ACTION))
            cause = jnp.where(step.flags & BAD_START != 0, int(Cause.BAD_START), cause)
            return Fault.of(
                cause,
                state=step.states,
                action=step.actions,
                index=step.next_states,
                value=step.rewards,
            )

        if self.on_tables:  # these are sound, and unless they are read they need not be kept
            steps = steps._replace(next_states=steps.states)
        faulty = steps.flags & FAULTY != 0
        return lax.cond(faulty.any(), locate, Fault.of)


def choose_lanes(chosen: Array, these: Any, others: Any) -> Any:
    """`where` for pytrees whose leaves have the lanes first."""

    def choose(this: Array, other: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * (other.ndim - 1)), this, other)

    return jax.tree.map(choose, cast_like(these, others), others)


def _bounds(policy: Array) -> Array:
    """`[S, A + 1]`: where each action's share of the 31-bit integers begins, and the last ends.

    An action has a share if and only if its probability is above 0.
    """
    shares = jnp.maximum(policy * (2.0**31 + 2.0**20) + 0.5, 2 * (policy > 0)).astype(jnp.uint32)
    ends = jnp.pad(jnp.cumsum(shares, -1, dtype=jnp.uint32), ((0, 0), (1, 0)))
    # The shares add up to a little too much, and each gives back in proportion to its size.
    total = ends[:, -1:]
    excess = (total - np.uint32(2**31)).astype(float) / total.astype(float) * 2.0**32
    shrunk = ends - lax.mulhi(ends, jnp.broadcast_to(jnp.ceil(excess).astype("uint32"), ends.shape))
    return jnp.where(ends == total, np.uint32(2**31), shrunk)


def _check_numbers(policy: Array, legal: Array, live: Array, discount: Array) -> Fault:
    """Catch what the host could not, because it was traced."""
    mass = jnp.where((policy == 0) | (legal & (policy > 0)), policy, jnp.nan).sum(-1)
    wrong = live & ~(jnp.abs(mass - 1) <= checks.ROW_SUM_TOLERANCE)
    first = jnp.where(wrong, jnp.arange(len(live)), len(live)).min()
    outside = ~((discount >= 0) & (discount <= 1))
    return Fault.of(Cause.BAD_DISCOUNT, when=outside, value=discount) | Fault.of(
        Cause.BAD_POLICY, when=first < len(live), state=first
    )
