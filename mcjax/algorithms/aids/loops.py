"""Leading a greedy policy out of the loops that it would never leave.

Where waiting is free, it has the same Q as the best way on, and noise decides between them. A
policy that waits for ever earns none of that Q. The loop shows in where the actions lead, so that
is where we look: in a task's tables, or by trying the actions of a step function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend.limits import states_that_fit
from mcjax.core.draws import call_with_key, key_words, lookup, random_bits
from mcjax.core.policies import under_policy
from mcjax.core.pytree import strongly_typed
from mcjax.envs import Env, follows_tables
from mcjax.envs.signatures import has_reset_to
from mcjax.results import Estimates
from mcjax.sampling import Reached

# Trials can miss a rare way out, so on their word only a close call is changed.
_CLOSE_CALL_ERRORS, _MOST_PATIENCE = 8, 128

# Whether `(next_state, reward, terminated)` is a way out, from the state of the given number.
IsExit = Callable[[Array, Array, Array, Array], Array]


class _Search(NamedTuple):
    policy: Array  # [S, A]
    free: Array  # [S], the states that are known to be in no loop
    exits: Array  # [S, A], the actions that can lead to one of those, or end the episode
    passes: Array
    idle_passes: Array  # since the last one that freed a state


def leave_loops(
    found: Estimates, key: Array, env: Env, reached: Reached | None, num_steps: Array
) -> Estimates:
    """`found`, with the best action that leads out in the states that its policy would not leave.

    The search takes time in proportion to the `num_steps` that learning took.
    """
    q, policy = found.q, found.policy
    assert q is not None and policy is not None
    v, passes = under_policy(policy, q), 32 + num_steps / (4 * q.size)
    regret = jnp.where(jnp.isnan(q), jnp.inf, v[:, None] - q)
    free = jnp.isnan(v) | ~jnp.asarray(env.live_states)
    if follows_tables(env):
        find_exits, patience = _read_tables(env), jnp.ones(())
        free |= ~(env._can_idle | (env.discount == 1))
    elif reached is not None or has_reset_to(env):
        find_exits, tried = _try_actions(key, env, reached)
        free, patience = free | ~tried, jnp.minimum(passes / 4, _MOST_PATIENCE)
        if found.q_stderr is not None and found.v_stderr is not None:
            noise = jnp.hypot(found.q_stderr, found.v_stderr[:, None]) + 1e-4 * jnp.abs(q)
            regret = jnp.where(regret > _CLOSE_CALL_ERRORS * noise, jnp.inf, regret)
    else:
        return found

    def search_once(search: _Search) -> _Search:
        def is_exit(state: Array, following: Array, reward: Array, terminated: Array) -> Array:
            # A loop does no harm if it pays, or if v promises no more than it earns.
            harmless = (lookup(v, state) <= 0) & ((env.discount < 1) | (reward == 0))
            return (
                terminated | lookup(search.free, following, mode="clip") | (reward > 0) | harmless
            )

        exits = search.exits | find_exits(is_exit, search.passes)
        free = search.free | (exits & (search.policy > 0)).any(-1)
        idle = jnp.where((free != search.free).any(), 0, search.idle_passes + 1)
        search = _Search(search.policy, free, exits, search.passes + 1, idle)
        return lax.cond(idle >= patience, lambda: _take_best_exits(search, regret), lambda: search)

    def going(search: _Search) -> Array:
        return ~search.free.all() & (search.idle_passes < patience) & (search.passes < passes)

    first = _Search(policy, free, jnp.zeros(q.shape, bool), jnp.int32(0), jnp.int32(0))
    return found.under(lax.while_loop(going, search_once, first).policy)


def _take_best_exits(search: _Search, regret: Array) -> _Search:
    """Change the states that lose least by it. That may free the others."""
    regret = jnp.where(search.exits & ~search.free[:, None], regret, jnp.inf)
    least = regret.min(-1)
    changed = (least <= 2 * jnp.maximum(least.min(), 0)) & (least < jnp.inf)
    best = jax.nn.one_hot(regret.argmin(-1), regret.shape[1], dtype=float)
    return search._replace(
        policy=jnp.where(changed[:, None], best, search.policy),
        free=search.free | changed,
        idle_passes=jnp.where(changed.any(), 0, search.idle_passes),
    )


def _read_tables(env: Any) -> Callable[[IsExit, Array], Array]:
    def find_exits(is_exit: IsExit, number: Array) -> Array:
        possible, *outcomes = env._outcomes()
        states = jnp.arange(env.num_states)[:, None, None]
        return (possible & is_exit(states, *outcomes)).any(-1)

    return find_exits


def _try_actions(
    key: Array, env: Env, reached: Reached | None
) -> tuple[Callable[[IsExit, Array], Array], Array]:
    """Each call takes every action once in each state. Also gives the states `[S]` that it has."""
    legal, live = jnp.asarray(env.legal_actions), jnp.asarray(env.live_states)
    if reached is None:
        numbers = jnp.where(live, jnp.arange(env.num_states, dtype=jnp.int32), -1)
    else:
        numbers = reached.numbers
    # An empty slot borrows a real state, since a user's step may not accept a blank one.
    slots = jnp.where(numbers >= 0, jnp.arange(len(numbers)), numbers.argmax())

    def try_one(is_exit: IsExit, words: Array, slot: Array) -> Array:
        number = numbers[slot]
        if reached is None:
            state = strongly_typed(call_with_key(env.reset_to, ~words[0], number))
        else:
            structure = jax.tree.structure(env._state_types())
            state = jax.tree.unflatten(structure, [leaf[slot] for leaf in reached.leaves])

        def act(own_words: Array, action: Array) -> Array:
            taken = jnp.where(legal[number, action], action, legal[number].argmax()).astype("int32")
            following, reward, terminated = call_with_key(env.step, own_words, state, taken)
            outcome = env.observe(following), jnp.asarray(reward, float), terminated
            return legal[number, action] & is_exit(number, *outcome)

        return jax.vmap(act)(words, jnp.arange(env.num_actions, dtype=jnp.int32))

    def find_exits(is_exit: IsExit, number: Array) -> Array:
        words = key_words(random_bits(jax.random.fold_in(key, number), (2,)), legal[slots].shape)
        at_once = min(max(states_that_fit(env._state_types()) // env.num_actions, 1), len(slots))
        found = lax.map(lambda case: try_one(is_exit, *case), (words, slots), batch_size=at_once)
        return jnp.zeros_like(legal).at[numbers[slots]].max(found)

    return find_exits, jnp.zeros_like(live).at[numbers].max(numbers >= 0)
