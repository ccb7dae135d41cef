"""What an algorithm has learned, and how a result reports it."""

from typing import Any

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcjax.core import Count, replace, struct
from mcjax.core.policies import as_policy, greedy, under_policy
from mcjax.envs import Env
from mcjax.estimation.table import Table, rounding_error

KINDS_OF_TABLE = "", "_stderr", "_effective_size"
_TABLES = [table + kind for table in "qv" for kind in KINDS_OF_TABLE]


@struct
class Estimates:
    """What an algorithm has learned. Give the fields that it has; NaN marks what is not known.

    Attributes:
        q: `[S, A]`.
        v: `[S]`; by default the value of `policy` according to `q`.
        policy: `[S, A]` or `[S]`; by default greedy in `q`, or without `q` the behaviour's.
        visits: `[S, A]`, integers or a `Count`.
        q_stderr: `[S, A]`.
        v_stderr: `[S]`.
        q_effective_size: `[S, A]`.
        v_effective_size: `[S]`.
    """

    q: Array | None = None
    v: Array | None = None
    policy: Array | None = None
    visits: Count | Array | None = None
    q_stderr: Array | None = None
    v_stderr: Array | None = None
    q_effective_size: Array | None = None
    v_effective_size: Array | None = None

    @staticmethod
    def from_tables(q: Table, v: Table, policy: Array) -> Estimates:
        """The means of `policy`'s tables `[S, A]` and `[S]`, with their errors and sizes."""
        errors = q.stderr, v.stderr, q.effective_size, v.effective_size
        return Estimates(q.estimate, v.estimate, policy, q.visits, *errors)

    @property
    def main_table(self) -> Array:
        """Q, or else V, or else the policy."""
        for table in (self.q, self.v, self.policy):
            if table is not None:
                return table
        raise ValueError("Estimates is empty: give it q, v or policy.")

    @property
    def counted_visits(self) -> Count | None:
        return self.visits if isinstance(self.visits, Count | None) else Count.of(self.visits)

    def under(self, policy: Array) -> Estimates:
        """With this `policy` `[S, A]`, and all that concerns V read from Q at its actions."""
        of_q = self.q, self.q_stderr, self.q_effective_size
        v, stderr, size = (None if x is None else under_policy(policy, x) for x in of_q)
        return replace(self, policy=policy, v=v, v_stderr=stderr, v_effective_size=size)

    def completed(self, env: Env) -> Estimates:
        """Checked against the task's sizes, with the policy and V filled in from Q."""
        policy, v = self.policy, self.v
        if policy is not None and jnp.ndim(policy) == 1:
            policy = as_policy("Estimates.policy", policy, env.legal_actions, env.live_states)
        for name in (*_TABLES, "policy"):
            if (table := policy if name == "policy" else getattr(self, name)) is not None:
                chex.assert_shape(table, _shape(name, env), custom_message=f"Estimates.{name}")
        if self.q is not None:
            policy = greedy(self.q, action_mask=env.legal_actions) if policy is None else policy
            v = under_policy(policy, self.q) if v is None else v
        return replace(self, policy=policy, v=v, visits=self.counted_visits)

    def reported(
        self, env: Env, terminal: chex.Array, length: ArrayLike, spoiled: ArrayLike = False
    ) -> dict[str, Any]:
        """A result's values, errors and sizes, after episodes of this mean `length`.

        They are 0 in the `terminal` `[S]` states, and NaN where they are not known.
        """
        rewards_a_return = 1 / jnp.maximum(1 / jnp.maximum(length, 1), 1 - env.discount)

        def table(name: str) -> Array:
            if (values := getattr(self, name)) is None:
                values = jnp.full(_shape(name, env), jnp.nan)
            elif name.endswith("stderr"):
                values = jnp.hypot(values, rounding_error(getattr(self, name[0]), rewards_a_return))
            values = jnp.where(terminal if name[0] == "v" else terminal[:, None], 0, values)
            return jnp.where(spoiled, jnp.nan, values)

        return {name: table(name) for name in _TABLES}


def _shape(name: str, env: Env) -> tuple[int, ...]:
    return (env.num_states,) if name[0] == "v" else (env.num_states, env.num_actions)
