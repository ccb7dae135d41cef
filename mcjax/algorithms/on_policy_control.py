"""On-policy epsilon-greedy control (Sutton and Barto, section 5.4; Zhao, algorithm 5.3).

With `textbook()`, `train` runs the book's outer loop. Its `state` is all that has been learned:

    state = init(env)
    loop forever: state = learn(state, an episode that follows behavior(state))

By default, `accumulate` and `improve` take the place of `learn`, for a batch at once. They add the
aids, which are the changes to the book's method that make it learn reliably.
"""

import dataclasses
from typing import Any, Self

from jax import Array
from jax.typing import ArrayLike

from mcjax.algorithms import checking
from mcjax.algorithms.aids import cut_episodes
from mcjax.algorithms.aids.forgetting import forget, smooth
from mcjax.algorithms.aids.warm_starts import SHRINKING_EPSILON, remember_states, warm_starts
from mcjax.algorithms.control import NO_AIDS, NO_WARM_UP, Control
from mcjax.algorithms.control_state import ControlState
from mcjax.backend.batching import only_if
from mcjax.core import Episodes, Step, Trajectory, assign, replace, static, struct
from mcjax.core.policies import uniform_policy
from mcjax.core.rows import read_entry
from mcjax.core.schedules import Schedule, as_schedule, value_at
from mcjax.envs import Env
from mcjax.estimation import Table, add_return, add_returns, argmax_at, find_visits, learn_in_order
from mcjax.sampling import Behavior


@struct
class OnPolicyControl(Control):
    """Follow the epsilon-greedy policy, and average its returns.

    Q approaches the values of the best epsilon-soft policy, `solve(env, epsilon=epsilon).q`. By
    default epsilon shrinks, so that this is nearly the optimum.

    Args:
        epsilon: the probability of a uniform action: a number, or a schedule of the episode count.
        warm_up: the share of episodes that start warm: with a uniform action, in a uniform choice
            of the states that the run has reached. None turns it off.

    `ExploringStarts` describes the other arguments.
    """

    epsilon: Schedule = dataclasses.field(default_factory=lambda: SHRINKING_EPSILON)
    _: dataclasses.KW_ONLY
    visits: str = "first"
    step_size: Schedule | None = None
    initial_q: ArrayLike = 0.0
    initial_policy: ArrayLike | None = None
    forgetting: float = 5.0
    smoothing: ArrayLike | None = 0.06
    ties: str = "split"
    at_cut: str = "bootstrap"
    batch_growth: float = 2.0
    lag: float = 0.12
    sequential: bool = static(False)
    warm_up: ArrayLike | None = 0.5

    @classmethod
    def textbook(cls, epsilon: Schedule = 0.1, **options: Any) -> Self:
        """The pseudocode, with every aid turned off. `options` are the constructor's."""
        return cls(epsilon, **NO_AIDS | NO_WARM_UP | options)

    @checking.checked_init
    def init(self, env: Env) -> ControlState:
        """The policy and Q are arbitrary, and no pair has a return yet."""
        shape = env.num_states, env.num_actions
        q = Table.empty(shape, self.initial_q, weight=float(self.step_size is not None))
        return self.with_aids(ControlState.first(env, q, self.initial_policy, self.ties), env)

    def soft(self, state: ControlState, best: Array, uniform: Array) -> Array:
        """The book's policy `[..., A]`. `state.policy` holds only its best actions, A*."""
        epsilon = value_at(self.epsilon, state.num_episodes)
        return (1 - epsilon) * best + epsilon * uniform  # `uniform` is 1 / |A(s)|

    def evaluated_policy(self, state: ControlState) -> Array:
        """That policy in every state, `[S, A]`."""
        return self.soft(state, state.policy, uniform_policy(state.legal))

    def behavior(self, state: ControlState) -> Behavior:
        """Generate episodes that follow the epsilon-soft policy."""
        behavior = Behavior(self.evaluated_policy(state), warm_starts(state, self.warm_up))
        return cut_episodes.going_on(behavior, state, self.at_cut)

    def action_probs(self, state: ControlState, where: Array, uniform: Array) -> Array:
        return self.soft(state, read_entry(state.policy, where), uniform)

    def learn(self, state: ControlState, episode: Trajectory) -> ControlState:
        step_size = value_at(self.step_size, state.num_episodes)

        def visit(step: Step, g: Array, tables: tuple[Table, Array]) -> tuple[Array, Any]:
            g = state.discount * g + step.reward

            def average_and_improve(tables: tuple[Table, Array]) -> tuple[Table, Array]:
                q, policy = tables
                q = add_return(q, step.pair, g, step_size)  # Q is the average of the returns
                # This is A*, which `soft` gives its share of the probability.
                return q, argmax_at(step.state, q.mean, state.legal, policy, self.ties)

            # Unless the pair appears earlier in the episode:
            return g, only_if(step.counts_for_q(self.visits), average_and_improve, tables)

        g = episode.rest  # 0, unless the episode was cut
        _, (q, policy) = episode.backward(visit, g, (state.q, state.policy))  # t = T - 1, ..., 0
        return self.after_episode(replace(state, q=q, policy=policy))

    # The same for a batch, with the aids.

    def accumulate(self, state: ControlState, episodes: Episodes) -> ControlState:
        policy, count = self.evaluated_policy(state), episodes.metrics.num_episodes
        state = remember_states(state, episodes)
        state, episodes = cut_episodes.end_free_loops(state, episodes, policy)
        v = cut_episodes.final_values(state, policy, self.at_cut)
        if self.sequential:
            return learn_in_order(self.learn, state, episodes, policy.shape, v=v)
        if self.step_size is None:
            state = forget(state, count, self.forgetting)

        returns = episodes.step_returns(state.discount, v=v)
        visits = find_visits(episodes, policy.shape, self.visits)
        step_size = value_at(self.step_size, state.num_episodes)
        q = add_returns(state.q, episodes, returns, visits=visits, step_size=step_size)

        cuts = cut_episodes.note_debts(state, episodes, visits, v)
        state = replace(state, q=q, cuts=cuts, num_episodes=state.num_episodes + count)
        return smooth(cut_episodes.correct_means(state, policy), count, self.smoothing)

    def improve(self, state: ControlState) -> ControlState:
        if self.sequential:  # `learn` has done it
            return state
        return replace(state, policy=state.argmax(state.values, self.ties))

    # The rest is not in the book.

    def epsilon_in_q(self, state: ControlState) -> Array:
        return value_at(self.epsilon, state.num_episodes)

    def __post_init__(self) -> None:
        super().__post_init__()
        assign(self, epsilon=as_schedule("epsilon", self.epsilon))
