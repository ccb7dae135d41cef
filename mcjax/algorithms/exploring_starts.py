"""Monte Carlo with exploring starts (Sutton and Barto, section 5.3; Zhao, algorithm 5.2).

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
from mcjax.algorithms.control import NO_AIDS, Control
from mcjax.algorithms.control_state import ControlState
from mcjax.backend.batching import only_if
from mcjax.core import Episodes, Step, Trajectory, replace, static, struct
from mcjax.core.rows import read_entry
from mcjax.core.schedules import Schedule, value_at
from mcjax.envs import Env
from mcjax.estimation import Table, add_return, add_returns, argmax_at, find_visits, learn_in_order
from mcjax.sampling import Behavior, Starts


@struct
class ExploringStarts(Control):
    """Start each episode from a random legal pair, then follow the greedy policy.

    The environment needs `reset_to`; every `MDP` has it. The arguments from `forgetting` on are
    the aids, which `textbook()` turns off.

    Args:
        visits: which of a pair's returns count: the episode's `"first"`, `"every"` one, or only
            that of its `"initial"` step.
        step_size: None for means, or a number or schedule for `Q += step_size * (G - Q)`.
        initial_q: one number or `[S, A]`: the value of an action until it is tried.
        initial_policy: `[S, A]` or `[S]`, followed in each state until it is visited.
        forgetting: a return from episode n has weight `n ** forgetting`, since old returns came
            from worse policies. 0 gives plain means. It has no effect with a `step_size`.
        smoothing: the reported Q is an average over about this last share of the run, so that one
            lucky return does not have the last word. None reports the last Q.
        ties: `"split"` shares probability among tied actions. `"keep"` stays with the current
            action, or else takes the lowest.
        at_cut: what follows an episode that reaches `max_steps`. With `"bootstrap"` it goes on
            unrecorded, to 256 steps or a discount of 0.3, and the value of the state where it stops
            completes its returns. With `"keep"` nothing does.
        batch_growth: after n episodes a batch has `batch_growth * sqrt(n)`, and at least 64; more
            on a large table. Larger batches run faster, but let one unlucky policy spoil more data.
        lag: a long run goes in stages of up to this share of the episodes so far, and two cores
            work on each. 0, or a `step_size`, keeps the run on one core.
        sequential: take one episode at a time, and improve at each of its steps, as the pseudocode
            does. `batch_growth` and `lag` then have no effect.
    """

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

    @classmethod
    def textbook(cls, **options: Any) -> Self:
        """The pseudocode: one episode at a time, plain means, and one best action in each state.

        `options` are the constructor's.
        """
        return cls(**NO_AIDS | options)

    @checking.checked_init
    def init(self, env: Env) -> ControlState:
        """The policy and Q are arbitrary, and no pair has a return yet."""
        shape = env.num_states, env.num_actions
        q = Table.empty(shape, self.initial_q, weight=float(self.step_size is not None))
        state = ControlState.first(env, q, self.initial_policy, self.ties)
        return self.with_aids(replace(state, starts=Starts.anywhere_in(env)), env)

    def behavior(self, state: ControlState) -> Behavior:
        """Choose the first state and action at random among all pairs, then follow the policy."""
        behavior = Behavior(state.policy, starts=state.starts)
        return cut_episodes.going_on(behavior, state, self.at_cut)

    def action_probs(self, state: ControlState, where: Array, uniform: Array) -> Array:
        return read_entry(state.policy, where)

    def learn(self, state: ControlState, episode: Trajectory) -> ControlState:
        step_size = value_at(self.step_size, state.num_episodes)

        def visit(step: Step, g: Array, tables: tuple[Table, Array]) -> tuple[Array, Any]:
            g = state.discount * g + step.reward

            def average_and_improve(tables: tuple[Table, Array]) -> tuple[Table, Array]:
                q, policy = tables
                q = add_return(q, step.pair, g, step_size)  # Q is the average of the returns
                return q, argmax_at(step.state, q.mean, state.legal, policy, self.ties)

            # Unless the pair appears earlier in the episode:
            return g, only_if(step.counts_for_q(self.visits), average_and_improve, tables)

        g = episode.rest  # 0, unless the episode was cut
        _, (q, policy) = episode.backward(visit, g, (state.q, state.policy))  # t = T - 1, ..., 0
        return self.after_episode(replace(state, q=q, policy=policy))

    # The same for a batch, with the aids.

    def accumulate(self, state: ControlState, episodes: Episodes) -> ControlState:
        policy, count = state.policy, episodes.metrics.num_episodes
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
