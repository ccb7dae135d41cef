"""What the control algorithms share: average returns into Q, then act greedily in it."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from mcjax.algorithms.base import Estimates, MonteCarlo, as_values, check_initial_values
from mcjax.algorithms.steps import add_one_return, pair_visits
from mcjax.core import checks
from mcjax.core.counts import Count
from mcjax.core.episodes import Episodes
from mcjax.core.policies import as_policy, greedy, uniform_policy
from mcjax.core.pytree import assign, replace, static, struct
from mcjax.core.rows import map_rows
from mcjax.core.schedules import Schedule, as_schedule, value_at
from mcjax.envs.base import Env
from mcjax.estimation.averaging import add_returns
from mcjax.estimation.sequential import read_entry, walk_back, write_entry
from mcjax.estimation.table import Table
from mcjax.estimation.visits import VISIT_RULES

# Larger batches gain no speed, and would delay progress reports.
LARGEST_BATCH = 2**16


@struct
class ControlState:
    q: Table  # [S, A]
    policy: Array  # [S, A], greedy as of the last improvement
    legal: Array  # [S, A]
    discount: Array
    num_episodes: Count
    average: Table | None  # [S, A], of q over the run
    extra: Any  # what one algorithm alone needs


@struct
class Greedy(MonteCarlo):
    """Policy improvement, and the value of what follows a cut.

    Args:
        initial_q: one number or `[S, A]`: the value of an action until it is tried.
        initial_policy: `[S, A]` or `[S]`, followed in each state until it is visited.
        ties: `"split"` shares probability among tied actions. `"keep"` stays with the current
            action, or else takes the lowest.
        at_cut: what follows an episode that reaches `max_steps`: the current Q (`"bootstrap"`;
            nothing at discount 1, where a loop would keep its own value) or nothing (`"keep"`).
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
        else:
            policy = (
                greedy(q.mean, action_mask=legal) if self.ties == "split" else uniform_policy(legal)
            )
        return ControlState(
            q, policy, legal, jnp.asarray(env.discount, float), Count.of(0), None, None
        )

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

    def values_at_cut(self, state: ControlState, episodes: Episodes, policy: Array) -> Array | None:
        """`[time, lane]`: the value of following `policy` after each step, if it is a cut."""
        if self.at_cut == "keep":
            return None
        values = jnp.where(state.discount < 1, (policy * state.q.mean).sum(-1), 0)
        rows = jnp.where(episodes.metrics.num_cut > 0, episodes.num_rows, 0)
        return map_rows(
            lambda states: values.at[states].get(mode="clip"), episodes.next_states, rows
        )

    def estimates(self, state: ControlState) -> Estimates:
        q = (state.average or state.q).estimate
        policy = self.improved(state, q)

        def under_policy(values: Array) -> Array:
            return jnp.where(policy > 0, policy * values, 0).sum(-1)

        stderr, size = state.q.stderr, state.q.effective_size
        return Estimates(
            q,
            under_policy(q),
            policy,
            state.q.visits,
            stderr,
            under_policy(stderr),
            size,
            under_policy(size),
        )


@struct
class Control(Greedy):
    """Generalised policy iteration on running means.

    Args:
        visits: `"first"`, `"every"` or `"initial"`.
        step_size: None for means, or a number or schedule for `Q += step_size * (G - Q)`.
        forgetting: a return from episode n has weight `n ** forgetting`, since old returns came
            from worse policies. 0 gives plain means. It has no effect with a `step_size`.
        averaging: the reported Q is an average of Q over the run, in which episode n has weight
            `n ** averaging`. None reports the last Q.
        batch_growth: an update takes this share of the episodes so far, and at least 64.
        sequential: update and improve at every step of one episode at a time, as the pseudocode
            does.
    """

    _: dataclasses.KW_ONLY
    visits: str = "first"
    step_size: Schedule | None = None
    forgetting: float = 8.0
    averaging: float | None = 3.0
    batch_growth: float = 1 / 256
    sequential: bool = static(False)
    typical_batch_size = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_choice("visits", self.visits, VISIT_RULES)
        checks.check_fraction("batch_growth", self.batch_growth)
        checks.check_size("forgetting", self.forgetting)
        if self.averaging is not None:
            checks.check_size("averaging", self.averaging)
            assign(self, averaging=as_values("averaging", self.averaging))
        if self.step_size is not None:
            assign(self, step_size=as_schedule("step_size", self.step_size))

    @classmethod
    def textbook(cls, **options: Any) -> Self:
        """The pseudocode, with every aid turned off. `options` are the constructor's."""
        plain = {"forgetting": 0, "averaging": None, "batch_growth": 0, "sequential": True}
        return cls(**{**plain, "ties": "keep", "at_cut": "keep", **options})

    def blank_state(self, env: Env) -> ControlState:
        state = super().blank_state(env)
        return replace(
            state,
            q=Table.empty(state.legal.shape, self.initial_q, sticky=self.step_size is not None),
            average=None if self.averaging is None else Table.empty(state.legal.shape),
        )

    def batch_size(self, state: ControlState, asked: int | None) -> Array | int:
        if asked or self.sequential:
            return super().batch_size(state, asked)
        wanted = self.batch_growth * state.num_episodes.approximate()
        return jnp.clip(wanted, 64, LARGEST_BATCH).astype(jnp.int32)

    def evaluate(self, state: ControlState, episodes: Episodes) -> ControlState:
        before, count = state.num_episodes, episodes.metrics.num_episodes
        log_growth = jnp.log1p(count / jnp.maximum(before.approximate(), 1))
        step_size = None if self.step_size is None else value_at(self.step_size, before)
        if step_size is None:
            state = replace(state, q=state.q.faded(-self.forgetting * log_growth))
        learn = self._learn_in_order if self.sequential else self.learn
        state = replace(learn(state, episodes, step_size), num_episodes=before + count)
        if state.average is None or self.averaging is None:
            return state
        latest = Table.single(state.q.mean, jnp.log(count), state.q.has_weight)
        return replace(
            state, average=state.average.faded(-self.averaging * log_growth).merge(latest)
        )

    def improve(self, state: ControlState) -> ControlState:
        return (
            state if self.sequential else replace(state, policy=self.improved(state, state.q.mean))
        )

    def evaluated_policy(self, state: ControlState) -> Array:
        """The policy whose values Q estimates."""
        return state.policy

    def returns(self, state: ControlState, episodes: Episodes) -> Array:
        at_cut = self.values_at_cut(state, episodes, self.evaluated_policy(state))
        return episodes.step_returns(state.discount, at_cut)

    def learn(
        self, state: ControlState, episodes: Episodes, step_size: Array | None
    ) -> ControlState:
        """Average a batch's returns into Q."""
        visits, returns = (
            pair_visits(episodes, state.policy, self.visits),
            self.returns(state, episodes),
        )
        q = add_returns(state.q, visits, returns, num_rows=episodes.num_rows, step_size=step_size)
        return replace(state, q=q)

    def log_ratio(self, target_prob: Array, behavior_prob: Array) -> Array:
        """How a step changes the weight of the steps before it. On-policy it does not."""
        return jnp.zeros(())

    def _learn_in_order(
        self, state: ControlState, episodes: Episodes, step_size: Array | None
    ) -> ControlState:
        def visit(tables: tuple[Table, Array], step: Any, log_weight: Array) -> tuple[Any, Array]:
            q, policy = tables
            here, action, behavior_prob, pair, counted, value = step
            q = add_one_return(q, pair, counted, value, log_weight, step_size)
            values, current, legal = read_entry((q.mean, policy, state.legal), here)
            improved = jnp.where(counted, self.greedy_policy(values, current, legal), current)
            policy = write_entry(policy, improved, here)
            return (q, policy), log_weight + self.log_ratio(
                read_entry(policy, here, action), behavior_prob
            )

        visits, returns = (
            pair_visits(episodes, state.policy, self.visits),
            self.returns(state, episodes),
        )
        columns = episodes.states, episodes.actions, episodes.behavior_probs, *visits[:2], returns
        q, policy = walk_back(visit, (state.q, state.policy), episodes, columns)
        return replace(state, q=q, policy=policy)

    def estimates(self, state: ControlState) -> Estimates:
        estimates = super().estimates(state)
        if self.sequential and self.visits == "every":
            # One return at a time cannot be pooled by episode.
            return replace(estimates, q_stderr=None, v_stderr=None)
        return estimates
