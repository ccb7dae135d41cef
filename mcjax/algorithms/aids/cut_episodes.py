"""Completing the returns of episodes that reach `max_steps`, with `at_cut="bootstrap"`.

Such an episode goes on unrecorded for a while, and V where it stops stands for the rest. Each
`policy` here is the one whose values Q estimates.
"""

import jax.numpy as jnp
from jax import Array

from mcjax.algorithms.control_state import ControlState
from mcjax.backend.batching import seldom, seldom_changed
from mcjax.core import Episodes, replace
from mcjax.core.policies import under_policy
from mcjax.core.rows import any_true
from mcjax.envs import Env
from mcjax.estimation import Visits
from mcjax.estimation.cuts import Cuts
from mcjax.estimation.idling import age_of_news, end_some
from mcjax.estimation.table import rounding_error
from mcjax.sampling.behavior import MOST_LEAST_STEPS, Behavior

# Once the discount has shrunk the rest of an episode to this share, a running mean forgets the
# error of an estimate for that rest as fast as it forgets an old policy.
_SMALL_REST = 0.3

# A state may be in a free loop if it has led to no reward and no end for this share of the run. At
# twice that, it is.
_STALE_NEWS = 1 / 64


def prepare(state: ControlState, env: Env, at_cut: str) -> ControlState:
    state = replace(state, free_loops=_is_farsighted(state.discount) & env._can_idle)
    if at_cut == "keep":
        return state
    return replace(state, cuts=Cuts.none(state.legal.shape), news_age=jnp.zeros(env.num_states))


def going_on(behavior: Behavior, state: ControlState, at_cut: str) -> Behavior:
    """`behavior`, with its cut episodes followed as far as `at_cut` says."""
    least = jnp.log(_SMALL_REST) / jnp.minimum(jnp.log(state.discount), -1e-9)
    return replace(behavior, follow_tails=False, least_steps=None if at_cut == "keep" else least)


def final_values(state: ControlState, policy: Array, at_cut: str) -> Array | None:
    """V `[S]`, which completes the episodes that stop without having ended."""
    return None if at_cut == "keep" else under_policy(policy, state.values)


def end_free_loops(
    state: ControlState, episodes: Episodes, policy: Array
) -> tuple[ControlState, Episodes]:
    """The episodes that are caught in a loop which pays nothing count as ended."""
    if (before := state.news_age) is None:
        return state, episodes

    def look(tables: tuple[Array, Array]) -> tuple[Array, Array]:
        before, so_far = tables[0], replace(episodes, flags=tables[1])
        ages = age_of_news(before, so_far, policy)
        # Few at first, since the states that lead to the loop get the same low returns.
        overdue = ages / (_STALE_NEWS * state.num_episodes.approximate() + 1) - 1
        return ages, end_some(overdue, so_far)

    possible = state.free_loops & (episodes.metrics.num_cut > 0)
    ages, flags = seldom_changed(possible, look, (before, episodes.flags))
    return replace(state, news_age=ages), replace(episodes, flags=flags)


def note_debts(
    state: ControlState,
    episodes: Episodes,
    visits: Visits,
    v: Array | None,
    log_weights: Array | None = None,
) -> Cuts | None:
    """`state.cuts`, with what these returns owe to `v`, if that is much or only initial values."""
    if (cuts := state.cuts) is None or v is None:
        return None

    def has_guesses() -> Array:
        guessed = episodes.where_left_open(~state.q.has_weight.any(-1))
        return any_true(guessed, episodes.num_rows)

    any_cut, large = episodes.metrics.num_cut > 0, _is_farsighted(state.discount)
    return seldom(
        seldom(any_cut & ~large, has_guesses, lambda: any_cut),
        lambda: cuts.adding(episodes, visits, log_weights, state.discount, v),
        lambda: cuts,
    )


def correct_means(state: ControlState, policy: Array) -> ControlState:
    """Make the values that completed the cut returns agree with today's Q."""
    return replace(
        state, cuts=state.cuts and state.cuts.settled(state.q, policy, _doublings(state))
    )


def with_their_error(state: ControlState, q: Array, stderr: Array, policy: Array) -> Array:
    """`stderr` `[S, A]`, with the error that those values pass on to `q`."""
    if state.cuts is None:
        return stderr
    own = jnp.hypot(stderr, rounding_error(q, MOST_LEAST_STEPS))
    return jnp.hypot(stderr, state.cuts.stderr(state.q, own, policy, _doublings(state)))


def _is_farsighted(discount: Array) -> Array:
    """Whether much of a value can lie beyond the steps that an episode is followed for."""
    return discount > _SMALL_REST ** (1 / MOST_LEAST_STEPS)


def _doublings(state: ControlState) -> Array:
    """Without a discount, no episode is taken to have more steps than the run has episodes."""
    cuts = state.num_episodes.approximate() / MOST_LEAST_STEPS
    return jnp.where(state.discount < 1, 24, jnp.log2(1 + cuts))
