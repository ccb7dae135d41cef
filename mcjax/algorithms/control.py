"""Generalised policy iteration on running means, and the aids that make it find the optimum."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from mcjax.algorithms.base import Estimates, as_values
from mcjax.algorithms.greedy import LARGEST_BATCH, ControlState, Greedy
from mcjax.algorithms.steps import add_one_return, pair_visits
from mcjax.core import checks
from mcjax.core.episodes import ACTIVE, Episodes
from mcjax.core.policies import under_policy
from mcjax.core.pytree import assign, replace, static, struct
from mcjax.core.rows import read_entry
from mcjax.core.schedules import Schedule, as_schedule, value_at
from mcjax.envs.base import Env
from mcjax.estimation.averaging import add_returns
from mcjax.estimation.sequential import Change, walk_back
from mcjax.estimation.table import Table, with_bias
from mcjax.estimation.updates import weighted_update
from mcjax.estimation.visits import VISIT_RULES

SMALLEST_BATCH = 64

# An entry whose returns have faded this much more than is usual has no standard error.
_STALE = 0.03


@struct
class Control(Greedy):
    """Average each batch's returns into Q, then make the policy greedy.

    Args:
        visits: `"first"`, `"every"` or `"initial"`.
        step_size: None for means, or a number or schedule for `Q += step_size * (G - Q)`.
        forgetting: a return from episode n has weight `n ** forgetting`, since old returns came
            from worse policies. 0 gives plain means. It has no effect with a `step_size`.
        smoothing: the reported Q is an average over about this last share of the run. One lucky
            return can make a poor action the best until the next update, and should not be the
            last word. None reports the last Q.
        batch_growth: after n episodes an update takes `batch_growth * sqrt(n)`, and at least 64;
            more on a large table. Larger batches run faster, but let one unlucky policy spoil more
            of the data.
        lag: a long run goes in stages of up to this share of the episodes so far. Two cores
            work on a stage, and see each other's returns when it ends. 0, or a `step_size`, keeps
            the run on one core.
        sequential: update and improve at every step of one episode at a time, as the pseudocode
            does. `batch_growth` and `lag` then have no effect.
    """

    _: dataclasses.KW_ONLY
    visits: str = "first"
    step_size: Schedule | None = None
    forgetting: float = 5.0
    smoothing: Any = 0.06
    batch_growth: float = 2.0
    lag: float = 0.12
    sequential: bool = static(False)
    typical_batch_size = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_choice("visits", self.visits, VISIT_RULES)
        checks.check_not_negative("forgetting", self.forgetting)
        checks.check_not_negative("batch_growth", self.batch_growth)
        checks.check_fraction("lag", self.lag)
        if self.smoothing is not None:
            checks.check_fraction("smoothing", self.smoothing)
            assign(self, smoothing=as_values("smoothing", self.smoothing))
        if self.step_size is not None:
            assign(self, step_size=as_schedule("step_size", self.step_size))

    @classmethod
    def textbook(cls, **options: Any) -> Self:
        """The pseudocode, with every aid turned off. `options` are the constructor's."""
        plain = {"forgetting": 0, "smoothing": None, "batch_growth": 0, "lag": 0}
        return cls(**{**plain, "sequential": True, "ties": "keep", "at_cut": "keep", **options})

    def blank_state(self, env: Env) -> ControlState:
        state = super().blank_state(env)
        q = Table.empty(state.legal.shape, self.initial_q, sticky=self.step_size is not None)
        smoothed = None if self.smoothing is None else (q.mean, jnp.zeros_like(q.mean))
        # Constant steps forget fast enough by themselves, and one step at a time has no batch.
        return replace(state, q=q, smoothed=smoothed, cuts=state.cuts if self.joinable else None)

    def batch_size(self, state: ControlState, asked: int | None) -> Array | int:
        if asked or self.sequential:
            return super().batch_size(state, asked)
        done = state.num_episodes.approximate()
        # Each update passes over the whole table, so a large one needs large batches sooner.
        worth_a_pass = jnp.minimum(done / 16, state.policy.size / 256)
        wanted = self.batch_growth * jnp.maximum(jnp.sqrt(done), worth_a_pass)
        return jnp.clip(wanted, SMALLEST_BATCH, LARGEST_BATCH).astype(jnp.int32)

    def evaluate(self, state: ControlState, episodes: Episodes) -> ControlState:
        before, count = state.num_episodes, episodes.metrics.num_episodes
        step_size = None if self.step_size is None else value_at(self.step_size, before)
        learn = self._learn_in_order if self.sequential else self.learn
        state = replace(state, reached=state.reached and state.reached.adding(episodes.sightings))
        state, episodes = self.noticing_loops(state, episodes)
        state = learn(self._faded(state, count), episodes, step_size)
        state = self.settled(replace(state, num_episodes=before + count))
        latest = state.values, count * state.q.has_weight
        return replace(state, smoothed=state.smoothed and weighted_update(*state.smoothed, *latest))

    def _faded(self, state: ControlState, count: Array) -> ControlState:
        """The state with the weights that its returns will have after `count` more episodes."""
        log_growth = jnp.log1p(count / jnp.maximum(state.num_episodes.approximate(), 1))
        if self.step_size is None:
            fade = -self.forgetting * log_growth
            state = replace(
                state, q=state.q.faded(fade), cuts=state.cuts and state.cuts.faded(fade)
            )
        if state.smoothed is None:
            return state
        kept = jnp.where(count > 0, jnp.exp(-log_growth / self.smoothing), 1)
        return replace(state, smoothed=(state.smoothed[0], kept * state.smoothed[1]))

    def learn(self, state: ControlState, episodes: Episodes, step_size: Any) -> ControlState:
        """Average a batch's returns into Q."""
        visits = pair_visits(episodes, state.policy, self.visits)
        returns = self.returns(state, episodes)
        q = add_returns(state.q, visits, returns, num_rows=episodes.num_rows, step_size=step_size)
        return replace(
            state, q=q, cuts=self.with_cuts_of(state.cuts, state, episodes, visits, None)
        )

    def improve(self, state: ControlState) -> ControlState:
        if self.sequential:
            return state
        return replace(state, policy=self.improved(state, state.values))

    def log_ratio(self, target_prob: Array, behavior_prob: Array) -> Array:
        """How a step changes the weight of the steps before it. On-policy it does not."""
        return jnp.zeros(())

    def _learn_in_order(
        self, state: ControlState, episodes: Episodes, step_size: Any
    ) -> ControlState:
        def visit(tables: list[Any], step: Any, log_weight: Array) -> tuple[list[Change], Array]:
            (q, policy, used), (here, action, behavior_prob, counted, value) = tables, step
            learned = add_one_return(q, (here, action), counted, value, log_weight, step_size)
            values, current, legal = read_entry((q.mean, policy, state.legal), here)
            taken = jnp.arange(len(values)) == action
            values = jnp.where(taken, learned.values.mean, values)
            improved = jnp.where(counted, self.greedy_policy(values, current, legal), current)
            log_weight += self.log_ratio(jnp.where(taken, improved, 0).sum(), behavior_prob)
            return [learned, Change((here,), improved), Change((), used and used + 1)], log_weight

        counted = pair_visits(episodes, state.policy, self.visits).counted
        returns = self.returns(state, episodes)
        columns = episodes.states, episodes.actions, episodes.behavior_probs, counted, returns
        # Off-policy, a step that does not count still changes the weight.
        needed = counted if state.steps_used is None else episodes.flagged(ACTIVE)
        tables = [state.q, state.policy, state.steps_used]
        q, policy, used = walk_back(visit, tables, [2, 1, 0], episodes, columns, needed)
        return replace(state, q=q, policy=policy, steps_used=used)

    @property
    def joinable(self) -> bool:
        """Whether the order of the returns is free, so that `join` can pool them."""
        return self.step_size is None and not self.sequential

    def skipping(self, state: ControlState, count: Array) -> ControlState:
        """The state after `count` more episodes, whose returns it does not get."""
        return replace(self._faded(state, count), num_episodes=state.num_episodes + count)

    def join(self, base: ControlState, earlier: ControlState, later: ControlState) -> ControlState:
        """All the returns of two states that went on from `base`. `later` skipped `earlier`'s."""
        base, earlier = (
            self.skipping(state, state.num_episodes.until(later.num_episodes))
            for state in (base, earlier)
        )
        state = replace(later, q=later.q.merge(earlier.q).without(base.q))
        if later.cuts and earlier.cuts and base.cuts:
            cuts = later.cuts.merge(earlier.cuts).merge(base.cuts, -1)
            state = self.settled(replace(state, cuts=cuts))
        if later.reached and earlier.reached:
            state = replace(state, reached=earlier.reached.merge(later.reached))
        if later.smoothed and earlier.smoothed and base.smoothed:
            both = weighted_update(*later.smoothed, *earlier.smoothed)
            mean, weight = weighted_update(*both, base.smoothed[0], -base.smoothed[1])
            # With little smoothing, nothing is left of `earlier`, which `later` never saw.
            mean = jnp.where(earlier.q.has_weight & (earlier.smoothed[1] == 0), state.values, mean)
            state = replace(state, smoothed=(mean, weight))
        if later.steps_used and earlier.steps_used and base.steps_used:
            used = later.steps_used + earlier.steps_used + -base.steps_used
            state = replace(state, steps_used=used)
        return state

    def noise(self, state: ControlState) -> Array:
        if self.step_size is not None:
            return state.q.stderr_of_steps
        freshness = self._freshness(state)
        return jnp.where(freshness > _STALE, state.q.stderr / jnp.sqrt(freshness), jnp.nan)

    def _freshness(self, state: ControlState) -> Array:
        """The spread of old returns says nothing of today's policy, so they count for less."""
        usual = (self.forgetting + 1) / (2 * self.forgetting + 1)
        return jnp.minimum(2 * state.q.typical_weight / usual, 1)

    def measured(self, state: ControlState) -> tuple[Array, Array, Array]:
        latest, stderr, size = super().measured(state)
        q = latest if state.smoothed is None else state.smoothed[0]
        if self.step_size is not None:
            return q, stderr, size
        freshness = self._freshness(state)
        if state.smoothed is not None:
            # A mean that is still moving is off by its speed times its delay.
            delays = jnp.maximum(self.smoothing * (self.forgetting + 1) * freshness, 1e-3)
            stderr = with_bias(stderr, (latest - q) / delays)
        return q, stderr, size * freshness

    def recent_gain(self, state: ControlState) -> Array:
        before = state.values if state.smoothed is None else state.smoothed[0]
        return under_policy(state.policy, state.values) - under_policy(
            self.improved(state, jnp.where(state.q.has_weight, before, jnp.nan)), before
        )

    def estimates(self, state: ControlState) -> Estimates:
        estimates = super().estimates(state)
        if self.sequential and self.visits == "every":
            # One return at a time cannot be pooled by episode.
            return replace(estimates, q_stderr=None, v_stderr=None)
        return estimates
