"""How episodes are generated."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.core import replace, static, struct
from mcjax.core.policies import as_policy
from mcjax.envs import Env
from mcjax.envs.signatures import has_reset_to
from mcjax.sampling.reached import Reached

MOST_LEAST_STEPS = 256


@struct
class Starts:
    """The pairs that episodes start from, in place of the environment's `reset`."""

    pairs: Array  # [S * A], `state * A + action`; the first `count` are used
    count: Array  # []
    turn: Array | None = None  # []; the pairs take turns from this one on. None draws at random.

    @staticmethod
    def among(allowed: ArrayLike) -> Starts:
        """Uniform over the true entries of `allowed` `[S, A]`."""
        flat = jnp.ravel(allowed)
        pairs = jnp.nonzero(flat, size=flat.size)[0]
        return Starts(pairs.astype(jnp.int32), flat.sum(dtype=jnp.int32))

    @staticmethod
    def anywhere_in(env: Env) -> Starts:
        """The legal pairs of the live states."""
        if not has_reset_to(env):
            env.reset_to(jnp.zeros(()), jnp.zeros(()))  # raises the error that explains it
        return Starts.among(jnp.asarray(env.legal_actions) & jnp.asarray(env.live_states)[:, None])


@struct
class WarmStarts:
    """Starts with a uniform action, in a uniform choice of the states already reached."""

    reached: Reached
    share: ArrayLike  # [], of all episodes
    then_target: bool = static(False)  # whether the later steps follow the behaviour's target


@struct
class Behavior:
    """What `rollout` needs to know of an algorithm.

    Attributes:
        policy: `[S, A]` action probabilities.
        starts: exploring starts or warm starts, or None for the environment's own.
        follow_tails: whether a cut episode goes on, unrecorded, to give the rest of its return.
        least_steps: in place of that, a cut episode goes on until it has had this many steps, at
            most 256.
        target: `[S, A]`. Tails carry their importance ratio for this policy, and the steps up to
            `least_steps` follow it.
    """

    policy: Array
    starts: Starts | WarmStarts | None = None
    follow_tails: bool = static(True)
    least_steps: ArrayLike | None = None
    target: Array | None = None

    @property
    def warm_on_target(self) -> bool:
        return isinstance(self.starts, WarmStarts) and self.starts.then_target

    def longest_episode(self, max_steps: int) -> int:
        """The most rows that one episode can take."""
        return max_steps if self.least_steps is None else max(max_steps, MOST_LEAST_STEPS)


def ready_behavior(given: Behavior | Array, env: Env) -> Behavior:
    """`as_behavior` inside `train`. The sampler checks a traced `[S, A]` policy by itself."""
    behavior = given if isinstance(given, Behavior) else Behavior(given)
    shape = env.num_states, env.num_actions
    policies = [policy for policy in (behavior.policy, behavior.target) if policy is not None]
    if all(isinstance(policy, jax.core.Tracer) and policy.shape == shape for policy in policies):
        return behavior
    return as_behavior("behavior", behavior, env)


def as_behavior(name: str, given: Behavior | Array, env: Env) -> Behavior:
    """Check a user's `Behavior` or plain policy, and give a `Behavior` with `[S, A]` policies."""
    behavior = given if isinstance(given, Behavior) else Behavior(given)
    masks, target = (env.legal_actions, env.live_states), behavior.target
    return replace(
        behavior,
        policy=as_policy(name, behavior.policy, *masks),
        target=None if target is None else as_policy("target", target, *masks),
    )
