"""Policy improvement: what every control algorithm shares."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from mcjax.algorithms.base import Estimates, MonteCarlo, as_values, check_initial_values
from mcjax.core import checks
from mcjax.core.counts import Count
from mcjax.core.draws import lookup
from mcjax.core.episodes import Episodes
from mcjax.core.guards import unguarded
from mcjax.core.policies import as_policy, greedy, under_policy, uniform_policy
from mcjax.core.pytree import assign, replace, struct
from mcjax.core.returns import returns
from mcjax.core.rows import Lazy, count_true
from mcjax.envs.base import Env
from mcjax.estimation.cuts import Cuts
from mcjax.estimation.idling import age_of_news, end_some
from mcjax.estimation.table import Table, rounding_error
from mcjax.estimation.visits import Visits
from mcjax.sampling.behavior import MOST_LEAST_STEPS, Behavior, Starts
from mcjax.sampling.reached import Reached

# Larger batches gain no speed, and would delay progress reports.
LARGEST_BATCH = 2**16

# Once the discount has shrunk the rest of an episode to this share, a running mean forgets the
# error of an estimate for that rest as fast as it forgets an old policy.
_SMALL_REST = 0.3

# A state may be in a free loop if it has led to no reward and no end for this share of the run. At
# twice that, it is.
_STALE_NEWS = 1 / 64


@struct
class ControlState:
    q: Table  # [S, A]
    policy: Array  # [S, A], greedy as of the last improvement
    legal: Array  # [S, A]
    discount: Array
    num_episodes: Count
    free_loops: Array  # [], whether a policy could circle for ever and lose nothing
    starts: Starts | None = None  # for exploring starts
    behavior: Array | None = None  # [S, A], for a fixed behaviour policy
    smoothed: tuple[Array, Array] | None = None  # [S, A] each: a recent mean of q, its weight
    steps_used: Count | None = None  # off-policy, the steps whose weight was not 0
    iteration: Any = None  # MC Basic's
    cuts: Cuts | None = None  # what q owes to the values after cuts
    news_age: Array | None = None  # [S], see `age_of_news`
    reached: Reached | None = None  # for warm starts

    @property
    def values(self) -> Array:
        """Q `[S, A]`: the mean returns, and the initial value where there are none."""
        return self.q.mean if self.cuts is None else self.q.mean + self.cuts.correction


@struct
class Greedy(MonteCarlo):
    """Policy improvement, and the value of what follows a cut.

    Args:
        initial_q: one number or `[S, A]`: the value of an action until it is tried.
        initial_policy: `[S, A]` or `[S]`, followed in each state until it is visited.
        ties: `"split"` shares probability among tied actions. `"keep"` stays with the current
            action, or else takes the lowest.
        at_cut: what follows an episode that reaches `max_steps`. With `"bootstrap"` it goes on
            unrecorded, to 256 steps or a discount of 0.3, and the value of the state where it stops
            completes its returns. With `"keep"` nothing does.
    """

    _: dataclasses.KW_ONLY
    initial_q: Any = 0.0
    initial_policy: Any = None
    ties: str = "split"
    at_cut: str = "bootstrap"

    def __post_init__(self) -> None:
        checks.check_choice("ties", self.ties, ("split", "keep"))
        checks.check_choice("at_cut", self.at_cut, ("bootstrap", "keep"))
        assign(self, initial_q=as_values("initial_q", self.initial_q))
        if self.initial_policy is not None:
            assign(self, initial_policy=checks.as_array("initial_policy", self.initial_policy))

    def check(self, env: Env) -> None:
        check_initial_values("initial_q", self.initial_q, (env.num_states, env.num_actions))
        if self.initial_policy is not None:
            as_policy("initial_policy", self.initial_policy, env.legal_actions, env.live_states)

    def blank_state(self, env: Env) -> ControlState:
        legal = jnp.asarray(env.legal_actions)
        q = Table.empty(legal.shape, self.initial_q)
        if self.initial_policy is not None:
            policy = as_policy("initial_policy", self.initial_policy, legal, env.live_states)
        elif self.ties == "split":
            policy = greedy(q.mean, action_mask=legal)
        else:
            policy = uniform_policy(legal)
        discount = jnp.asarray(env.discount, float)
        free_loops = _is_farsighted(discount) & env._can_idle
        state = ControlState(q, policy, legal, discount, Count.of(0), free_loops)
        if self.at_cut == "keep":
            return state
        return replace(state, cuts=Cuts.none(q.mean.shape), news_age=jnp.zeros(env.num_states))

    def greedy_policy(self, q: Array, policy: Array, legal: Array) -> Array:
        """Greedy in `q` `[..., A]`, with ties broken as `ties` says, given the current `policy`."""
        best = greedy(q, action_mask=legal)
        if self.ties == "split":
            return best
        actions = jnp.arange(q.shape[-1])
        rank = jnp.where(best > 0, jnp.where(policy == 1, -1, actions), len(actions))
        return (rank == rank.min(-1, keepdims=True)).astype(float)

    def improved(self, state: ControlState, q: Array) -> Array:
        """The policy made greedy in `q`, in the states that have been visited."""
        visited = state.q.has_weight.any(-1, keepdims=True)
        return jnp.where(visited, self.greedy_policy(q, state.policy, state.legal), state.policy)

    def evaluated_policy(self, state: ControlState) -> Array:
        """The policy whose values Q estimates."""
        return state.policy

    def epsilon_in_q(self, state: ControlState) -> Array | float:
        """How often that policy acts at random."""
        return 0.0

    def recent_gain(self, state: ControlState) -> Array:
        """`[S]`: how much the latest improvements have raised V."""
        raise NotImplementedError

    def acting(self, state: ControlState, policy: Array, **options: Any) -> Behavior:
        """Episodes of `policy`, which go on after a cut as `at_cut` says."""
        least = None
        if self.at_cut == "bootstrap":
            least = jnp.log(_SMALL_REST) / jnp.minimum(jnp.log(state.discount), -1e-9)
        return Behavior(policy, follow_tails=False, least_steps=least, **options)

    def noticing_loops(
        self, state: ControlState, episodes: Episodes
    ) -> tuple[ControlState, Episodes]:
        """The episodes that are caught in a free loop count as ended."""
        if (before := state.news_age) is None:
            return state, episodes

        def look() -> tuple[Array, Array]:
            ages = age_of_news(before, episodes, self.evaluated_policy(state))
            # Few at first, since the states that lead to the loop get the same low returns.
            overdue = ages / (_STALE_NEWS * state.num_episodes.approximate() + 1) - 1
            return ages, end_some(overdue, episodes)

        possible = state.free_loops & (episodes.metrics.num_cut > 0)
        ages, flags = lax.cond(possible, look, lambda: (before, episodes.flags))
        return replace(state, news_age=ages), replace(episodes, flags=flags)

    def rests(self, state: ControlState, episodes: Episodes) -> Lazy | None:
        """`[time, lane]`: the value of the rest, where an episode stops without having ended."""
        if self.at_cut == "keep":
            return None
        v = under_policy(self.evaluated_policy(state), state.values)
        return Lazy(
            lambda is_open, states: jnp.where(is_open, lookup(v, states, mode="clip"), 0),
            episodes.left_open(),
            episodes.next_states,
        )

    def returns(self, state: ControlState, episodes: Episodes) -> Array:
        """G `[time, lane]`."""
        rewards: Any = episodes.rewards
        if (rests := self.rests(state, episodes)) is not None:
            rewards = Lazy(lambda now, rest: now + state.discount * rest, rewards, rests)
        return returns(rewards, state.discount, ends=episodes.stops(), num_rows=episodes.num_rows)

    def with_cuts_of(
        self, cuts: Any, state: ControlState, episodes: Episodes, visits: Visits, log_weights: Any
    ) -> Cuts | None:
        """`cuts`, told of these episodes if their `rests` are large or only initial values."""
        if cuts is None:
            return None

        def has_guesses() -> Array:
            unknown = ~state.q.has_weight.any(-1)
            guessed = Lazy(
                lambda is_open, states: is_open & lookup(unknown, states, mode="clip"),
                episodes.left_open(),
                episodes.next_states,
            )
            return count_true(guessed, episodes.num_rows) > 0

        def add() -> Cuts:
            v = under_policy(self.evaluated_policy(state), state.values)
            return cuts.adding(episodes, visits, log_weights, state.discount, v)

        any_cut, large = episodes.metrics.num_cut > 0, _is_farsighted(state.discount)
        return lax.cond(lax.cond(any_cut & ~large, has_guesses, lambda: any_cut), add, lambda: cuts)

    def settled(self, state: ControlState) -> ControlState:
        """The state with the values after its cuts made to agree with its Q."""
        if state.cuts is None:
            return state
        cuts = state.cuts.settled(state.q, self.evaluated_policy(state), _doublings(state))
        return replace(state, cuts=cuts)

    def noise(self, state: ControlState) -> Array:
        """`[S, A]`: the part of Q's error that comes from the spread of its returns."""
        return state.q.stderr

    def measured(self, state: ControlState) -> tuple[Array, Array, Array]:
        """Q, its standard error and its effective size, each `[S, A]`, but for the cuts' error."""
        return state.values, self.noise(state), state.q.effective_size

    @unguarded
    def estimates(self, state: ControlState) -> Estimates:
        q, stderr, size = self.measured(state)
        q = jnp.where(state.q.has_weight, q, jnp.nan)
        if state.cuts is not None:
            own = jnp.hypot(stderr, rounding_error(q, MOST_LEAST_STEPS))
            evaluated = self.evaluated_policy(state)
            passed_on = state.cuts.stderr(state.q, own, evaluated, _doublings(state))
            stderr = jnp.hypot(stderr, passed_on)
        found = Estimates(q, visits=state.q.visits, q_stderr=stderr, q_effective_size=size)
        return found.under(self.improved(state, q))


def _is_farsighted(discount: Array) -> Array:
    """Whether much of a value can lie beyond the steps that an episode is followed for."""
    return discount**MOST_LEAST_STEPS > _SMALL_REST


def _doublings(state: ControlState) -> Array:
    """Without a discount, no episode is taken to have more steps than the run has episodes."""
    cuts = state.num_episodes.approximate() / MOST_LEAST_STEPS
    return jnp.where(state.discount < 1, 24, jnp.log2(1 + cuts))
