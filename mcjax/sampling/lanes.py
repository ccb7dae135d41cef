"""The sampler: lanes that start a new episode as soon as they finish one.

The number of episodes is fixed beforehand, and every episode that starts also finishes, so that
long episodes are as likely to be counted as short ones.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mcjax.backend import batching, compiler, placement
from mcjax.core import Count, Fault
from mcjax.core.draws import random_bits
from mcjax.core.episodes import ACTIVE, CUT, Episodes, Metrics
from mcjax.core.rows import blank, divide_up, read_entry, write_block, write_entry
from mcjax.sampling import lookout
from mcjax.sampling.actor import Actor, Noise, Transitions, choose_lanes
from mcjax.sampling.behavior import WarmStarts
from mcjax.sampling.layout import Layout
from mcjax.sampling.starting import block_of_starts
from mcjax.sampling.stepping import Lanes, Tally, step_lanes
from mcjax.sampling.tails import follow_tails


class Filling(NamedTuple):
    num_rows: Array
    lanes: Lanes
    tally: Tally
    steps: Transitions  # flat
    cut_states: Any  # [slot, lane], as a lane is cut at most once in max_steps rows
    finds: lookout.Finds | None


def share_out(num_episodes: Any, lanes: int) -> Array:
    """How many of the episodes each lane owes."""
    return divide_up(num_episodes - jnp.arange(lanes, dtype=jnp.int32), lanes)


def run_seed(key: Array) -> Array:
    """Two words, from which all of a run's randomness comes."""
    return random_bits(key, (2,))


def key_after(seed: Array, done: Count) -> Array:
    """The key for the episodes that follow `done` others. It depends on nothing else."""
    return jax.random.wrap_key_data(seed + jnp.stack([done.low, done.high]), impl="philox4x32")


def sample(
    seed: Array, done: Count, actor: Actor, owed: Array, layout: Layout
) -> tuple[Episodes, Array]:
    """Sample as many of the episodes `owed` `[lane]` as fit, and return them and the rest."""
    seeds = random_bits(key_after(seed, done), (layout.rows // layout.block, 8))
    num_rows, lanes, tally, steps, cut_states, finds = _fill(seeds, actor, owed, layout)
    steps = Transitions._make(column.reshape(layout.rows, layout.lanes) for column in steps)

    gain, tails = tally.gain.sum(), None
    # Looking for a fault takes a pass over the whole buffer.
    fault = batching.seldom(jnp.isnan(gain), lambda: actor.first_fault(steps), Fault.of)
    # The search goes first, or XLA would copy the flags for it before an algorithm changes them.
    steps, fault = compiler.apart((steps, actor.fault | fault))
    if actor.behavior.follow_tails:
        env_states, cut = cut_states
        tails, fault = follow_tails(seeds[0, 7], actor, env_states, cut, layout.block, fault)
        gain += actor.discount**actor.env.max_steps * tails.returns.sum()

    def at_every_row(slots: Array) -> Array:
        return jnp.repeat(slots, min(actor.env.max_steps, layout.rows), axis=0)[: layout.rows]

    count = (owed - lanes.owed).sum(dtype=jnp.int32)
    weighted = tails is not None and actor.behavior.target is not None
    episodes = Episodes(
        **steps._asdict(),
        behavior_probs=jnp.where(steps.flags & ACTIVE != 0, actor.probability(steps), 1),
        tail_returns=at_every_row(tails.returns) if tails else None,
        tail_log_weights=at_every_row(tails.log_weights) if tails and weighted else None,
        num_rows=num_rows,
        may_revisit=actor.may_revisit,
        discount=actor.discount,
        metrics=Metrics(
            num_episodes=count,
            num_steps=tally.steps.sum(dtype=jnp.int32),
            num_cut=tally.cuts.sum(dtype=jnp.int32),
            mean_return=gain / count,
            unrecorded_steps=(tails.steps if tails else tally.unrecorded_steps).sum(dtype=float),
        ),
        fault=fault,
        size=None,
        sightings=finds and lookout.sightings(finds, actor),
    )
    return episodes, lanes.owed


def _fill(seeds: Array, actor: Actor, owed: Array, layout: Layout) -> Filling:
    """Sample blocks of rows until every lane has stopped."""
    shape = (layout.block, layout.lanes)

    def going(loop: Filling) -> Array:
        row, lanes, *_ = loop
        return (row < layout.rows) & batching.in_any_run(lanes.active(row < layout.window).any())

    def sample_block(loop: Filling) -> Filling:
        row, lanes, tally, steps, cut_states, finds = loop
        number = lax.div(row, jnp.int32(layout.block))
        words = read_entry(seeds, number)
        starts, begin = block_of_starts(actor, words[3:6], shape)

        def step(carry: Any, given: tuple[Noise, Any]) -> tuple[Any, Any]:
            (before, tally, find), (noise, drawn) = carry, given
            start = begin(drawn, noise, before.owed, before.age == 0)
            acting = choose_lanes(before.age == 0, start.env_states, before.env_states)
            lanes = before._replace(env_states=acting)
            lanes, taken = step_lanes(actor, lanes, row + noise.row < layout.window, noise, start)
            if find is not None:
                both = acting, lanes.env_states
                find = lookout.watch(find, actor, words[6], noise.row, layout.block, both, taken)
            return (lanes, tally.add(actor.discount, taken), find), (taken, lanes.env_states)

        turn = lax.rem(number, jnp.int32(lookout.FINDS_A_LANE))
        first = lanes, tally, read_entry(finds, turn)
        given = Noise.of_block(words, shape), starts
        last, (block, reached) = lax.scan(step, first, given, unroll=compiler.unrolled(8))
        lanes, tally, find = last
        if cut_states is not None:
            keep = partial(_remember, actor=actor, first=row, env_states=reached, flags=block.flags)
            cut_states = batching.skippable((tally.cuts > loop.tally.cuts).any(), keep, cut_states)
        # A whole layout has room only for even shares, and starts in turn are numbered by them.
        if not layout.is_whole and getattr(actor.behavior.starts, "turn", None) is None:
            # It matters only if a lane could run out, but with few lanes asking saves nothing.
            needed = layout.lanes <= 32 or lanes.owed.min() <= layout.block
            owed = batching.skippable(needed, partial(_share_again, busy=lanes.age > 0), lanes.owed)
            lanes = lanes._replace(owed=owed)
        steps, finds = write_block(steps, block, number), write_entry(finds, find, turn)
        return Filling(row + layout.block, lanes, tally, steps, cut_states, finds)

    first = _empty(actor, owed, layout)
    if placement.on_cpu() or layout.rows % (2 * layout.block):
        return lax.while_loop(going, sample_block, first)
    # An accelerator waits for its host at each turn, so a turn has two blocks.
    return lax.while_loop(going, partial(lax.fori_loop, 0, 2, lambda _, x: sample_block(x)), first)


def _empty(actor: Actor, owed: Array, layout: Layout) -> Filling:
    behavior, zeros = actor.behavior, jnp.zeros_like(owed)
    on_target = zeros > 0 if behavior.warm_on_target else None
    lanes = Lanes(actor.blank_states(layout.lanes), owed, zeros, on_target)
    tally = Tally(*jnp.zeros((2, layout.lanes)), *jnp.zeros((3, layout.lanes), jnp.int32))
    whole, real = (
        jax.ShapeDtypeStruct((layout.rows, layout.lanes), jnp.result_type(kind))
        for kind in (jnp.int32, float)
    )
    slots = -(-layout.rows // actor.env.max_steps), layout.lanes
    cuts = (actor.blank_states(*slots), jnp.zeros(slots, bool)) if behavior.follow_tails else None
    watched = isinstance(behavior.starts, WarmStarts)
    finds = lookout.no_finds(actor, layout.lanes) if watched else None
    steps = blank(Transitions(whole, whole, real, whole, whole), owed)  # type: ignore[arg-type]
    return Filling(jnp.int32(0), lanes, tally, steps, cuts, finds)


def _share_again(owed: Array, busy: Array) -> Array:
    """Deal out the episodes that have not begun, to idle lanes first, so that all end together."""
    order = jnp.arange(len(owed), dtype=jnp.int32)
    if len(order) <= 128:  # then all pairs take less time than a running sum
        place = order + len(order) * busy
        rank = (place[:, None] < place).sum(0, dtype=jnp.int32)
    else:
        idle = jnp.cumsum(~busy, dtype=jnp.int32)
        rank = jnp.where(busy, idle[-1] + order - idle, idle - 1)
    each, extra = jnp.divmod((owed - busy).sum(dtype=jnp.int32), len(order))
    return busy + each + (rank < extra)


def _remember(cut_states: Any, actor: Actor, first: Array, env_states: Any, flags: Array) -> Any:
    """Keep the `env_states` `[row, lane]` after the cuts of a block that begins at row `first`."""
    rows, lanes = (lax.broadcasted_iota(jnp.int32, flags.shape, axis) for axis in (0, 1))
    slots = lax.div(first + rows, jnp.int32(actor.env.max_steps))
    slots = jnp.where(flags & CUT, slots, len(cut_states[1]))
    return jax.tree.map(
        lambda kept, new: kept.at[slots, lanes].set(new, mode="drop", wrap_negative_indices=False),
        cut_states,
        (env_states, True),
    )
