"""Monte Carlo with exploring starts (Sutton and Barto, section 5.3; Zhao, algorithm 5.2)."""

import jax.numpy as jnp

from mcjax.algorithms.control import Control
from mcjax.algorithms.greedy import ControlState
from mcjax.core.pytree import replace, struct
from mcjax.envs.base import Env
from mcjax.envs.signatures import has_reset_to
from mcjax.sampling.behavior import Behavior, Starts


@struct
class ExploringStarts(Control):
    """Start each episode from a random legal pair, then follow the greedy policy.

    The environment needs `reset_to`; every `MDP` has it. All control algorithms take `initial_q`
    (a number or `[S, A]`), `initial_policy` (`[S, A]` or `[S]`), `visits` and `step_size`, and the
    aids `forgetting`, `smoothing`, `batch_growth`, `lag`, `sequential`, `ties` and
    `at_cut`, which `textbook()` turns off. The base classes `Control` and `Greedy` describe each.
    """

    def blank_state(self, env: Env) -> ControlState:
        return replace(super().blank_state(env), starts=every_pair(env))

    def behavior(self, state: ControlState) -> Behavior:
        return self.acting(state, state.policy, starts=state.starts)


def every_pair(env: Env) -> Starts:
    """The legal pairs of the live states."""
    if not has_reset_to(env):
        env.reset_to(jnp.zeros(()), jnp.zeros(()))  # raises the error that explains it
    return Starts.among(jnp.asarray(env.legal_actions) & jnp.asarray(env.live_states)[:, None])
