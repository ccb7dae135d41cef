"""Generating one episode at a time, for algorithms whose policy changes after each."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.core import checks
from mcjax.core.counts import Count
from mcjax.core.draws import below, key_words, random_bits
from mcjax.core.episodes import ACTIVE, TERMINATED, Metrics
from mcjax.core.faults import TAIL_LIMIT, Cause, Fault
from mcjax.core.pytree import cast_like
from mcjax.core.rows import only_if, read_entry, write_entry
from mcjax.core.trajectory import Step, Trajectory
from mcjax.sampling.actor import FAULTY, Actor, Noise, Transitions
from mcjax.sampling.behavior import WarmStarts
from mcjax.sampling.entering import none_entered, way_in
from mcjax.sampling.lanes import key_after
from mcjax.sampling.tails import NEGLIGIBLE

# Random words are drawn many at a time, which is several times faster.
_POOL = 64

# Bits of a step's flags, beside those of the `Actor`.
_BAD_POLICY, _NEVER_ENDS = 2048, 4096


class _Pool(NamedTuple):
    words: Array  # [_POOL]
    used: Array  # words taken so far, from this pool and those before it


class _Path(NamedTuple):
    """The latest episode. A stamp rises from episode to episode, and falls within one."""

    steps: tuple[Array, Array, Array, Array]  # [time]: states, actions, rewards, probabilities
    state_stamps: Array  # [S], the highest stamp so far: that of the latest first visit
    pair_stamps: Array  # [S, A]


class Walk(NamedTuple):
    """What a `Walker` carries from episode to episode."""

    pool: _Pool
    path: _Path
    entered: Array | None  # [S]
    last: Transitions  # the latest step, as scalars
    episodes: Array
    steps: Array
    cuts: Array
    gain: Array
    unrecorded_steps: Array

    @property
    def went_wrong(self) -> Array:
        return self.last.flags & (FAULTY | _BAD_POLICY | _NEVER_ENDS) != 0

    def metrics(self) -> Metrics:
        mean_return = self.gain / self.episodes
        return Metrics(self.episodes, self.steps, self.cuts, mean_return, self.unrecorded_steps)


class _Episode(NamedTuple):
    walk: Walk
    env_states: chex.ArrayTree  # of one lane
    time: Array
    fade: Array  # the discount of the next reward
    gain: Array
    tail: tuple[Array, Array]  # the same two, counted from the cut


class Walker:
    """The episodes of an `actor`'s task that follow `done` others in the run of this `seed`."""

    def __init__(self, actor: Actor, seed: Array, done: Count) -> None:
        behavior = actor.behavior
        if behavior.least_steps is not None or isinstance(behavior.starts, WarmStarts):
            raise ValueError("A sequential algorithm has no least_steps and no warm starts.")
        self._actor, self._max_steps = actor, actor.env.max_steps
        self._starts, self._seeds = behavior.starts, random_bits(key_after(seed, done), (5,))

    def begin(self) -> Walk:
        env, whole, real = self._actor.env, jnp.int32(0), jnp.zeros(())
        # The last slot takes the steps after a cut.
        steps = jax.tree.map(lambda x: jnp.full(self._max_steps + 1, x), (whole, whole, real, real))
        stamps = jnp.full(env.num_states, whole), jnp.full((env.num_states, env.num_actions), whole)
        pool, last = _Pool(jnp.zeros(_POOL, jnp.uint32), whole), (whole, whole, real, whole, whole)
        counts = whole, whole, whole, real, real
        return Walk(pool, _Path(steps, *stamps), none_entered(env), Transitions(*last), *counts)

    def generate(
        self, walk: Walk, action_probs: Callable[[Array], Array]
    ) -> tuple[Walk, Trajectory]:
        """One episode, which takes its actions by `action_probs(state)` `[A]`."""
        actor, max_steps, tails = self._actor, self._max_steps, self._actor.behavior.follow_tails
        pool, bits = self._draw(walk.pool)
        env_states, forced = self._start(bits, pool.used)
        first_stamp = (walk.episodes + 1) * (max_steps + 1)

        def take_step(episode: _Episode) -> _Episode:
            walk, env_states, time, fade, gain, (tail_fade, tail_gain) = episode
            pool, bits = self._draw(walk.pool)
            state = jnp.clip(actor.observe(env_states)[0], 0, actor.env.num_states - 1)
            probs = action_probs(state)
            chex.assert_shape(probs, (actor.env.num_actions,), custom_message="action_probs")
            action, prob, total = _choose(probs, bits)
            if forced is not None:
                action, prob = jnp.where(time == 0, forced, action), jnp.where(time == 0, 1, prob)

            noise = Noise(self._seeds[1:3], pool.used, bits[None])
            env_states, *moved = actor.move(noise, env_states, lambda _: action[None])
            step, terminated = jax.tree.map(lambda lane: lane[0], moved)
            sound = jnp.abs(total - 1) <= checks.ROW_SUM_TOLERANCE
            flags = ACTIVE * (time < max_steps) | TERMINATED * terminated | _BAD_POLICY * ~sound
            if tails:
                flags |= _NEVER_ENDS * (~terminated & (time >= max_steps + TAIL_LIMIT - 1))
                tail_gain += jnp.where(time < max_steps, 0, tail_fade * step.rewards)
                tail_fade *= jnp.where(time < max_steps, 1, actor.discount)
            step = step._replace(flags=jnp.int32(step.flags | flags))

            slot = jnp.minimum(time, max_steps)
            path = _Path(
                write_entry(walk.path.steps, (state, action, step.rewards, prob), slot),
                _raise(walk.path.state_stamps, first_stamp - slot, state),
                _raise(walk.path.pair_stamps, first_stamp - slot, state, action),
            )
            entered = walk.entered
            if entered is not None:
                entered = _raise(entered, way_in(step.flags), step.next_states)
            walk = walk._replace(pool=pool, path=path, entered=entered, last=step)
            fade, gain = fade * actor.discount, gain + fade * step.rewards
            return _Episode(walk, env_states, time + 1, fade, gain, (tail_fade, tail_gain))

        def going(episode: _Episode) -> Array:
            ended = (episode.walk.last.flags & TERMINATED != 0) | episode.walk.went_wrong
            return ~ended & (episode.tail[0] > NEGLIGIBLE if tails else episode.time < max_steps)

        walk = walk._replace(pool=pool, last=walk.last._replace(flags=jnp.int32(0)))
        nothing = jnp.ones(()), jnp.zeros(())
        first = _Episode(walk, env_states, jnp.int32(0), *nothing, nothing)
        walk, _, time, _, gain, (_, rest) = lax.while_loop(going, take_step, first)

        def step_at(time: Array) -> Step:
            state, action, reward, prob = read_entry(walk.path.steps, time)
            new_state = read_entry(walk.path.state_stamps, state) == first_stamp - time
            new_pair = read_entry(walk.path.pair_stamps, state, action) == first_stamp - time
            return Step(time, state, action, reward, prob, new_state, new_pair)

        length = jnp.minimum(time, max_steps)
        after = walk._replace(
            episodes=walk.episodes + 1,
            steps=walk.steps + length,
            cuts=walk.cuts + ((time > max_steps) | (walk.last.flags & TERMINATED == 0)),
            gain=walk.gain + gain,
            unrecorded_steps=walk.unrecorded_steps + (time - length),
        )
        return after, Trajectory(length, rest, step_at)

    def fault(self, walk: Walk) -> Fault:
        last = walk.last
        return (
            self._actor.fault
            | self._actor.first_fault(jax.tree.map(jnp.atleast_2d, last))
            | Fault.of(Cause.BAD_POLICY, when=last.flags & _BAD_POLICY != 0, state=last.states)
            | Fault.of(Cause.NEVER_ENDS, when=last.flags & _NEVER_ENDS != 0, state=last.next_states)
        )

    def _draw(self, pool: _Pool) -> tuple[_Pool, Array]:
        place = pool.used & (_POOL - 1)

        def refill(_: Array) -> Array:
            words = self._seeds[3:] + jnp.stack([jnp.uint32(pool.used), jnp.uint32(0)])
            return random_bits(jax.random.wrap_key_data(words, impl="philox4x32"), (_POOL,))

        words = only_if(place == 0, refill, pool.words)
        return _Pool(words, pool.used + 1), read_entry(words, place)

    def _start(self, bits: Array, number: Array) -> tuple[chex.ArrayTree, Array | None]:
        """The first state of an episode, and the first action of an exploring start."""
        actor, words = self._actor, key_words(self._seeds[1:3], (1,), number)
        if self._starts is None:
            return actor.reset_each(words, bits[None]), None
        pair = read_entry(self._starts.pairs, below(bits, self._starts.count))
        width = jnp.int32(actor.env.num_actions)
        env_states = actor.reset_to(words, lax.div(pair, width)[None])
        return cast_like(env_states, actor.env._state_types()), lax.rem(pair, width)


def _choose(probs: Array, bits: Array) -> tuple[Array, Array, Array]:
    """An action, its probability, and the sum of `probs` `[A]`."""
    draw = jnp.int32(bits >> 8).astype(float) * 2.0**-24

    def consider(action: Array, loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        prob, (chosen, its_prob, total) = read_entry(probs, jnp.int32(action)), loop
        takes = (prob > 0) & (total <= draw)
        return jnp.where(takes, action, chosen), jnp.where(takes, prob, its_prob), total + prob

    loop = jnp.int32(0), jnp.ones(()), jnp.zeros(())
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(probs)), consider, loop)


def _raise(table: Array, value: Array, *index: Array) -> Array:
    return write_entry(table, jnp.maximum(read_entry(table, *index), value), *index)
