"""The tables of an `MDP`: checking them, and deriving on the host what the sampler needs."""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

from mcjax.core import checks
from mcjax.envs.alias import build_alias, pack_alias

# A lane that cannot begin two episodes within this many rows needs only one start for them.
SHARED_ROWS = 4

# A place in the alias tables must fit 32 bits.
MAX_OUTCOMES = 2**29


class Outcomes(NamedTuple):
    """A task as the user gives it."""

    probs: chex.Array  # [S, A, K]
    next_states: chex.Array  # [S, A, K]
    rewards: chex.Array  # [S, A, K]
    terminated: chex.Array  # [S, A, K]
    start_probs: chex.Array  # [S]
    action_mask: chex.Array  # [S, A]


class Derived(NamedTuple):
    """Alias tables and the kinds of state."""

    # [S * A * K, word]. An outcome has its link and its reward. The link is twice the next state,
    # plus 1 if the outcome terminates.
    moves: chex.Array
    starts: chex.Array  # [S, word]
    only_start: chex.Array  # [], the start state if there is just one, else -1
    never_brief: chex.Array  # [], whether every episode has at least SHARED_ROWS steps
    live: chex.Array  # [S]
    terminal: chex.Array  # [S]
    has_cycle: chex.Array  # [], whether an episode can come back to a state
    can_idle: chex.Array  # [], whether an episode might go on for ever at no cost


def check_shapes(outcomes: Outcomes) -> None:
    shape = outcomes.probs.shape
    if len(shape) != 3 or 0 in shape:
        raise ValueError(f"probs has shape {shape}; it must be [states, actions, outcomes].")
    if (size := math.prod(shape)) > MAX_OUTCOMES:
        raise ValueError(
            f"probs lists {size:,} outcomes, above the limit of {MAX_OUTCOMES:,}: write the task "
            "as a step function."
        )
    for name in ("next_states", "rewards", "terminated"):
        checks.check_shape(name, getattr(outcomes, name), shape, "[states, actions, outcomes]")
    checks.check_shape("start_probs", outcomes.start_probs, shape[:1], "[states]")
    checks.check_shape("action_mask", outcomes.action_mask, shape[:2], "[states, actions]")


def clean(outcomes: Outcomes) -> Outcomes:
    """Check the values, and return float64 copies whose rows sum to 1.

    The outcomes of an illegal action may be all zero; it then ends the episode with no reward.
    """
    probs, next_states, rewards, terminated, start_probs, legal = outcomes
    for name, flags in (("terminated", terminated), ("action_mask", legal)):
        checks.check_entries(name, flags, (flags != 0) & (flags != 1), "give True or False")
    legal, num_states = legal.astype(bool), len(probs)
    checks.check_distributions("probs", probs, required=legal)
    checks.check_distributions("start_probs", start_probs)
    checks.check_entries(
        "rewards",
        rewards,
        ~(np.abs(rewards) <= np.finfo(np.float32).max),
        "rewards must be finite in float32; rule an action out with action_mask",
    )
    possible = probs > 0
    in_range = (next_states >= 0) & (next_states < num_states) & (next_states % 1 == 0)
    remedy = f"state numbers are whole numbers from 0 to {num_states - 1}"
    checks.check_entries("next_states", next_states, possible & ~in_range, remedy)

    empty = ~possible.any(-1)
    probs, rewards, terminated = probs.astype(float), rewards.astype(float), terminated.astype(bool)
    probs[empty, 0], rewards[empty, 0], terminated[empty, 0] = 1, 0, True
    probs /= probs.sum(-1, keepdims=True)
    next_states = np.where(in_range, next_states, 0).astype(np.int32)
    start_probs = start_probs / start_probs.sum(dtype=float)
    return Outcomes(probs, next_states, rewards, terminated, start_probs, legal)


def derive(outcomes: Outcomes, dtype: np.dtype) -> Derived:
    """The sampler's tables for clean `outcomes`, with rewards of type `dtype`."""
    live, terminal, has_cycle = _classify_states(outcomes)
    if (stuck := live & ~outcomes.action_mask.any(-1)).any():
        raise ValueError(
            f"action_mask leaves no legal action in state {np.argmax(stuck)}, which episodes "
            "reach: allow one, or mark the outcomes that lead there as terminated."
        )
    links = (2 * outcomes.next_states + outcomes.terminated).astype(np.int32, copy=False)
    thresholds, choices = build_alias(outcomes.probs.reshape(-1, outcomes.probs.shape[-1]))
    columns = (column.ravel()[choices] for column in (links, outcomes.rewards.astype(dtype)))
    starts = np.flatnonzero(outcomes.start_probs)
    return Derived(
        pack_alias(thresholds, *columns),
        pack_alias(*build_alias(outcomes.start_probs[None])),
        np.int32(starts[0] if len(starts) == 1 else -1),
        _never_brief(outcomes),
        live,
        terminal,
        has_cycle,
        has_cycle and _can_idle(outcomes, live),
    )


def derive_when_known(outcomes: Outcomes) -> Derived:
    """Derive the sampler's tables on the host, once the traced values exist.

    Nothing can be raised by then, so bad tables give NaN rewards, which training reports.
    """
    dtype, shape = jnp.result_type(float), outcomes.probs.shape
    ones, starts = np.ones(shape), np.ones(shape[0]) / shape[0]
    stand_in = Outcomes(ones / shape[2], 0 * ones, ones, ones, starts, ones[..., 0])
    spoiled = derive(clean(stand_in)._replace(rewards=np.nan * ones), dtype)

    def on_host(known: Outcomes) -> Derived:
        try:
            return derive(clean(jax.tree.map(np.asarray, known)), dtype)
        except ValueError:
            return spoiled

    return jax.pure_callback(on_host, spoiled, outcomes, vmap_method="sequential")


def reachable(sources: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Booleans `[S]`: the states that edges `tails -> heads` lead to from `sources` `[S]`."""
    size, roots = len(sources), np.flatnonzero(sources).astype(np.int32)
    # One extra node that leads to every source makes this a single search.
    edges = np.append(tails, np.full_like(roots, size)), np.append(heads, roots)
    graph = sparse.csr_array((np.ones(len(edges[0]), bool), edges), (size + 1, size + 1))
    reached = np.zeros(size + 1, bool)
    reached[csgraph.breadth_first_order(graph, size, return_predecessors=False)] = True
    return reached[:size]


def _classify_states(outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray, np.bool_]:
    """The live states, the terminal ones, and whether there is a cycle."""
    possible = (outcomes.probs > 0) & outcomes.action_mask[..., None]
    onward, size = possible & ~outcomes.terminated, len(possible)
    tails = np.repeat(np.arange(size, dtype=np.int32), onward.sum((1, 2)))
    heads = outcomes.next_states[onward]
    live = reachable(outcomes.start_probs > 0, tails, heads)
    entered = np.zeros_like(live)
    entered[outcomes.next_states[possible & live[:, None, None]]] = True
    graph = sparse.csr_array((np.ones(len(tails), bool), (tails, heads)), (size, size))
    components, _ = csgraph.connected_components(graph, connection="strong")
    return live, entered & ~live, np.any(tails == heads) | (components < size)


def _never_brief(outcomes: Outcomes) -> np.bool_:
    here = outcomes.start_probs > 0
    for _ in range(SHARED_ROWS - 1):
        possible = (outcomes.probs[here] > 0) & outcomes.action_mask[here, :, None]
        if (possible & outcomes.terminated[here]).any():
            return np.False_
        here = np.bincount(outcomes.next_states[here][possible], minlength=len(here)) > 0
    return np.True_


def _can_idle(outcomes: Outcomes, live: np.ndarray) -> np.bool_:
    """Whether free actions can keep an episode among some states. In doubt, it says yes."""
    possible = outcomes.probs > 0
    free = outcomes.action_mask & ~(possible & outcomes.terminated).any(-1)
    free &= np.einsum("sak,sak->sa", outcomes.probs, outcomes.rewards) >= 0
    states, next_states, possible = free.nonzero()[0], outcomes.next_states[free], possible[free]
    inside = live
    for _ in range(20):
        stays = inside[states] & (inside[next_states] | ~possible).all(-1)
        inside, before = np.bincount(states[stays], minlength=len(live)) > 0, inside
        if (inside == before).all():
            break
    return inside.any()
