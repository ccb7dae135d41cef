"""`rollout`: a batch of whole episodes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mcjax.backend import batching, limits, sizes
from mcjax.core import Count, Episodes, checks, replace, unguarded
from mcjax.envs import Env, check_settings
from mcjax.envs.check import check_under_guards
from mcjax.envs.signatures import check_signatures
from mcjax.sampling.actor import Actor
from mcjax.sampling.behavior import Behavior, as_behavior
from mcjax.sampling.lanes import run_seed, sample, share_out
from mcjax.sampling.layout import Layout, Needs, check_room, whole_layout

# An eager call starts with at most this much room, and asks for more only if it runs out.
_FIRST_STEP_SLOTS = 2**22


@unguarded
def rollout(key: Array, env: Env, policy: Any, *, num_episodes: int) -> Episodes:
    """Sample exactly `num_episodes` whole episodes.

    Args:
        key: a JAX random key.
        env: the task.
        policy: `[S, A]` probabilities, `[S]` action numbers, or an algorithm's `behavior(state)`.
            With a plain policy, an episode that reaches `env.max_steps` goes on unrecorded, so
            that its return is whole. `Behavior(policy, follow_tails=False)` stops it there.
        num_episodes: static under `jit`, where the arrays have room for the worst case.

    An eager call raises an error if the environment misbehaves. A traced one sets `.fault` and
    gives NaN rewards.
    """
    checks.check_key(key)
    check_settings(env)
    limits.check_table_size(env.num_states, env.num_actions)
    checks.check_integers("env", env)
    checks.check_integers("max_steps", env.max_steps)
    num_episodes = checks.check_count("num_episodes", num_episodes)
    behavior = as_behavior("policy", policy, env)

    check_under_guards(env)
    needs = Needs.of(env, behavior, _one_state.eval_shape(env), sizes.for_one_run())
    whole = whole_layout(num_episodes, needs)
    remedy = "Ask for fewer episodes at a time, lower max_steps, or use train, which needs no room"
    limits.check_buffer_size(num_episodes, remedy)
    traced = checks.is_tracing(key, env, behavior)
    rows = whole.rows if traced else max(_FIRST_STEP_SLOTS // whole.lanes, 1)
    while True:
        rows = min(rows, whole.rows)
        check_room(layout := Layout(whole.lanes, rows, rows), needs, remedy)
        episodes = _rollout(key, env, behavior, num_episodes, layout)
        if traced:
            break
        episodes.fault.raise_if_any()
        if (finished := int(episodes.metrics.num_episodes)) == num_episodes:
            break
        # The same key gives the same episodes with more room. Powers of two compile less often.
        rows = 2 ** int(1.05 * rows * num_episodes / max(finished, num_episodes / 64)).bit_length()
    return replace(episodes, size=num_episodes)


@jax.jit
def _one_state(env: Env) -> Any:
    """Its `eval_shape` is cached, so that an eager call traces the environment only once."""
    check_signatures(env)
    return jax.tree.map(jnp.zeros_like, env._state_types())


@functools.partial(jax.jit, static_argnames="layout")
def _rollout(
    key: Array, env: Env, behavior: Behavior, num_episodes: int, layout: Layout
) -> Episodes:
    def run() -> Episodes:
        owed = share_out(num_episodes, layout.lanes)
        episodes, _ = sample(run_seed(key), Count.of(0), Actor(env, behavior), owed, layout)
        rewards = jnp.where(episodes.fault.occurred, jnp.nan, episodes.rewards)
        return replace(episodes, rewards=rewards)

    return batching.run_by_run(run)
