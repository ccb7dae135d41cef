"""Off-policy control by weighted importance sampling (Sutton and Barto, section 5.7).

With `textbook()`, `train` runs the book's outer loop. Its `state` is all that has been learned:

    state = init(env)
    loop forever: state = learn(state, an episode that follows behavior(state))

By default, `accumulate` and `improve` take the place of `learn`, for a batch at once. They add the
aids, which are the changes to the book's method that make it learn reliably.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.algorithms import checking
from mcjax.algorithms.aids import cut_episodes
from mcjax.algorithms.aids.forgetting import forget, smooth
from mcjax.algorithms.aids.warm_starts import SHRINKING_EPSILON, remember_states, warm_starts
from mcjax.algorithms.control import NO_AIDS, NO_WARM_UP, Control
from mcjax.algorithms.control_state import ControlState
from mcjax.backend.batching import only_if
from mcjax.core import Count, Step, Trajectory, assign, replace, static, struct
from mcjax.core.episodes import ACTIVE, Episodes, Metrics
from mcjax.core.policies import as_policy, uniform_policy
from mcjax.core.rows import Column, Lazy, count_true, read_entry
from mcjax.core.schedules import Schedule, as_schedule, value_at
from mcjax.envs import Env
from mcjax.estimation import Table, add_return, add_returns, argmax_at, find_visits, learn_in_order
from mcjax.estimation.importance import Weighted, importance_returns, log_ratios
from mcjax.sampling import Behavior


@struct
class OffPolicyControl(Control):
    """Learn the greedy policy's Q from the episodes of a soft policy.

    A return counts with the importance ratio of the steps after it, so an episode teaches only
    from its last action that was not greedy.

    Args:
        epsilon: the behaviour is epsilon-greedy in Q, unless `behavior` is given.
        behavior: a fixed policy `[S, A]` that gives every legal action some probability.

    `OnPolicyControl` and `ExploringStarts` describe the other arguments.
    """

    epsilon: Schedule
    behavior_policy: ArrayLike | None
    visits: str
    initial_q: ArrayLike
    initial_policy: ArrayLike | None
    forgetting: float
    smoothing: ArrayLike | None
    ties: str
    at_cut: str
    batch_growth: float
    lag: float
    warm_up: ArrayLike | None
    sequential: bool = static(False)

    # It is written out because a field named `behavior` would hide the method.
    def __init__(
        self,
        epsilon: Schedule | None = SHRINKING_EPSILON,
        *,
        behavior: ArrayLike | None = None,
        visits: str = "first",
        step_size: None = None,
        initial_q: ArrayLike = 0.0,
        initial_policy: ArrayLike | None = None,
        forgetting: float = 5.0,
        smoothing: ArrayLike | None = 0.06,
        ties: str = "split",
        at_cut: str = "bootstrap",
        batch_growth: float = 2.0,
        lag: float = 0.12,
        sequential: bool = False,
        warm_up: ArrayLike | None = 0.5,
    ) -> None:
        if step_size is not None:
            raise ValueError(
                "OffPolicyControl weighs its returns, and takes no step_size: use forgetting."
            )
        epsilon = as_schedule("epsilon", SHRINKING_EPSILON if epsilon is None else epsilon)
        assign(self, epsilon=epsilon, behavior_policy=checking.as_leaf("behavior", behavior))
        assign(self, visits=visits, initial_q=initial_q, initial_policy=initial_policy)
        assign(self, forgetting=forgetting, smoothing=smoothing, ties=ties, at_cut=at_cut)
        assign(self, batch_growth=batch_growth, lag=lag, sequential=sequential, warm_up=warm_up)
        self.__post_init__()

    @classmethod
    def textbook(cls, epsilon: Schedule = 0.1, **options: Any) -> Self:
        """The pseudocode, which counts every visit and keeps one best action in each state.

        `options` are the constructor's.
        """
        options.setdefault("visits", "every")
        return cls(epsilon, **NO_AIDS | NO_WARM_UP | options)

    @checking.checked_init
    def init(self, env: Env) -> ControlState:
        """Q is arbitrary, and each pair's total weight C is 0. The table `q` holds both."""
        q = Table.empty((env.num_states, env.num_actions), self.initial_q)
        state = ControlState.first(env, q, self.initial_policy, self.ties)
        state = replace(state, behavior=self._fixed_behavior(env), steps_used=Count.of(0))
        return self.with_aids(state, env)

    def behavior(self, state: ControlState) -> Behavior:
        """Generate episodes from a soft policy b."""
        b = self._b(state, state.policy, state.behavior, uniform_policy(state.legal))
        # In a long episode some step explores, and a warm start's return would have no weight.
        starts = warm_starts(state, self.warm_up, then_target=state.behavior is None)
        return cut_episodes.going_on(Behavior(b, starts, target=state.policy), state, self.at_cut)

    def action_probs(self, state: ControlState, where: Array, uniform: Array) -> Array:
        best, fixed = read_entry((state.policy, state.behavior), where)
        return self._b(state, best, fixed, uniform)

    def _b(self, state: ControlState, best: Array, fixed: Array | None, uniform: Array) -> Array:
        """`[..., A]`: the `fixed` policy if one was given, and otherwise the epsilon-greedy one."""
        epsilon = value_at(self.epsilon, state.num_episodes)
        return (1 - epsilon) * best + epsilon * uniform if fixed is None else fixed

    def learn(self, state: ControlState, episode: Trajectory) -> ControlState:
        """W is kept as its logarithm, since a long product would overflow."""

        def visit(
            step: Step, g: Array, log_w: Array, tables: tuple[Table, Array], used: Array
        ) -> Any:
            g = state.discount * g + step.reward

            def average_and_improve(tables: tuple[Table, Array]) -> tuple[Table, Array]:
                q, policy = tables
                # C += W; Q += W / C * (G - Q). They are `q.total_weight` and `q.mean`.
                q = add_return(q, step.pair, g, log_weight=log_w)
                return q, argmax_at(step.state, q.mean, state.legal, policy, self.ties)

            q, policy = only_if(step.counts_for_q(self.visits), average_and_improve, tables)
            # W *= 1 / b(A | S) if A is the policy's action. Otherwise W is 0, and the loop exits.
            ratio = read_entry(policy, *step.pair) / step.behavior_prob
            return g, log_w + jnp.log(ratio), (q, policy), used + 1

        def has_exited(g: Array, log_w: Array, *_: Any) -> Array:
            return log_w == -jnp.inf

        g, log_w = episode.rest, jnp.zeros(())  # G = 0 unless the episode was cut, and W = 1
        first = g, log_w, (state.q, state.policy), jnp.int32(0)
        *_, (q, policy), used = episode.backward(visit, *first, until=has_exited)  # t = T - 1, ...
        used = state.steps_used and state.steps_used + used
        return self.after_episode(replace(state, q=q, policy=policy, steps_used=used))

    # The same for a batch, with the aids.

    def accumulate(self, state: ControlState, episodes: Episodes) -> ControlState:
        # The target stays frozen through the batch. Changing it at each step, as the pseudocode
        # does, stops after a step or two wherever an untried action looks best.
        policy, count = state.policy, episodes.metrics.num_episodes
        state = remember_states(state, episodes)
        state, episodes = cut_episodes.end_free_loops(state, episodes, policy)
        v = cut_episodes.final_values(state, policy, self.at_cut)
        if self.sequential:
            return learn_in_order(self.learn, state, episodes, policy.shape, v=v)
        state = forget(state, count, self.forgetting)

        unweighted = Lazy(jnp.zeros_like, episodes.rewards)
        _, (returns, log_w) = importance_returns(
            episodes.rewards,
            log_ratios(episodes, policy),
            state.discount,
            ends=episodes.stops(),
            tails=None if v is None else Weighted(episodes.where_left_open(v), unweighted),
            num_rows=episodes.num_rows,
        )

        def with_weight(steps: Column) -> Lazy:
            return Lazy(lambda step, log: step & (log != -jnp.inf), steps, log_w)

        visits = find_visits(episodes, policy.shape, self.visits)
        visits = visits._replace(counted=with_weight(visits.counted))
        q = add_returns(state.q, episodes, returns, log_w, visits=visits)

        used = count_true(with_weight(episodes.flagged(ACTIVE)), episodes.num_rows)
        state = replace(state, steps_used=state.steps_used and state.steps_used + used)
        cuts = cut_episodes.note_debts(state, episodes, visits, v, log_w)
        state = replace(state, q=q, cuts=cuts, num_episodes=state.num_episodes + count)
        return smooth(cut_episodes.correct_means(state, policy), count, self.smoothing)

    def improve(self, state: ControlState) -> ControlState:
        if self.sequential:  # `learn` has done it
            return state
        return replace(state, policy=state.argmax(state.values, self.ties))

    # The rest is not in the book.

    def update(self, state: ControlState, episodes: Episodes) -> tuple[ControlState, Metrics]:
        return checking.checked_update(self, state, episodes, checking.check_behavior_probs)

    def check_task(self, env: Env) -> None:
        super().check_task(env)
        self._fixed_behavior(env)

    def _fixed_behavior(self, env: Env) -> Array | None:
        if self.behavior_policy is None:
            return None
        legal, live = env.legal_actions, env.live_states
        behavior = as_policy("behavior", self.behavior_policy, legal, live)
        return checking.check_coverage(behavior, legal & live[:, None], "may be the best")
