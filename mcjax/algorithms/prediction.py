"""Monte Carlo prediction (Sutton and Barto, section 5.1).

`train` runs the book's outer loop. Its `state` is all that has been learned:

    state = init(env)
    loop forever: state = learn(state, an episode that follows behavior(state))

`accumulate` does what `learn` does, for a batch at once. Plain means come out the same either way,
so they always take that faster path.
"""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.algorithms import checking
from mcjax.algorithms.protocol import Algorithm, Traits
from mcjax.backend.batching import only_if
from mcjax.core import Count, Episodes, Metrics, assign, checks, replace, static, struct
from mcjax.core.policies import as_policy
from mcjax.core.rows import read_entry
from mcjax.core.schedules import Schedule, as_schedule, value_at
from mcjax.core.trajectory import Step, Trajectory
from mcjax.diagnosis import prediction_signs
from mcjax.envs import Env
from mcjax.estimation import VISIT_RULES, Table, add_return, add_returns, learn_in_order
from mcjax.results import Estimates, Result
from mcjax.sampling import Behavior


@struct
class PredictionState:
    v: Table  # [S], the average of each state's returns
    q: Table  # [S, A], and of each pair's
    policy: Array  # [S, A]
    discount: Array
    num_episodes: Count


@struct
class Prediction(Algorithm[PredictionState]):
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

    policy: ArrayLike
    _: dataclasses.KW_ONLY
    visits: str = "first"
    step_size: Schedule | None = None
    initial_q: ArrayLike = 0.0
    at_cut: str = "continue"
    sequential: bool = static(False)

    @classmethod
    def textbook(cls, policy: ArrayLike, **options: Any) -> Self:
        """The pseudocode. Plain means do not depend on the batch, so only constant steps differ."""
        return cls(policy, **{"sequential": True, **options})

    @checking.checked_init
    def init(self, env: Env) -> PredictionState:
        """V is arbitrary, and no state has a return yet."""
        policy = as_policy("policy", self.policy, env.legal_actions, env.live_states)
        weight = float(self.step_size is not None)
        v = Table.empty(policy.shape[:1], (policy * self.initial_q).sum(-1), weight=weight)
        q = Table.empty(policy.shape, self.initial_q, weight=weight)
        return PredictionState(v, q, policy, jnp.asarray(env.discount, float), Count.of(0))

    def behavior(self, state: PredictionState) -> Behavior:
        """Generate episodes that follow the policy."""
        return Behavior(state.policy, follow_tails=self.at_cut == "continue")

    def action_probs(self, state: PredictionState, where: Array, uniform: Array) -> Array:
        return read_entry(state.policy, where)

    def learn(self, state: PredictionState, episode: Trajectory) -> PredictionState:
        step_size = value_at(self.step_size, state.num_episodes)

        def visit(step: Step, g: Array, v: Table, q: Table) -> tuple[Array, Table, Table]:
            g = state.discount * g + step.reward
            # Unless the state appears earlier in the episode, average G into its value.
            new_state, new_pair = step.counts_for_v(self.visits), step.counts_for_q(self.visits)
            v = only_if(new_state, lambda v: add_return(v, step.state, g, step_size), v)
            q = only_if(new_pair, lambda q: add_return(q, step.pair, g, step_size), q)
            return g, v, q

        g = episode.rest  # 0, unless the episode was cut
        _, v, q = episode.backward(visit, g, state.v, state.q)  # t = T - 1, ..., 0
        return replace(state, v=v, q=q, num_episodes=state.num_episodes + 1)

    def accumulate(self, state: PredictionState, episodes: Episodes) -> PredictionState:
        tails = episodes.if_cut(episodes.tail_returns) if self.at_cut == "continue" else None
        if self.traits.sequential:
            return learn_in_order(self.learn, state, episodes, state.policy.shape, tails)
        returns = episodes.step_returns(state.discount, tails)
        step_size = value_at(self.step_size, state.num_episodes)
        tables = state.v, state.q
        v, q = add_returns(tables, episodes, returns, visits=self.visits, step_size=step_size)
        count = state.num_episodes + episodes.metrics.num_episodes
        return replace(state, v=v, q=q, num_episodes=count)

    def estimates(self, state: PredictionState) -> Estimates:
        found = Estimates.from_tables(state.q, state.v, state.policy)
        if self.step_size is None:
            return found
        if self.sequential and self.visits == "every":
            # One return at a time cannot be pooled by episode.
            return replace(found, q_stderr=None, v_stderr=None)
        return replace(found, q_stderr=state.q.stderr_of_steps, v_stderr=state.v.stderr_of_steps)

    # The rest is not in the book.

    @property
    def traits(self) -> Traits:
        means = self.step_size is None
        in_order = self.sequential and not means
        return Traits(chunks=True, merges=means, sequential=in_order, predicts=True)

    def merge(self, state: PredictionState, other: PredictionState) -> PredictionState:
        v, q = state.v.merge(other.v), state.q.merge(other.q)
        return replace(state, v=v, q=q, num_episodes=state.num_episodes + other.num_episodes)

    def update(self, state: PredictionState, episodes: Episodes) -> tuple[PredictionState, Metrics]:
        return checking.checked_update(self, state, episodes, self._check_tails)

    def diagnose(self, env: Env, result: Result) -> list[str]:
        return prediction_signs(env, result, self.at_cut, self.visits)

    def __post_init__(self) -> None:
        checks.check_choice("visits", self.visits, VISIT_RULES)
        checks.check_choice("at_cut", self.at_cut, ("continue", "keep"))
        assign(self, policy=checks.as_array("policy", self.policy))
        assign(self, initial_q=checking.as_floats("initial_q", self.initial_q))
        if self.step_size is not None:
            assign(self, step_size=as_schedule("step_size", self.step_size))

    def check_task(self, env: Env) -> None:
        as_policy("policy", self.policy, env.legal_actions, env.live_states)
        checking.check_initial_q(self.initial_q, env)

    def _check_tails(self, episodes: Episodes) -> None:
        if self.at_cut == "continue":
            checking.check_tails(episodes, episodes.tail_returns)
