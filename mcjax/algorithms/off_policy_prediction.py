"""Off-policy prediction by importance sampling (Sutton and Barto, sections 5.5 to 5.9)."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.algorithms import checking
from mcjax.algorithms.protocol import Algorithm, Traits
from mcjax.core import Count, assign, checks, replace, struct
from mcjax.core.episodes import LAST, Episodes, Metrics
from mcjax.core.policies import as_policy
from mcjax.core.rows import Lazy
from mcjax.diagnosis import prediction_signs, uneven_weights
from mcjax.envs import Env
from mcjax.estimation import VISIT_RULES, Table, add_returns, find_visits, importance
from mcjax.estimation.importance import ESTIMATORS, WEIGHTED_ESTIMATORS, Weighted
from mcjax.results import Estimates, Result
from mcjax.sampling import Behavior


@struct
class Averages:
    """The tables behind V or Q."""

    weighted: Table  # divides by the sum of the weights, and tells how even they are
    ordinary: Table | None  # divides by the number of visits

    @property
    def table(self) -> Table:
        if self.ordinary is None:
            return self.weighted
        # A 0 that only zero weights produced is no estimate.
        informed = self.weighted.has_weight | (self.ordinary.mean != 0)
        return self.ordinary.faded(jnp.where(informed, 0, -jnp.inf))


@struct
class OffPolicyState:
    v: Averages  # [S]
    q: Averages  # [S, A]
    policy: Array  # [S, A], the target
    behavior: Array | None  # [S, A]
    discount: Array
    num_episodes: Count


@struct
class OffPolicyPrediction(Algorithm[OffPolicyState]):
    """Estimate the V and Q of `target` from episodes that follow `behavior`.

    Args:
        target: `[S, A]` probabilities or `[S]` action numbers.
        behavior: likewise. It must give some probability to every action that `target` takes.
            `fit` needs none for a log that has its own probabilities.
        estimator: `"weighted"`, `"ordinary"`, `"per_decision"`, `"discounting_aware"` or
            `"weighted_discounting_aware"`; see `importance_returns` for the equations.
        visits: as for `Prediction`.
        at_cut: as for `Prediction`.
    """

    target: ArrayLike
    behavior_policy: ArrayLike | None
    estimator: str
    visits: str
    at_cut: str

    traits = Traits(chunks=True, merges=True, predicts=True)

    def __init__(
        self,
        target: ArrayLike,
        behavior: ArrayLike | None = None,
        *,
        estimator: str = "weighted",
        visits: str = "first",
        at_cut: str = "continue",
    ) -> None:
        checks.check_choice("estimator", estimator, ESTIMATORS)
        checks.check_choice("visits", visits, VISIT_RULES)
        checks.check_choice("at_cut", at_cut, ("continue", "keep"))
        assign(self, target=checks.as_array("target", target))
        assign(self, behavior_policy=checking.as_leaf("behavior", behavior))
        assign(self, estimator=estimator, visits=visits, at_cut=at_cut)

    @classmethod
    def textbook(cls, target: ArrayLike, behavior: ArrayLike | None = None, **options: Any) -> Self:
        """The pseudocode. These means do not depend on the batch, so it is the default."""
        return cls(target, behavior, **options)

    @checking.checked_init
    def init(self, env: Env) -> OffPolicyState:
        def empty(*shape: int) -> Averages:
            table = Table.empty(shape)
            return Averages(table, None if self.estimator in WEIGHTED_ESTIMATORS else table)

        v, q = empty(env.num_states), empty(env.num_states, env.num_actions)
        return OffPolicyState(
            v, q, *self._policies(env), jnp.asarray(env.discount, float), Count.of(0)
        )

    def behavior(self, state: OffPolicyState) -> Behavior:
        if state.behavior is None:
            raise ValueError("OffPolicyPrediction needs a behavior to sample from: pass one.")
        return Behavior(state.behavior, follow_tails=self.at_cut == "continue", target=state.policy)

    def accumulate(self, state: OffPolicyState, episodes: Episodes) -> OffPolicyState:
        tails = None
        if self.at_cut == "continue":
            tails = Weighted(
                *map(episodes.if_cut, (episodes.tail_returns, episodes.tail_log_weights))
            )
        for_v, for_q = importance.importance_returns(
            episodes.rewards,
            importance.log_ratios(episodes, state.policy),
            state.discount,
            estimator=self.estimator,
            ends=episodes.flagged(LAST),
            tails=tails,
            num_rows=episodes.num_rows,
        )

        def average(tables: Averages, new: Weighted) -> Averages:
            visits = find_visits(episodes, tables.weighted.mean.shape, self.visits)
            weighted = add_returns(tables.weighted, episodes, *new, visits=visits)
            if tables.ordinary is None:
                return Averages(weighted, None)
            terms = Lazy(lambda step: importance.ordinary_terms(step, self.estimator), new)
            return Averages(weighted, add_returns(tables.ordinary, episodes, terms, visits=visits))

        v, q = average(state.v, for_v), average(state.q, for_q)
        count = state.num_episodes + episodes.metrics.num_episodes
        return replace(state, v=v, q=q, num_episodes=count)

    def estimates(self, state: OffPolicyState) -> Estimates:
        return replace(
            Estimates.from_tables(state.q.table, state.v.table, state.policy),
            q_effective_size=state.q.weighted.effective_size,
            v_effective_size=state.v.weighted.effective_size,
        )

    # The rest is not in the book.

    def merge(self, state: OffPolicyState, other: OffPolicyState) -> OffPolicyState:
        v, q = jax.tree.map(
            Table.merge,
            (state.v, state.q),
            (other.v, other.q),
            is_leaf=lambda node: isinstance(node, Table),
        )
        return replace(state, v=v, q=q, num_episodes=state.num_episodes + other.num_episodes)

    def update(self, state: OffPolicyState, episodes: Episodes) -> tuple[OffPolicyState, Metrics]:
        return checking.checked_update(self, state, episodes, self._check_episodes)

    def diagnose(self, env: Env, result: Result) -> list[str]:
        uneven = uneven_weights(result.state.v.weighted, self.estimator, env.discount)
        return prediction_signs(env, result, self.at_cut, self.visits) + uneven

    def check_task(self, env: Env) -> None:
        self._policies(env)

    def _policies(self, env: Env) -> tuple[Array, Array | None]:
        legal, live = env.legal_actions, env.live_states
        target = as_policy("target", self.target, legal, live)
        if self.behavior_policy is None:
            return target, None
        behavior = as_policy("behavior", self.behavior_policy, legal, live)
        needed = (target > 0) & live[:, None]
        return target, checking.check_coverage(behavior, needed, "target takes")

    def _check_episodes(self, episodes: Episodes) -> None:
        checking.check_behavior_probs(episodes)
        if self.at_cut == "continue":
            checking.check_tails(episodes, episodes.tail_log_weights)
