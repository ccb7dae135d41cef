"""Off-policy control by weighted importance sampling (Sutton and Barto, section 5.7)."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from mcjax.algorithms.greedy import ControlState
from mcjax.algorithms.on_policy_control import Soft
from mcjax.algorithms.steps import check_behavior_probs, check_coverage, pair_visits
from mcjax.core import checks
from mcjax.core.counts import Count
from mcjax.core.episodes import ACTIVE, Episodes
from mcjax.core.policies import as_policy
from mcjax.core.pytree import assign, replace, struct
from mcjax.core.rows import Column, Lazy, count_true
from mcjax.core.schedules import Schedule
from mcjax.envs.base import Env
from mcjax.estimation.averaging import add_returns
from mcjax.estimation.importance import Weighted, importance_returns, log_ratios
from mcjax.sampling.behavior import Behavior


@struct
class OffPolicyControl(Soft):
    """Learn the greedy policy's Q from the episodes of a soft policy.

    A return counts with the importance ratio of the steps after it, so an episode teaches only
    from its last action that was not greedy.

    Args:
        epsilon: the behaviour is epsilon-greedy in Q, unless `behavior` is given.
        behavior: a fixed policy `[S, A]` that gives every legal action some probability.
        options: those of `OnPolicyControl`, but for `step_size`.
    """

    behavior_policy: Any = None

    def __init__(
        self, epsilon: Schedule | None = None, *, behavior: Any = None, **options: Any
    ) -> None:
        if options.get("step_size") is not None:
            raise ValueError(
                "OffPolicyControl weighs its returns, and takes no step_size: use forgetting."
            )
        Soft.__init__(self, *(() if epsilon is None else (epsilon,)), **options)
        assign(
            self,
            behavior_policy=None if behavior is None else checks.as_array("behavior", behavior),
        )

    @classmethod
    def textbook(cls, epsilon: Schedule = 0.1, **options: Any) -> Self:
        """The pseudocode, which counts every visit. `options` are the constructor's."""
        return super().textbook(epsilon, **{"visits": "every", **options})

    def _fixed_behavior(self, env: Env) -> Any:
        if self.behavior_policy is None:
            return None
        legal, live = env.legal_actions, env.live_states
        behavior = as_policy("behavior", self.behavior_policy, legal, live)
        return check_coverage(behavior, legal & live[:, None], "may be the best")

    def check(self, env: Env) -> None:
        super().check(env)
        self._fixed_behavior(env)

    def blank_state(self, env: Env) -> ControlState:
        return replace(
            super().blank_state(env), behavior=self._fixed_behavior(env), steps_used=Count.of(0)
        )

    def soft_policy(self, state: ControlState) -> Array:
        return super().soft_policy(state) if state.behavior is None else state.behavior

    def behavior(self, state: ControlState) -> Behavior:
        behavior = super().behavior(state)
        # In a long episode some step explores, and the first action's return would have no weight.
        starts = behavior.starts and replace(behavior.starts, then_target=state.behavior is None)
        return replace(behavior, starts=starts, target=state.policy)

    def log_ratio(self, target_prob: Array, behavior_prob: Array) -> Array:
        return jnp.log(target_prob / behavior_prob)

    def learn(
        self, state: ControlState, episodes: Episodes, step_size: Array | None
    ) -> ControlState:
        # The target stays frozen through the batch. Changing it at each step, as the pseudocode
        # does, stops after a step or two wherever an untried action looks best.
        rests, unweighted = self.rests(state, episodes), Lazy(jnp.zeros_like, episodes.rewards)
        # The steps after a cut follow the target itself.
        ratios = log_ratios(episodes, state.policy)
        _, weighted = importance_returns(
            episodes.rewards,
            Lazy(
                lambda recorded, log: jnp.where(recorded, log, 0), episodes.flagged(ACTIVE), ratios
            ),
            state.discount,
            ends=episodes.stops(),
            tails=None if rests is None else Weighted(rests, unweighted),
            num_rows=episodes.num_rows,
        )

        def usable(steps: Column) -> Lazy:
            return Lazy(lambda step, log: step & (log != -jnp.inf), steps, weighted.log_weights)

        visits = pair_visits(episodes, state.policy, self.visits)
        visits = visits._replace(counted=usable(visits.counted))
        q = add_returns(state.q, visits, *weighted, num_rows=episodes.num_rows)
        used = count_true(usable(episodes.flagged(ACTIVE)), episodes.num_rows)
        cuts = self.with_cuts_of(state.cuts, state, episodes, visits, weighted.log_weights)
        return replace(
            state, q=q, cuts=cuts, steps_used=state.steps_used and state.steps_used + used
        )

    def check_episodes(self, episodes: Episodes) -> None:
        check_behavior_probs(episodes)
