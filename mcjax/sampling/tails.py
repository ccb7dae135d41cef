"""The unrecorded rest of episodes that reached `max_steps`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import batching
from mcjax.core.draws import fast_key, lookup, random_bits
from mcjax.core.faults import TAIL_LIMIT, Cause, Fault
from mcjax.sampling.actor import Actor, Noise, Transitions, choose_lanes

# The rest of an episode is dropped once the discount has shrunk it by this factor.
NEGLIGIBLE = 1e-7


class Tails(NamedTuple):
    """Floats `[lane]`, or `[slot, lane]` once stacked; 0 where no episode was cut."""

    returns: Array
    log_weights: Array
    steps: Array


def follow_tails(
    seed: Array, actor: Actor, env_states: Any, cut: Array, block: int, fault: Fault
) -> tuple[Tails, Fault]:
    """Run on from `env_states` `[slot, lane]` where `cut` holds. The first fault stops it."""

    def follow_slot(fault: Fault, slot: tuple[Array, Any, Array]) -> tuple[Fault, Tails]:
        return batching.seldom(
            slot[2].any() & ~fault.occurred,
            lambda: _follow(fast_key(slot[0]), actor, slot[1], slot[2], block),
            lambda: (fault, Tails(*jnp.zeros((3, cut.shape[1])))),
        )

    def follow_all() -> tuple[Tails, Fault]:
        # Cuts are often rare. Moved to the front, they fill a few slots and leave the rest empty.
        places = jnp.cumsum(cut, dtype=jnp.int32).reshape(cut.shape) - 1
        targets = jnp.divmod(jnp.where(cut, places, cut.size), cut.shape[1])
        packed, is_cut = jax.tree.map(
            lambda leaf, blank: blank.at[targets].set(leaf, mode="drop"),
            (env_states, cut),
            (env_states, jnp.zeros_like(cut)),
        )
        seeds = random_bits(fast_key(seed), (len(cut),))
        found, tails = lax.scan(follow_slot, fault, (seeds, packed, is_cut))
        return Tails._make(jnp.where(cut, field.ravel()[places], 0) for field in tails), found

    return batching.seldom(
        cut.any(), follow_all, lambda: (Tails(*jnp.zeros((3, *cut.shape))), fault)
    )


def _follow(
    key: Array, actor: Actor, env_states: Any, cut: Array, block: int
) -> tuple[Fault, Tails]:
    target, zero = actor.behavior.target, jnp.zeros(cut.shape)
    if target is None:
        shrink, smallest = actor.discount, zero + NEGLIGIBLE
    else:
        # The weight of a long tail is almost always near 0, whatever the discount. Stopping with
        # probability 1 - discount at each step, and not discounting, has the same mean.
        shrink, smallest = jnp.ones(()), 1 - jax.random.uniform(key, cut.shape)
    horizon = jnp.where(actor.discount < 1, jnp.log(smallest) / jnp.log(actor.discount), jnp.inf)

    def step(lanes: tuple[Any, Array, Tails], noise: Noise) -> tuple[Any, Transitions]:
        env_states, active, tails = lanes
        following, step, terminated = actor.step(noise, env_states)
        log_ratio: Any = 0
        if target is not None:
            wanted = lookup(jnp.ravel(target), step.states * actor.env.num_actions + step.actions)
            log_ratio = jnp.log(wanted / actor.probability(step))
        gained = Tails(shrink**tails.steps * step.rewards, log_ratio, zero + 1)
        tails = jax.tree.map(lambda total, new: total + jnp.where(active, new, 0), tails, gained)
        step = step._replace(flags=active * step.flags)
        active &= ~terminated & (tails.steps <= horizon) & (tails.log_weights > -jnp.inf)
        return (choose_lanes(active, following, env_states), active, tails), step

    def follow_block(loop: tuple[Array, Any, Fault]) -> tuple[Array, Any, Fault]:
        done, (env_states, active, tails), _ = loop
        noise = Noise.of_block(random_bits(jax.random.fold_in(key, done), (3,)), (block, len(cut)))
        # Summing each block apart keeps a long tail's return accurate.
        lanes, steps = lax.scan(step, (env_states, active, tails._replace(returns=zero)), noise)
        env_states, active, later = lanes
        lanes = env_states, active, later._replace(returns=tails.returns + later.returns)
        return done + block, lanes, actor.first_fault(steps)

    def going(loop: tuple[Array, Any, Fault]) -> Array:
        done, lanes, fault = loop
        return lanes[1].any() & (done < TAIL_LIMIT) & ~fault.occurred

    # Lanes without a cut borrow a real state: a user's step may not accept a blank one.
    borrowed = jax.tree.map(lambda leaf: leaf[jnp.full(cut.shape, jnp.argmax(cut))], env_states)
    lanes = choose_lanes(cut, env_states, borrowed), cut, Tails(zero, zero, zero)
    _, (env_states, active, tails), fault = lax.while_loop(
        going, follow_block, (jnp.int32(0), lanes, Fault.of())
    )
    stuck = jnp.where(active, actor.observe(env_states), 0).max()
    return fault | Fault.of(Cause.NEVER_ENDS, when=active.any(), state=stuck), tails
