"""A short trial of a policy from the task's own starts: where it goes, and what it earns."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import compiler, limits
from mcjax.core.draws import IN_BOUNDS, lookup, random_bits
from mcjax.core.policies import soften
from mcjax.envs import Env
from mcjax.sampling import Behavior
from mcjax.sampling.actor import Actor, Noise, choose_lanes

LANES, _BLOCK = 64, 16

# An episode stops once the discount has shrunk its rest to this share.
_SMALL_REST = 0.01


class Trial(NamedTuple):
    """Means over the episodes. The claimed values complete those that had not ended."""

    occupancy: chex.Array  # [S], discounted visits
    claimed: chex.Array  # the value of the first state
    shortfall: chex.Array  # that value less the return
    shortfall_stderr: chex.Array
    stuck: (
        chex.Array
    )  # not a mean: the share of lanes whose episode has lasted for most of the trial
    num_steps: chex.Array  # in each lane


class _Lanes(NamedTuple):
    """Fields are `[lane]`."""

    env_states: chex.ArrayTree
    age: Array
    fade: Array  # the discount of the next reward
    shortfall: Array  # of the current episode
    sums: tuple[Array, ...]  # of 1, the claims, the shortfalls and their squares


def try_policy(env: Env, policy: Array, v: Array, num_steps: int, epsilon: float = 0.0) -> Trial:
    """Follow `policy` `[S, A]` for `num_steps` in each lane, and set its returns beside `v`.

    It acts at random with probability `epsilon`.
    """
    return jax.device_get(_try_policy(env, policy, v, num_steps, epsilon))


@compiler.tuned_jit
def _try_policy(env: Env, policy: Array, v: Array, num_steps: int, epsilon: float) -> Trial:
    policy = soften(policy, epsilon, env.legal_actions)
    actor, key = Actor(env, Behavior(policy)), jax.random.key(0, impl="philox4x32")
    width = min(LANES, max(limits.states_that_fit(env._state_types()) // _BLOCK, 1))
    shape, v = (_BLOCK, width), jnp.nan_to_num(v)

    def step(lanes: _Lanes, given: tuple[Noise, Any]) -> tuple[_Lanes, Any]:
        (noise, resets), begins = given, lanes.age == 0
        following, taken, ended = actor.step(noise, choose_lanes(begins, resets, lanes.env_states))
        here, there = lookup(v, taken.states), lookup(v, taken.next_states, mode="clip")
        fade, before = jnp.where(begins, 1, lanes.fade), jnp.where(begins, 0, lanes.shortfall)
        missed = fade * (here - taken.rewards - jnp.where(ended, 0, actor.discount * there))
        gains = (
            begins.astype(float),
            jnp.where(begins, here, 0),
            missed,
            missed * (2 * before + missed),
        )
        going = ~ended & (fade * actor.discount > _SMALL_REST)
        sums = jax.tree.map(jnp.add, lanes.sums, gains)
        age = jnp.where(going, lanes.age + 1, 0)
        lanes = _Lanes(following, age, fade * actor.discount, before + missed, sums)
        return lanes, (taken.states, fade)

    def add_block(number: Array, loop: tuple[_Lanes, Array]) -> tuple[_Lanes, Array]:
        words = random_bits(jax.random.fold_in(key, number), (5,))
        given = Noise.of_block(words, shape), actor.reset(words[3:], shape)
        lanes, (states, fades) = lax.scan(step, loop[0], given)
        return lanes, loop[1].at[states.ravel()].add(fades.ravel(), **IN_BOUNDS)

    zero, blocks = jnp.zeros(width), lax.div(jnp.int32(num_steps), jnp.int32(_BLOCK))
    lanes = _Lanes(actor.blank_states(width), jnp.zeros(width, jnp.int32), zero, zero, (zero,) * 4)
    lanes, visits = lax.fori_loop(jnp.int32(0), blocks, add_block, (lanes, jnp.zeros_like(v)))
    count, claimed, shortfall, square = jnp.stack(lanes.sums).sum(-1)
    stderr = jnp.sqrt(jnp.maximum(square - shortfall**2 / count, 0)) / count
    stuck = (2 * lanes.age > blocks * _BLOCK).mean(dtype=float)
    return Trial(visits / count, claimed / count, shortfall / count, stderr, stuck, blocks * _BLOCK)
