"""What the three running-mean control algorithms share beyond the book.

That is their settings, their use of two cores, their standard errors and their diagnosis.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.algorithms import checking
from mcjax.algorithms.aids import cut_episodes, forgetting
from mcjax.algorithms.aids.loops import leave_loops
from mcjax.algorithms.control_state import ControlState
from mcjax.algorithms.protocol import Algorithm, Traits
from mcjax.backend import compiler, sizes
from mcjax.backend.batching import only_if
from mcjax.core import Episodes, Metrics, assign, checks, replace, unguarded
from mcjax.core.policies import as_policy
from mcjax.core.schedules import Schedule, as_schedule
from mcjax.diagnosis import Audit, Readings, control_signs
from mcjax.envs import Env
from mcjax.estimation import VISIT_RULES, Table
from mcjax.results import Estimates, Result
from mcjax.sampling import Reached

SMALLEST_BATCH = 64

NO_AIDS: dict[str, Any] = {
    "forgetting": 0,
    "smoothing": None,
    "ties": "keep",
    "at_cut": "keep",
    "batch_growth": 0,
    "lag": 0,
    "sequential": True,
}
NO_WARM_UP: dict[str, Any] = {"warm_up": None}


class Control(Algorithm[ControlState]):
    """A subclass lists these settings as its fields. `ExploringStarts` describes them."""

    visits: str
    step_size: Schedule | None = None
    initial_q: ArrayLike
    initial_policy: ArrayLike | None
    forgetting: float
    smoothing: ArrayLike | None
    ties: str
    at_cut: str
    batch_growth: float
    lag: float
    sequential: bool
    warm_up: ArrayLike | None = None

    def evaluated_policy(self, state: ControlState) -> Array:
        """The policy whose values Q estimates."""
        return state.policy

    def epsilon_in_q(self, state: ControlState) -> ArrayLike:
        """How often that policy acts at random."""
        return 0.0

    def with_aids(self, state: ControlState, env: Env) -> ControlState:
        """A first state, with room for what the aids keep."""
        state = cut_episodes.prepare(state, env, self.at_cut)
        if not self._order_is_free:  # then cut returns fade fast enough by themselves
            state = replace(state, cuts=None)
        if self.smoothing is not None:
            state = replace(state, smoothed=(state.q.mean, jnp.zeros_like(state.q.mean)))
        if self.warm_up is not None:
            state = replace(state, reached=Reached.nothing(env.num_states, env._state_types()))
        return state

    def after_episode(self, state: ControlState) -> ControlState:
        """Count the episode that `learn` has taken. Without aids, that is all."""
        one = jnp.int32(1)

        def fade(q: Table) -> Table:
            return forgetting.forget(replace(state, q=q), one, self.forgetting).q

        q = only_if(self.step_size is None and self.forgetting > 0, fade, state.q)
        counted = replace(state, q=q, num_episodes=state.num_episodes + one)
        return forgetting.smooth(counted, one, self.smoothing)

    @property
    def _order_is_free(self) -> bool:
        return self.step_size is None and not self.sequential

    @property
    def traits(self) -> Traits:
        return Traits(
            chunks=True,
            lag=self.lag if self._order_is_free else None,
            # Warm starts and the steps after a cut need the lanes' sampler.
            sequential=self.sequential and self.at_cut == "keep" and self.warm_up is None,
            typical_batch_size=256,
        )

    def next_batch_size(self, state: ControlState, asked: int | None) -> Array | int | None:
        if asked or self.traits.sequential:
            return asked
        if self.sequential:
            return 1
        done = state.num_episodes.approximate()
        # Each update passes over the whole table, so a large one needs large batches sooner.
        worth_a_pass = jnp.minimum(done / 16, state.policy.size / 256)
        wanted = self.batch_growth * jnp.maximum(jnp.sqrt(done), worth_a_pass)
        return jnp.clip(wanted, SMALLEST_BATCH, sizes.LARGEST_BATCH).astype(jnp.int32)

    def update(self, state: ControlState, episodes: Episodes) -> tuple[ControlState, Metrics]:
        return checking.checked_update(self, state, episodes)

    def fork(self, state: ControlState, skipped: Array) -> ControlState:
        state = forgetting.forget(state, skipped, self.forgetting)
        state = replace(state, num_episodes=state.num_episodes + skipped)
        return forgetting.fade_smoothed(state, skipped, self.smoothing)

    def join(self, base: ControlState, earlier: ControlState, later: ControlState) -> ControlState:
        base, earlier = (
            self.fork(state, state.num_episodes.until(later.num_episodes))
            for state in (base, earlier)
        )
        state = replace(later, q=later.q.merge(earlier.q).without(base.q))
        if later.cuts and earlier.cuts and base.cuts:
            state = replace(state, cuts=later.cuts.merge(earlier.cuts).merge(base.cuts, -1))
            state = cut_episodes.correct_means(state, self.evaluated_policy(state))
        if later.reached and earlier.reached:
            state = replace(state, reached=earlier.reached.merge(later.reached))
        if later.steps_used and earlier.steps_used and base.steps_used:
            used = later.steps_used + earlier.steps_used + -base.steps_used
            state = replace(state, steps_used=used)
        return self.improve(forgetting.join_smoothed(state, base, earlier))

    @unguarded
    def estimates(self, state: ControlState) -> Estimates:
        q = state.values if state.smoothed is None else state.smoothed[0]
        stderr, size = self._noise(state), state.q.effective_size
        if self.step_size is None:
            stderr = forgetting.with_drift(state, stderr, self.forgetting, self.smoothing)
            size *= forgetting.freshness(state.q, self.forgetting)
        q = jnp.where(state.q.has_weight, q, jnp.nan)
        stderr = cut_episodes.with_their_error(state, q, stderr, self.evaluated_policy(state))
        # One return at a time cannot be pooled by episode.
        known = None if self.sequential and self.visits == "every" else stderr
        found = Estimates(q, visits=state.q.visits, q_stderr=known, q_effective_size=size)
        return found.under(state.argmax(q, self.ties))

    def final_estimates(
        self, state: ControlState, env: Env, key: Array, num_steps: Array
    ) -> Estimates:
        found = self.estimates(state)
        return (
            found if self.ties == "keep" else leave_loops(found, key, env, state.reached, num_steps)
        )

    def _noise(self, state: ControlState) -> Array:
        """`[S, A]`: the part of Q's error that comes from the spread of its returns."""
        if self.step_size is None:
            return forgetting.recent_stderr(state.q, self.forgetting)
        return state.q.stderr_of_steps

    @compiler.quick_jit
    def _readings(self, state: ControlState) -> Readings:
        best = state.argmax(state.values, self.ties)
        gain = forgetting.recent_gain(state, self.ties)
        return Readings.of(self._noise(state), gain, best, state.q, self.epsilon_in_q(state))

    def diagnose(self, env: Env, result: Result) -> list[str]:
        more_data = "Raise num_episodes."
        if self.sequential:
            more_data = "Raise num_episodes, or use the defaults in place of textbook()."
        elif self.step_size is not None:
            more_data = "Raise num_episodes, and lower step_size or leave it out."
        # These signs make Q itself unsound, and then an audit would blame the wrong cause.
        signs = control_signs(env, result, self.at_cut, self.sequential, self.warm_up)
        return signs or Audit(env, result, self._readings(result.state), more_data).causes()

    def __post_init__(self) -> None:
        checks.check_choice("visits", self.visits, VISIT_RULES)
        checks.check_not_negative("forgetting", self.forgetting)
        checks.check_not_negative("batch_growth", self.batch_growth)
        checks.check_fraction("lag", self.lag)
        read_greedy_settings(self)
        for name in ("smoothing", "warm_up"):
            if (share := getattr(self, name)) is not None:
                checks.check_fraction(name, share)
                assign(self, **{name: checking.as_floats(name, share)})
        if self.step_size is not None:
            assign(self, step_size=as_schedule("step_size", self.step_size))

    def check_task(self, env: Env) -> None:
        check_greedy_settings(self, env)


def read_greedy_settings(algorithm: Any) -> None:
    """Check the settings that MC Basic has too, and store each array as one leaf."""
    checks.check_choice("ties", algorithm.ties, ("split", "keep"))
    checks.check_choice("at_cut", algorithm.at_cut, ("bootstrap", "keep"))
    assign(algorithm, initial_q=checking.as_floats("initial_q", algorithm.initial_q))
    assign(algorithm, initial_policy=checking.as_leaf("initial_policy", algorithm.initial_policy))


def check_greedy_settings(algorithm: Any, env: Env) -> None:
    checking.check_initial_q(algorithm.initial_q, env)
    if algorithm.initial_policy is not None:
        as_policy("initial_policy", algorithm.initial_policy, env.legal_actions, env.live_states)
