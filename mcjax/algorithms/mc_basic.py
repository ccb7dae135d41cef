"""MC Basic (Zhao, algorithm 5.1): policy iteration, with Q estimated from episodes."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from mcjax.algorithms.exploring_starts import every_pair
from mcjax.algorithms.greedy import LARGEST_BATCH, ControlState, Greedy
from mcjax.algorithms.steps import pair_visits
from mcjax.core import checks
from mcjax.core.episodes import Episodes
from mcjax.core.policies import under_policy
from mcjax.core.pytree import assign, replace, struct
from mcjax.envs.base import Env
from mcjax.estimation.averaging import add_returns
from mcjax.estimation.cuts import Cuts
from mcjax.estimation.table import Table
from mcjax.sampling.behavior import Behavior, Starts


@struct
class Iteration:
    """The policy evaluation that is under way."""

    q: Table  # [S, A]
    done: Array  # episodes so far
    size: Array  # episodes in all
    cuts: Cuts | None = None
    last_gain: Array | None = None  # [S], by which the improvement before it raised V


@struct
class MCBasic(Greedy):
    """Evaluate the policy afresh with episodes from every legal pair, then make it greedy.

    The result holds the last whole iteration; a partial one improves nothing. The environment
    needs `reset_to`.

    Args:
        episodes_per_pair: the least number of episodes from each pair in an iteration.
        growth: an iteration takes at least this share of the episodes so far, so that the
            estimates sharpen as the policy settles. 0 keeps iterations the same size.
        tie_margin: where a policy could circle for ever at no cost, a state turns wholly greedy
            only for a gain of this many standard errors, and partly for less. 0 turns that off.

    The other arguments are `initial_q` `[S, A]`, `initial_policy` `[S, A]` or `[S]`, `ties` and
    `at_cut`, as for `ExploringStarts`.
    """

    episodes_per_pair: Any = 1
    growth: float = 0.25
    tie_margin: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_fraction("growth", self.growth)
        checks.check_not_negative("tie_margin", self.tie_margin)
        if not checks.is_traced(self.episodes_per_pair):
            count = checks.check_count("episodes_per_pair", self.episodes_per_pair, most=2**30)
            assign(self, episodes_per_pair=count)

    @classmethod
    def textbook(cls, episodes_per_pair: Any = 1, **options: Any) -> Self:
        """The pseudocode: iterations of one size, and episodes of at most `env.max_steps` steps."""
        plain = {"growth": 0, "tie_margin": 0, "ties": "keep", "at_cut": "keep"}
        return cls(episodes_per_pair, **{**plain, **options})

    def blank_state(self, env: Env) -> ControlState:
        state = replace(super().blank_state(env), starts=every_pair(env))
        return replace(state, iteration=self._next_iteration(state, jnp.zeros(env.num_states)))

    def _next_iteration(self, state: ControlState, gain: Array) -> Iteration:
        pairs = _starts(state).count
        grown = self.growth * state.num_episodes.approximate() / pairs
        per_pair = jnp.minimum(jnp.maximum(self.episodes_per_pair, grown), 2**30 // pairs)
        q, size = Table.empty(state.legal.shape), jnp.int32(per_pair) * pairs
        return Iteration(q, jnp.int32(0), size, state.cuts and Cuts.none(q.mean.shape), gain)

    def behavior(self, state: ControlState) -> Behavior:
        starts = replace(_starts(state), turn=state.iteration.done % _starts(state).count)
        return self.acting(state, state.policy, starts=starts)

    def batch_size(self, state: ControlState, asked: int | None) -> Array:
        return jnp.minimum(self.episodes_left(state), asked or LARGEST_BATCH)

    def episodes_left(self, state: ControlState) -> Array:
        """How many more episodes the iteration needs."""
        return state.iteration.size - state.iteration.done

    def evaluate(self, state: ControlState, episodes: Episodes) -> ControlState:
        iteration, count = state.iteration, episodes.metrics.num_episodes
        state, episodes = self.noticing_loops(state, episodes)
        returns = self.returns(state, episodes)
        visits = pair_visits(episodes, state.policy, "initial")
        q = add_returns(iteration.q, visits, returns, num_rows=episodes.num_rows)
        cuts = self.with_cuts_of(iteration.cuts, state, episodes, visits, None)
        iteration = replace(iteration, q=q, cuts=cuts, done=iteration.done + count)
        return replace(state, iteration=iteration, num_episodes=state.num_episodes + count)

    def improve(self, state: ControlState) -> ControlState:
        evaluated = self.settled(replace(state, q=state.iteration.q, cuts=state.iteration.cuts))
        policy, gain = self._next_policy(evaluated)
        improved = replace(evaluated, policy=policy, iteration=self._next_iteration(state, gain))
        whole = self.episodes_left(state) <= 0
        return jax.tree.map(lambda new, old: jnp.where(whole, new, old), improved, state)

    def _next_policy(self, state: ControlState) -> tuple[Array, Array]:
        """Also gives what the greedy policy gains on the old one `[S]`."""
        old, q = state.policy, jnp.where(state.q.has_weight, state.values, jnp.nan)
        new, value = self.improved(state, q), under_policy(old, q)
        # Free waiting has the same Q as the way on, so noise alone must not drop the way on.
        gain = under_policy(new, q) - value
        noise = jnp.linalg.norm((new - old) * jnp.nan_to_num(state.q.stderr), axis=-1)
        share = jnp.where(gain > 0, jnp.minimum(gain / (self.tie_margin * noise), 1), 0)
        # A state that is worth 0 may be in a loop already, and has nothing to lose.
        wary = state.free_loops & (self.tie_margin > 0) & (jnp.abs(value) > 0)
        share = jnp.where(wary, share, 1)[:, None]
        return share * new + (1 - share) * old, jnp.nan_to_num(gain)

    def recent_gain(self, state: ControlState) -> Array:
        return state.iteration.last_gain

    def worth_judging(self, state: ControlState, grown: Array | bool) -> Array:
        return state.iteration.done == 0

    def diagnose(self, state: ControlState) -> list[str]:
        if state.q.visits.exact().any():
            return []
        return [
            "No iteration was finished: raise num_episodes to several times "
            f"{int(state.iteration.size):,}."
        ]


def _starts(state: ControlState) -> Starts:
    assert state.starts is not None
    return state.starts
