"""How episodes are generated."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from mcjax.core import checks
from mcjax.core.policies import as_policy
from mcjax.core.pytree import replace, static, struct
from mcjax.envs.base import Env

# A warm-up has floor(101 ** U) steps for a uniform U: all scales up to this one are equally likely.
LONGEST_WARM_UP = 100


@struct
class Starts:
    """The pairs that episodes start from, in place of the environment's `reset`."""

    pairs: Array  # [S * A], `state * A + action`; the first `count` are used
    count: Array  # []
    turn: Array | None = None  # []; the pairs take turns from this one on. None draws at random.

    @staticmethod
    def among(allowed: Any) -> "Starts":
        """Uniform over the true entries of `allowed` `[S, A]`."""
        flat = jnp.ravel(allowed)
        pairs = jnp.nonzero(flat, size=flat.size)[0]
        return Starts(pairs.astype(jnp.int32), flat.sum(dtype=jnp.int32))


@struct
class Steering:
    """How a warm-up moves before its last action, and where it ends early."""

    policy: Array  # [S, A]
    stop_probs: Array  # [S], the probability that the next action is the last


@struct
class Behavior:
    """What `rollout` needs to know of an algorithm.

    Attributes:
        policy: `[S, A]` action probabilities.
        starts: exploring starts, or None for the environment's own.
        warm_up: the share of episodes that begin with up to 100 uniform actions, and are recorded
            from the last of them. If such an episode ends sooner, a plain one replaces it.
        steering: a better way than uniform for warm-ups.
        follow_tails: whether a cut episode goes on, unrecorded, to give the rest of its return.
        target: `[S, A]`; with it, tails also carry their importance ratio for this policy.
    """

    policy: Array
    starts: Starts | None = None
    warm_up: Any = None
    steering: Steering | None = None
    follow_tails: bool = static(True)
    target: Array | None = None

    def longest_episode(self, max_steps: int) -> int:
        """The most rows that one episode can take, with a warm-up."""
        return max_steps + (0 if self.warm_up is None else LONGEST_WARM_UP)


def as_behavior(name: str, given: Any, env: Env) -> Behavior:
    """Check a user's `Behavior` or plain policy, and give a `Behavior` with `[S, A]` policies."""
    behavior = given if isinstance(given, Behavior) else Behavior(given)
    masks, target = (env.legal_actions, env.live_states), behavior.target
    if behavior.warm_up is not None:
        checks.check_fraction("warm_up", behavior.warm_up)
    if (steering := behavior.steering) is not None:
        checks.check_shape("stop_probs", steering.stop_probs, (env.num_states,), "[states]")
        steering = replace(steering, policy=as_policy("steering", steering.policy, *masks))
    return replace(
        behavior,
        steering=steering,
        policy=as_policy(name, behavior.policy, *masks),
        target=None if target is None else as_policy("target", target, *masks),
    )
