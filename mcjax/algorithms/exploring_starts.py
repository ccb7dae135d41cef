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

    The environment needs `reset_to`; every `MDP` has it. The arguments are those that all control
    algorithms share: `visits`, `step_size`, `initial_q`, `initial_policy`, and the aids
    `forgetting`, `tie_margin`, `smoothing`, `batch_growth`, `ties` and `at_cut`.
    """

    def blank_state(self, env: Env) -> ControlState:
        return replace(super().blank_state(env), starts=every_pair(env))

    def behavior(self, state: ControlState) -> Behavior:
        return Behavior(state.policy, starts=state.starts, follow_tails=False)


def every_pair(env: Env) -> Starts:
    """The legal pairs of the live states."""
    if not has_reset_to(env):
        env.reset_to(jnp.zeros(()), jnp.zeros(()))  # raises the error that explains it
    return Starts.among(jnp.asarray(env.legal_actions) & jnp.asarray(env.live_states)[:, None])
