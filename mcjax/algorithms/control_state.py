"""The state of every control algorithm."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.core import Count, struct
from mcjax.core.policies import argmax_policy, as_policy, uniform_policy
from mcjax.envs import Env
from mcjax.estimation import Table
from mcjax.estimation.cuts import Cuts
from mcjax.sampling import Reached, Starts


@struct
class Iteration:
    """The policy evaluation that MC Basic has under way."""

    q: Table  # [S, A]
    done: Array  # episodes so far
    size: Array  # episodes in all
    cuts: Cuts | None = None
    last_gain: Array | None = None  # [S], by which the improvement before it raised V


@struct
class ControlState:
    q: Table  # [S, A]: each pair's average return, and the weight C of its returns
    policy: Array  # [S, A], greedy as of the last improvement
    legal: Array  # [S, A]
    discount: Array
    num_episodes: Count
    starts: Starts | None = None  # for exploring starts
    behavior: Array | None = None  # [S, A], for a fixed behaviour policy
    steps_used: Count | None = None  # off-policy, the steps whose weight was not 0
    iteration: Iteration | None = None
    # The rest belong to the aids.
    free_loops: Array | bool = False  # [], whether a policy could circle for ever at no cost
    smoothed: tuple[Array, Array] | None = None  # [S, A] each: a recent mean of q, its weight
    cuts: Cuts | None = None  # what q owes to the values after cuts
    news_age: Array | None = None  # [S], see `age_of_news`
    reached: Reached | None = None  # for warm starts

    @staticmethod
    def first(env: Env, q: Table, policy: ArrayLike | None, ties: str) -> ControlState:
        """Without a `policy`, all legal actions share, or with `"split"` the best of them."""
        legal = jnp.asarray(env.legal_actions)
        if policy is not None:
            probs = as_policy("initial_policy", policy, legal, env.live_states)
        elif ties == "split":
            probs = argmax_policy(q.mean, legal)
        else:
            probs = uniform_policy(legal)
        return ControlState(q, probs, legal, jnp.asarray(env.discount, float), Count.of(0))

    @property
    def values(self) -> Array:
        """Q `[S, A]`: the mean returns, and the initial value where there are none."""
        return self.q.mean if self.cuts is None else self.q.mean + self.cuts.correction

    def argmax(self, q: Array, ties: str) -> Array:
        """The policy made greedy in `q` `[S, A]`, in the states that have been visited."""
        best = argmax_policy(q, self.legal, self.policy if ties == "keep" else None)
        return jnp.where(self.q.has_weight.any(-1, keepdims=True), best, self.policy)
