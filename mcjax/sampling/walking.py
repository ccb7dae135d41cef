"""Generating one episode at a time, for algorithms whose policy changes after each."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import compiler
from mcjax.backend.batching import only_if
from mcjax.core import Count, Step, Trajectory, checks
from mcjax.core.draws import below, fast_key, key_words, random_bits
from mcjax.core.episodes import ACTIVE, TERMINATED, Metrics
from mcjax.core.faults import TAIL_LIMIT, Cause, Fault
from mcjax.core.policies import uniform_policy
from mcjax.core.pytree import cast_like
from mcjax.core.rows import read_entry, write_entry
from mcjax.sampling.actor import BAD_START, FAULTY, Actor, Noise, Transitions, choose_lanes
from mcjax.sampling.behavior import WarmStarts
from mcjax.sampling.entering import none_entered, way_in
from mcjax.sampling.lanes import key_after
from mcjax.sampling.tails import NEGLIGIBLE

# Random words are drawn many at a time, which is several times faster. Up to this many are set
# aside for an episode, so that its steps need not ask whether any are left.
_MOST_SET_ASIDE, _SPARE_WORDS = 1024, 1024

# Bits of a step's flags, beside those of the `Actor`.
_BAD_POLICY, _NEVER_ENDS = 2048, 4096
_WRONG = FAULTY | _BAD_POLICY | _NEVER_ENDS


# A policy's row `[A]`, given a state's number and the uniform policy's row there.
ActionProbs = Callable[[Array, Array], Array]


class _Pool(NamedTuple):
    words: Array  # [word]
    first: Array  # the number of the first of them
    used: Array  # and that of the next to use


class _Episode(NamedTuple):
    """The episode under way, or the latest."""

    env_states: chex.ArrayTree  # of one lane
    time: Array
    flags: Array  # of the latest step
    path: tuple[Array, Array, Array, Array]  # [time]: states, actions, rewards, probabilities
    # [S, A]. Stamps rise from episode to episode and fall within one, so the highest so far is that
    # of the latest first visit.
    stamps: Array
    entered: Array | None  # [S]
    pool: _Pool
    gain: tuple[Array, Array]  # the discount of the next reward, and the return so far
    tail: tuple[Array, Array] | None  # the same, counted from the cut


class Walk(NamedTuple):
    """What a `Walker` carries from episode to episode."""

    latest: _Episode
    episodes: Array
    steps: Array
    cuts: Array
    gain: Array
    unrecorded_steps: Array

    @property
    def went_wrong(self) -> Array:
        return self.latest.flags & _WRONG != 0

    def metrics(self) -> Metrics:
        mean_return = self.gain / self.episodes
        return Metrics(self.episodes, self.steps, self.cuts, mean_return, self.unrecorded_steps)


class Walker:
    """The episodes of an `actor`'s task that follow `done` others in the run of this `seed`."""

    def __init__(self, actor: Actor, seed: Array, done: Count) -> None:
        behavior = actor.behavior
        starts = behavior.starts
        if isinstance(starts, WarmStarts) or (starts and starts.turn is not None):
            raise ValueError("A sequential algorithm can have only random exploring starts.")
        if behavior.least_steps is not None:
            raise ValueError("A sequential algorithm follows tails, or stops: drop least_steps.")
        self._actor, self._max_steps, self._tails = (
            actor,
            actor.env.max_steps,
            behavior.follow_tails,
        )
        self._uniform = uniform_policy(actor.env.legal_actions)
        self._starts, self._seeds = starts, random_bits(key_after(seed, done), (3,))
        self._set_aside = 0 if self._tails or self._max_steps > _MOST_SET_ASIDE else self._max_steps

    def begin(self) -> Walk:
        env, whole, real = self._actor.env, jnp.int32(0), jnp.zeros(())
        # The last slot takes the steps after a cut.
        path = jax.tree.map(lambda x: jnp.full(self._max_steps + 1, x), (whole, whole, real, real))
        stamps = jnp.zeros((env.num_states, env.num_actions), jnp.int32)
        size = _SPARE_WORDS + 2 * self._set_aside
        pool = _Pool(jnp.zeros(size, jnp.uint32), whole - size, whole)
        states, tail = self._actor.blank_states(1), (real, real) if self._tails else None
        blank = _Episode(
            states, whole, whole, path, stamps, none_entered(env), pool, (real, real), tail
        )
        return Walk(blank, whole, whole, whole, real, real)

    def generate(self, walk: Walk, action_probs: ActionProbs) -> tuple[Walk, Trajectory]:
        """One episode, which takes its actions by `action_probs`."""
        max_steps, first_stamp = self._max_steps, (walk.episodes + 1) * (self._max_steps + 1)
        pool, bits = _take(self._refilled(walk.latest.pool, 1 + self._set_aside))
        env_states, forced = self._start(bits, pool.used)
        zero, nothing = jnp.int32(0), (jnp.ones(()), jnp.zeros(()))
        first = walk.latest._replace(env_states=env_states, time=zero, flags=zero, pool=pool)
        first = first._replace(gain=nothing, tail=first.tail and nothing)

        def going(episode: _Episode) -> Array:
            worth_it = (
                episode.time < max_steps if episode.tail is None else episode.tail[0] > NEGLIGIBLE
            )
            return (episode.flags & (TERMINATED | _WRONG) == 0) & worth_it

        step = functools.partial(self._step, action_probs, forced, first_stamp)
        episode = lax.while_loop(going, step, first)
        length, rest = (
            jnp.minimum(episode.time, max_steps),
            episode.tail[1] if episode.tail else jnp.zeros(()),
        )

        def step_at(time: Array) -> Step:
            state, action, reward, prob = read_entry(episode.path, time)
            new_state = read_entry(episode.stamps, state).max() == first_stamp - time
            new_pair = read_entry(episode.stamps, state, action) == first_stamp - time
            return Step(time, state, action, reward, prob, new_state, new_pair)

        after = Walk(
            latest=episode,
            episodes=walk.episodes + 1,
            steps=walk.steps + length,
            cuts=walk.cuts + ((episode.time > max_steps) | (episode.flags & TERMINATED == 0)),
            gain=walk.gain + episode.gain[1],
            unrecorded_steps=walk.unrecorded_steps + (episode.time - length),
        )
        return after, Trajectory(length, rest, self._actor.discount, step_at)

    def fault(self, walk: Walk) -> Fault:
        actor, episode = self._actor, walk.latest
        slot = jnp.minimum(episode.time - 1, self._max_steps)
        state, action, reward, _ = read_entry(episode.path, slot)
        reached = actor.observe(episode.env_states)[0]
        last = Transitions(state, action, reward, reached, episode.flags)
        return (
            actor.fault
            | actor.first_fault(jax.tree.map(jnp.atleast_2d, last))
            | Fault.of(Cause.BAD_POLICY, when=episode.flags & _BAD_POLICY != 0, state=state)
            | Fault.of(Cause.NEVER_ENDS, when=episode.flags & _NEVER_ENDS != 0, state=reached)
        )

    def _step(
        self,
        action_probs: ActionProbs,
        forced: Array | None,
        first_stamp: Array,
        episode: _Episode,
    ) -> _Episode:
        actor, max_steps = self._actor, self._max_steps
        before, time, _, path, stamps, entered, pool, gain, tail = episode
        pool, bits = _take(pool if self._set_aside else self._refilled(pool, 1))
        state = actor.inside(actor.observe(before))[0]

        def probs() -> Array:
            row = jnp.asarray(action_probs(state, read_entry(self._uniform, state)), float)
            chex.assert_shape(row, (actor.env.num_actions,), custom_message="action_probs")
            return row

        action = compiler.apart(_choose(probs(), bits))
        prob = jnp.where(action < 0, 0, read_entry(probs(), action))
        action = jnp.maximum(action, 0)
        if forced is not None:
            action, prob = jnp.where(time == 0, forced, action), jnp.where(time == 0, 1, prob)

        noise = Noise(self._seeds[1:], pool.used, bits[None])
        after, *moved = actor.move(noise, before, lambda _: action[None])
        step, terminated = jax.tree.map(lambda lane: lane[0], moved)

        def onward(fade: Array, total: Array) -> tuple[Array, Array]:
            return fade * actor.discount, total + fade * step.rewards

        flags, slot = step.flags | TERMINATED * terminated | _BAD_POLICY * ~(prob > 0), time
        if tail is not None:
            flags |= _NEVER_ENDS * (~terminated & (time >= max_steps + TAIL_LIMIT - 1))
            tail = jax.tree.map(functools.partial(jnp.where, time < max_steps), tail, onward(*tail))
            slot = jnp.minimum(time, max_steps)
        if entered is not None:
            entered = _raise(entered, way_in(flags | ACTIVE * (time < max_steps)), step.next_states)
            after = choose_lanes(flags & BAD_START != 0, before, after)  # for `fault` to name it
        path = write_entry(path, (state, action, step.rewards, prob), slot)
        stamps = _raise(stamps, first_stamp - slot, state, action)
        return _Episode(
            after, time + 1, jnp.int32(flags), path, stamps, entered, pool, onward(*gain), tail
        )

    def _refilled(self, pool: _Pool, needed: int) -> _Pool:
        def refill(_: tuple[Array, Array]) -> tuple[Array, Array]:
            key = fast_key(self._seeds[0] + jnp.uint32(pool.used))
            return random_bits(key, pool.words.shape), pool.used

        is_short = pool.used - pool.first > len(pool.words) - needed
        return _Pool(*only_if(is_short, refill, (pool.words, pool.first)), pool.used)

    def _start(self, bits: Array, number: Array) -> tuple[chex.ArrayTree, Array | None]:
        """The first state of an episode, and the first action of an exploring start."""
        actor, words = self._actor, key_words(self._seeds[1:], (1,), number)
        if self._starts is None:
            return actor.reset_each(words, bits[None]), None
        pair = read_entry(self._starts.pairs, below(bits, self._starts.count))
        width = jnp.int32(actor.env.num_actions)
        env_states = actor.reset_to(words, lax.div(pair, width)[None])
        return cast_like(env_states, actor.env._state_types()), lax.rem(pair, width)


def _take(pool: _Pool) -> tuple[_Pool, Array]:
    return pool._replace(used=pool.used + 1), read_entry(pool.words, pool.used - pool.first)


def _choose(probs: Array, bits: Array) -> Array:
    """The last action whose share of `probs` `[A]` begins below a draw; -1 unless they sum to 1."""
    draw = jnp.int32(bits >> 8).astype(float) * 2.0**-24

    def consider(action: Array, loop: tuple[Array, Array]) -> tuple[Array, Array]:
        prob, (chosen, begins) = read_entry(probs, action), loop
        return jnp.where((begins <= draw) & (prob > 0), jnp.int32(action), chosen), begins + prob

    first = jnp.int32(0), probs[0]
    chosen, total = lax.fori_loop(1, len(probs), consider, first, unroll=len(probs) <= 16)
    return jnp.where(jnp.abs(total - 1) <= checks.ROW_SUM_TOLERANCE, chosen, -1)


def _raise(table: Array, value: Array, *index: Array) -> Array:
    return write_entry(table, jnp.maximum(read_entry(table, *index), value), *index)
