"""One row of the sampler: how each lane's episode goes on, stops or begins, and what it adds up."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from mcjax.backend import compiler
from mcjax.core.episodes import ACTIVE, CUT, FIRST, GOES_ON, LAST, OPEN, TERMINATED
from mcjax.sampling.actor import ACT_UNIFORMLY, FAULTY, FOLLOW_TARGET, Actor, Noise, Transitions
from mcjax.sampling.behavior import MOST_LEAST_STEPS
from mcjax.sampling.starting import Start

# Bits of the flags that only this file reads: the lane is in an episode, and this is its last row.
_RUNS, _STOPS = 2048, 4096


class Lanes(NamedTuple):
    """The sampler's carry. Fields are `[lane]`."""

    env_states: Any
    owed: Array  # episodes still to finish
    age: Array  # steps of the current episode
    on_target: Array | None  # whether the current episode follows the target

    def active(self, may_start: Array) -> Array:
        return jnp.minimum(self.owed, self.age + may_start) > 0


class Tally(NamedTuple):
    """What each lane has sampled. Fields are `[lane]`."""

    fade: Array  # the discount of the next reward
    gain: Array  # the sum of the episodes' returns, or NaN after a fault
    steps: Array
    unrecorded_steps: Array
    cuts: Array

    def add(self, discount: Array, step: Transitions) -> Tally:
        recorded, fade = step.flags & ACTIVE != 0, jnp.where(step.flags & FIRST, 1, self.fade)
        return Tally(
            fade * discount,
            jnp.where(step.flags & FAULTY, jnp.nan, self.gain + fade * step.rewards),
            self.steps + recorded,
            self.unrecorded_steps + (step.flags & GOES_ON != 0),
            self.cuts + (step.flags & CUT != 0),
        )


def step_lanes(
    actor: Actor, lanes: Lanes, may_start: Array, noise: Noise, start: Start
) -> tuple[Lanes, Transitions]:
    """One step of all lanes. Idle ones keep restarting, so none steps on from a terminal state."""
    behavior, mode, on_target = actor.behavior, start.mode, lanes.on_target
    if on_target is not None:
        on_target &= lanes.age > 0
        mode = jnp.where(on_target, FOLLOW_TARGET, mode)
        on_target |= mode == ACT_UNIFORMLY
    if behavior.least_steps is not None and behavior.target is not None:
        mode = jnp.where(lanes.age < actor.env.max_steps, mode, FOLLOW_TARGET)

    env_states, step, terminated = actor.step(noise, lanes.env_states, mode, start.actions)

    flags = step.flags | _flags(actor, lanes.age + 1, terminated)
    flags = compiler.apart(jnp.int32(jnp.where(lanes.active(may_start), flags, 0)))
    age = jnp.where(flags & (_RUNS | _STOPS) == _RUNS, lanes.age + 1, 0)
    lanes = Lanes(env_states, lanes.owed - (flags & _STOPS != 0), age, on_target)
    return lanes, step._replace(rewards=jnp.where(flags, step.rewards, 0), flags=flags)


def _flags(actor: Actor, age: Array, terminated: Array) -> Array:
    """Those of an episode's step number `age`. They are kept as numbers, as booleans are slower."""
    max_steps, least = actor.env.max_steps, actor.behavior.least_steps
    recorded = ACTIVE | FIRST * (age == 1)
    recorded |= jnp.where(terminated, TERMINATED, CUT * (age == max_steps))
    if least is None:
        return _RUNS | recorded | _STOPS * (recorded & LAST != 0)
    length = jnp.maximum(jnp.minimum(least, MOST_LEAST_STEPS).astype(jnp.int32), max_steps)
    onward = jnp.where(age < length, GOES_ON * (age >= max_steps), OPEN | _STOPS)
    return _RUNS | recorded * (age <= max_steps) | jnp.where(terminated, _STOPS, onward)
