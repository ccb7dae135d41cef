"""MC Basic (Zhao, algorithm 5.1): policy iteration, with Q estimated from episodes."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.algorithms import checking
from mcjax.algorithms.aids import cut_episodes
from mcjax.algorithms.aids.loops import leave_loops
from mcjax.algorithms.control import check_greedy_settings, read_greedy_settings
from mcjax.algorithms.control_state import ControlState, Iteration
from mcjax.algorithms.protocol import Algorithm, Traits
from mcjax.backend import compiler, sizes
from mcjax.core import Episodes, Metrics, assign, checks, replace, struct, unguarded
from mcjax.core.policies import under_policy
from mcjax.diagnosis import Audit, Readings, control_signs
from mcjax.envs import Env
from mcjax.estimation import Table, add_returns, find_visits
from mcjax.estimation.cuts import Cuts
from mcjax.results import Estimates, Result
from mcjax.sampling import Behavior, Starts


@struct
class MCBasic(Algorithm[ControlState]):
    """Evaluate the policy afresh with episodes from every legal pair, then make it greedy.

    The result holds the last whole iteration; a partial one improves nothing. The environment
    needs `reset_to`.

    Args:
        episodes_per_pair: the least number of episodes from each pair in an iteration.
        growth: an iteration takes at least this share of the episodes so far, so that the
            estimates sharpen as the policy settles. 0 keeps iterations the same size.
        tie_margin: where a policy could circle for ever at no cost, a state turns wholly greedy
            only for a gain of this many standard errors, and partly for less. 0 turns that off.

    `ExploringStarts` describes the other arguments.
    """

    episodes_per_pair: ArrayLike = 1
    growth: float = 0.25
    tie_margin: float = 3.0
    _: dataclasses.KW_ONLY
    initial_q: ArrayLike = 0.0
    initial_policy: ArrayLike | None = None
    ties: str = "split"
    at_cut: str = "bootstrap"

    traits = Traits(chunks=True)

    @classmethod
    def textbook(cls, episodes_per_pair: ArrayLike = 1, **options: Any) -> Self:
        """The pseudocode: iterations of one size, and episodes of at most `env.max_steps` steps."""
        no_aids = {"growth": 0, "tie_margin": 0, "ties": "keep", "at_cut": "keep"}
        return cls(episodes_per_pair, **{**no_aids, **options})

    @checking.checked_init
    def init(self, env: Env) -> ControlState:
        q = Table.empty((env.num_states, env.num_actions), self.initial_q)
        state = ControlState.first(env, q, self.initial_policy, self.ties)
        state = cut_episodes.prepare(
            replace(state, starts=Starts.anywhere_in(env)), env, self.at_cut
        )
        return replace(state, iteration=self._next_iteration(state, jnp.zeros(env.num_states)))

    def behavior(self, state: ControlState) -> Behavior:
        """Start from every pair in turn, then follow the policy."""
        starts, iteration = _parts(state)
        starts = replace(starts, turn=iteration.done % starts.count)
        return cut_episodes.going_on(Behavior(state.policy, starts), state, self.at_cut)

    def accumulate(self, state: ControlState, episodes: Episodes) -> ControlState:
        """Policy evaluation: Q is the average return of the episodes that start from the pair."""
        iteration, count = _parts(state)[1], episodes.metrics.num_episodes
        state, episodes = cut_episodes.end_free_loops(state, episodes, state.policy)
        v = cut_episodes.final_values(state, state.policy, self.at_cut)

        returns = episodes.step_returns(state.discount, v=v)
        visits = find_visits(episodes, state.policy.shape, "initial")
        q = add_returns(iteration.q, episodes, returns, visits=visits)

        cuts = cut_episodes.note_debts(replace(state, cuts=iteration.cuts), episodes, visits, v)
        iteration = replace(iteration, q=q, cuts=cuts, done=iteration.done + count)
        return replace(state, iteration=iteration, num_episodes=state.num_episodes + count)

    def improve(self, state: ControlState) -> ControlState:
        """Policy improvement, once the iteration is whole: take the action with the best Q."""
        iteration = _parts(state)[1]
        evaluated = replace(state, q=iteration.q, cuts=iteration.cuts)
        evaluated = cut_episodes.correct_means(evaluated, state.policy)
        q = jnp.where(evaluated.q.has_weight, evaluated.values, jnp.nan)
        policy, gain = self._warily(evaluated, q, evaluated.argmax(q, self.ties))
        improved = replace(evaluated, policy=policy, iteration=self._next_iteration(state, gain))
        whole = iteration.done >= iteration.size
        return jax.tree.map(lambda new, old: jnp.where(whole, new, old), improved, state)

    @unguarded
    def estimates(self, state: ControlState) -> Estimates:
        q = jnp.where(state.q.has_weight, state.values, jnp.nan)
        stderr = cut_episodes.with_their_error(state, q, state.q.stderr, state.policy)
        size = state.q.effective_size
        found = Estimates(q, visits=state.q.visits, q_stderr=stderr, q_effective_size=size)
        return found.under(state.argmax(q, self.ties))

    # The rest is not in the book.

    def _next_iteration(self, state: ControlState, gain: Array) -> Iteration:
        assert state.starts is not None
        pairs = state.starts.count
        grown = self.growth * state.num_episodes.approximate() / pairs
        per_pair = jnp.minimum(jnp.maximum(self.episodes_per_pair, grown), 2**30 // pairs)
        q, size = Table.empty(state.legal.shape), jnp.int32(per_pair) * pairs
        return Iteration(q, jnp.int32(0), size, state.cuts and Cuts.none(q.mean.shape), gain)

    def _warily(self, state: ControlState, q: Array, new: Array) -> tuple[Array, Array]:
        """The `new` policy as far as `tie_margin` allows, and what it gains on the old `[S]`."""
        old, value = state.policy, under_policy(state.policy, q)
        # Free waiting has the same Q as the way on, so noise alone must not drop the way on.
        gain = under_policy(new, q) - value
        noise = jnp.linalg.norm((new - old) * jnp.nan_to_num(state.q.stderr), axis=-1)
        share = jnp.where(gain > 0, jnp.minimum(gain / (self.tie_margin * noise), 1), 0)
        # A state that is worth 0 may be in a loop already, and has nothing to lose.
        wary = state.free_loops & (self.tie_margin > 0) & (jnp.abs(value) > 0)
        share = jnp.where(wary, share, 1)[:, None]
        return share * new + (1 - share) * old, jnp.nan_to_num(gain)

    def next_batch_size(self, state: ControlState, asked: int | None) -> Array:
        iteration = _parts(state)[1]
        return jnp.minimum(iteration.size - iteration.done, asked or sizes.LARGEST_BATCH)

    def ends_round(self, state: ControlState, usual: Array | bool) -> Array:
        return _parts(state)[1].done == 0

    def update(self, state: ControlState, episodes: Episodes) -> tuple[ControlState, Metrics]:
        return checking.checked_update(self, state, episodes)

    def final_estimates(
        self, state: ControlState, env: Env, key: Array, num_steps: Array
    ) -> Estimates:
        found = self.estimates(state)
        return found if self.ties == "keep" else leave_loops(found, key, env, None, num_steps)

    @compiler.quick_jit
    def _readings(self, state: ControlState) -> Readings:
        best, gain = state.argmax(state.values, self.ties), _parts(state)[1].last_gain
        return Readings.of(state.q.stderr, 0.0 if gain is None else gain, best, state.q, 0.0)

    def diagnose(self, env: Env, result: Result) -> list[str]:
        more_data = "Raise num_episodes, or use ExploringStarts, which needs far fewer."
        signs = unfinished_iteration(result.state) or control_signs(env, result, self.at_cut)
        if signs:
            return signs
        readings = self._readings(result.state)
        return Audit(env, result, readings, more_data, only_initial_visits=True).causes()

    def __post_init__(self) -> None:
        read_greedy_settings(self)
        checks.check_fraction("growth", self.growth)
        checks.check_not_negative("tie_margin", self.tie_margin)
        if not checks.is_traced(self.episodes_per_pair):
            count = checks.check_count("episodes_per_pair", self.episodes_per_pair, most=2**30)
            assign(self, episodes_per_pair=count)

    def check_task(self, env: Env) -> None:
        check_greedy_settings(self, env)


def unfinished_iteration(state: ControlState) -> list[str]:
    if state.q.visits.exact().any():
        return []
    size = int(_parts(state)[1].size)
    return [f"No iteration was finished: raise num_episodes to several times {size:,}."]


def _parts(state: ControlState) -> tuple[Starts, Iteration]:
    assert state.starts is not None and state.iteration is not None
    return state.starts, state.iteration
