"""What `train` asks of an algorithm, and what the built-in ones share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.backend import compiler, limits
from mcjax.core import checks
from mcjax.core.counts import Count
from mcjax.core.episodes import ACTIVE, Episodes, Metrics
from mcjax.core.guards import unguarded
from mcjax.core.policies import greedy, under_policy
from mcjax.core.pytree import replace, struct
from mcjax.envs.base import Env, check_settings
from mcjax.sampling.behavior import Behavior


@struct
class Estimates:
    """What an algorithm has learned. Only `q` is required; NaN marks what is not known.

    Attributes:
        q: `[S, A]`.
        v: `[S]`; by default the value of `policy` according to `q`.
        policy: `[S, A]`; by default greedy in `q`.
        visits: `[S, A]`, integers or a `Count`.
        q_stderr: `[S, A]`.
        v_stderr: `[S]`.
        q_effective_size: `[S, A]`.
        v_effective_size: `[S]`.
    """

    q: Array
    v: Array | None = None
    policy: Array | None = None
    visits: Any = None
    q_stderr: Array | None = None
    v_stderr: Array | None = None
    q_effective_size: Array | None = None
    v_effective_size: Array | None = None

    def under(self, policy: Array) -> "Estimates":
        """With this `policy` `[S, A]`, and all that concerns V read from Q at its actions."""
        of_q = self.q, self.q_stderr, self.q_effective_size
        v, stderr, size = (None if x is None else under_policy(policy, x) for x in of_q)
        return replace(self, policy=policy, v=v, v_stderr=stderr, v_effective_size=size)


class Algorithm:
    """Four pure functions of a pytree state. Subclass it with `struct` to write your own.

    A policy is `[S, A]`, and the arrays of `Episodes` are `[time, lane]`.
    """

    def init(self, env: Env) -> Any:
        """The state before any episode."""
        raise NotImplementedError(f"{type(self).__name__} needs a method init(self, env).")

    def behavior(self, state: Any) -> Any:
        """How to generate the next episodes: a `Behavior`, or just a policy `[S, A]`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method behavior(self, state).")

    def update(self, state: Any, episodes: Episodes) -> tuple[Any, Any]:
        """Learn from a batch of episodes, and return `(state, metrics)`."""
        raise NotImplementedError(
            f"{type(self).__name__} needs a method update(self, state, episodes)."
        )

    def estimates(self, state: Any) -> Estimates:
        """The values and the policy that `state` holds."""
        raise NotImplementedError(f"{type(self).__name__} needs a method estimates(self, state).")


def full_estimates(algorithm: Algorithm, state: Any, env: Env) -> Estimates:
    """The algorithm's estimates, with the policy and V filled in if it gives none."""
    found = algorithm.estimates(state)
    if (policy := found.policy) is None:
        policy = greedy(found.q, action_mask=env.legal_actions)
    v = under_policy(policy, found.q) if found.v is None else found.v
    visits = Count.of(found.visits) if isinstance(found.visits, Array) else found.visits
    return replace(found, policy=policy, v=v, visits=visits)


class MonteCarlo(Algorithm):
    """An algorithm whose update has two halves: average the returns, then improve the policy.

    `train` can therefore feed it a batch of any size in chunks of bounded size. Its state has a
    `discount`, a `policy` `[S, A]` and the count `num_episodes`.
    """

    at_cut: str
    sequential: bool = False
    typical_batch_size = 2**16  # it sets the number of lanes, where batches vary

    def check(self, env: Env) -> None:
        """Raise an error if the settings do not suit `env`."""
        raise NotImplementedError

    def blank_state(self, env: Env) -> Any:
        """`init` without the checks."""
        raise NotImplementedError

    def evaluate(self, state: Any, episodes: Episodes) -> Any:
        """Average the episodes' returns into the tables."""
        raise NotImplementedError

    def improve(self, state: Any) -> Any:
        """Change the policy, once a batch has been evaluated."""
        return state

    def batch_size(self, state: Any, asked: int | None) -> Array | int:
        """How many episodes the next update should have, given what the user `asked` for."""
        return asked or (1 if self.sequential else 256)

    def worth_judging(self, state: Any, grown: Array | bool) -> Array | bool:
        """Whether a stopping rule should look now. `grown` says that the run has grown enough."""
        return grown

    @property
    def poolable(self) -> bool:
        """Whether separate runs can be merged into one, which lets `train` use every core."""
        return False

    def check_episodes(self, episodes: Episodes) -> None:
        """Raise an error if the episodes lack something that `evaluate` needs."""

    def diagnose(self, state: Any) -> list[str]:
        """Reasons of this algorithm's own to doubt its estimates, each with its remedy."""
        return []

    @unguarded
    def init(self, env: Env) -> Any:
        check_settings(env)
        limits.check_table_size(env.num_states, env.num_actions)
        limits.check_room_to_learn(env.num_states * env.num_actions)
        self.check(env)
        return _blank_state(self, env)

    def behavior(self, state: Any) -> Behavior:
        raise NotImplementedError

    @unguarded
    def update(self, state: Any, episodes: Episodes) -> tuple[Any, Metrics]:
        if not isinstance(episodes, Episodes):
            raise TypeError(
                f"episodes must be Episodes, got {type(episodes).__name__}: use rollout or "
                "Episodes.from_lists."
            )
        if np.ndim(episodes.flags) != 2:
            raise ValueError("episodes holds several batches: map update over them with jax.vmap.")
        if not checks.is_traced(episodes):
            episodes.fault.raise_if_any()
            _check_indices(episodes, *state.policy.shape)
            _check_legal(episodes, getattr(state, "legal", None))
            self.check_episodes(episodes)
        return _update(self, state, replace(episodes, size=None)), episodes.metrics


@jax.jit
def _blank_state(algorithm: MonteCarlo, env: Env) -> Any:
    return algorithm.blank_state(env)


@jax.jit
def _update(algorithm: MonteCarlo, state: Any, episodes: Episodes) -> Any:
    # The tables are indexed without bounds checks, and these episodes may be another task's.
    states = jnp.clip(episodes.states, 0, state.policy.shape[0] - 1)
    actions = jnp.clip(episodes.actions, 0, state.policy.shape[1] - 1)
    inside = (states == episodes.states) & (actions == episodes.actions)
    rewards = jnp.where(inside, episodes.rewards, jnp.nan)
    episodes = replace(episodes, states=states, actions=actions, rewards=rewards)
    return compiler.run_by_run(lambda: algorithm.improve(algorithm.evaluate(state, episodes)))


def _check_indices(episodes: Episodes, num_states: int, num_actions: int) -> None:
    for name, size in (("states", num_states), ("actions", num_actions)):
        if (largest := np.asarray(getattr(episodes, name)).max()) >= size:
            raise ValueError(
                f"episodes.{name} holds {largest}, but the task has only {size} {name}: pass the "
                "episodes of the environment that init was given."
            )


def _check_legal(episodes: Episodes, legal: Any) -> None:
    if legal is None or checks.is_traced(legal) or (legal := np.asarray(legal)).all():
        return
    states, actions, flags = jax.device_get((episodes.states, episodes.actions, episodes.flags))
    if (wrong := (flags & ACTIVE != 0) & ~legal[states, actions]).any():
        place = checks.first_place(wrong)
        raise ValueError(
            f"The episodes take action {actions[place]} in state {states[place]}, where it is "
            "illegal: correct the episodes, or allow it in action_mask."
        )


def check_initial_values(name: str, values: Any, shape: tuple[int, ...]) -> None:
    """Require one finite number, or one for each entry."""
    if np.ndim(values) != 0:
        checks.check_shape(name, values, shape, "one number or an array of shape")
    if not checks.is_traced(values):
        checks.check_entries(name, values, ~np.isfinite(values), "give finite values")


def as_values(name: str, values: Any) -> Any:
    """Numbers as one float leaf, whether they came as an int, a list or an array."""
    return checks.as_array(name, values).astype(float)
