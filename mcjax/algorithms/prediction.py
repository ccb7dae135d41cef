"""Monte Carlo prediction (Sutton and Barto, section 5.1)."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from mcjax.algorithms.base import Estimates, MonteCarlo, as_values, check_initial_values
from mcjax.algorithms.steps import add_one_return, pair_visits, state_visits
from mcjax.core import checks
from mcjax.core.counts import Count
from mcjax.core.episodes import Episodes
from mcjax.core.policies import as_policy
from mcjax.core.pytree import assign, replace, static, struct
from mcjax.core.schedules import Schedule, as_schedule, value_at
from mcjax.envs.base import Env
from mcjax.estimation.averaging import add_returns
from mcjax.estimation.sequential import walk_back
from mcjax.estimation.table import Table
from mcjax.estimation.visits import VISIT_RULES
from mcjax.sampling.behavior import Behavior


@struct
class PredictionState:
    v: Table  # [S]
    q: Table  # [S, A]
    policy: Array  # [S, A]
    discount: Array
    num_episodes: Count


@struct
class Prediction(MonteCarlo):
    """Estimate a policy's V and Q by averaging the returns of episodes that follow it.

    Args:
        policy: `[S, A]` probabilities or `[S]` action numbers.
        visits: which returns count: an episode's `"first"` visit to each state or pair, `"every"`
            visit, or only its `"initial"` one.
        step_size: None for plain means, or a number or schedule for `Q += step_size * (G - Q)`.
        initial_q: one number or `[S, A]`, where constant steps start. V starts at its mean under
            the policy.
        at_cut: `"continue"` runs an episode on past `max_steps`, unrecorded, for its true return.
            `"keep"` takes the return of the recorded steps as it is.
        sequential: take constant steps one return at a time, not one batch at a time.
    """

    policy: Any
    _: dataclasses.KW_ONLY
    visits: str = "first"
    step_size: Schedule | None = None
    initial_q: Any = 0.0
    at_cut: str = "continue"
    sequential: bool = static(False)

    def __post_init__(self) -> None:
        checks.check_choice("visits", self.visits, VISIT_RULES)
        checks.check_choice("at_cut", self.at_cut, ("continue", "keep"))
        assign(self, policy=checks.as_array("policy", self.policy))
        assign(self, initial_q=as_values("initial_q", self.initial_q))
        if self.step_size is not None:
            assign(self, step_size=as_schedule("step_size", self.step_size))

    @classmethod
    def textbook(cls, policy: Any, **options: Any) -> Self:
        """The pseudocode. Plain means do not depend on the batch, so only constant steps differ."""
        return cls(policy, **{"sequential": True, **options})

    def check(self, env: Env) -> None:
        as_policy("policy", self.policy, env.legal_actions, env.live_states)
        check_initial_values("initial_q", self.initial_q, (env.num_states, env.num_actions))

    def blank_state(self, env: Env) -> PredictionState:
        policy = as_policy("policy", self.policy, env.legal_actions, env.live_states)
        sticky = self.step_size is not None
        return PredictionState(
            v=Table.empty(policy.shape[:1], (policy * self.initial_q).sum(-1), sticky=sticky),
            q=Table.empty(policy.shape, self.initial_q, sticky=sticky),
            policy=policy,
            discount=jnp.asarray(env.discount, float),
            num_episodes=Count.of(0),
        )

    def behavior(self, state: PredictionState) -> Behavior:
        return Behavior(state.policy, follow_tails=self.at_cut == "continue")

    def evaluate(self, state: PredictionState, episodes: Episodes) -> PredictionState:
        tails = episodes.if_cut(episodes.tail_returns) if self.at_cut == "continue" else None
        returns = episodes.step_returns(state.discount, tails)
        step_size = None if self.step_size is None else value_at(self.step_size, state.num_episodes)

        def average(table: Table, visits: Any) -> Table:
            if not (self.sequential and step_size is not None):
                return add_returns(
                    table, visits, returns, num_rows=episodes.num_rows, step_size=step_size
                )

            def visit(tables: list[Table], step: Any, log_weight: Array) -> tuple[Any, Array]:
                entry, counted, value = step
                change = add_one_return(tables[0], (entry,), counted, value, log_weight, step_size)
                return [change], log_weight

            columns = visits.entries, visits.counted, returns
            (flat,) = walk_back(visit, [table.reshape(-1)], [1], episodes, columns, visits.counted)
            return flat.reshape(*table.mean.shape)

        return replace(
            state,
            v=average(state.v, state_visits(episodes, state.policy, self.visits)),
            q=average(state.q, pair_visits(episodes, state.policy, self.visits)),
            num_episodes=state.num_episodes + episodes.metrics.num_episodes,
        )

    def estimates(self, state: PredictionState) -> Estimates:
        estimates = tabulate(state.v, state.q, state.policy)
        if self.sequential and self.step_size is not None and self.visits == "every":
            # One return at a time cannot be pooled by episode.
            return replace(estimates, q_stderr=None, v_stderr=None)
        if self.step_size is not None:
            errors = {"q_stderr": state.q.stderr_of_steps, "v_stderr": state.v.stderr_of_steps}
            return replace(estimates, **errors)
        return estimates

    @property
    def poolable(self) -> bool:
        return self.step_size is None

    def merge(self, state: PredictionState, other: PredictionState) -> PredictionState:
        """One state that holds the episodes of both."""
        return replace(
            state,
            v=state.v.merge(other.v),
            q=state.q.merge(other.q),
            num_episodes=state.num_episodes + other.num_episodes,
        )

    def check_episodes(self, episodes: Episodes) -> None:
        if self.at_cut == "continue":
            check_tails(episodes, episodes.tail_returns)


def tabulate(v: Table, q: Table, policy: Array) -> Estimates:
    return Estimates(
        q.estimate,
        v.estimate,
        policy,
        q.visits,
        q.stderr,
        v.stderr,
        q.effective_size,
        v.effective_size,
    )


def check_tails(episodes: Episodes, tails: Array | None) -> None:
    if tails is None and (num_cut := int(episodes.metrics.num_cut)):
        raise ValueError(
            f"{num_cut:,} of the episodes were cut, and lack the rest of their returns: sample "
            "them with this algorithm's behavior(state), or pass at_cut='keep'."
        )
