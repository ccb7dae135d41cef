"""On-policy epsilon-greedy control (Sutton and Barto, section 5.4; Zhao, algorithm 5.3)."""

import dataclasses
from typing import Any, Self

from jax import Array

from mcjax.algorithms.base import as_values
from mcjax.algorithms.control import Control
from mcjax.algorithms.greedy import ControlState
from mcjax.core import checks
from mcjax.core.policies import soften
from mcjax.core.pytree import assign, replace, struct
from mcjax.core.schedules import Power, Schedule, as_schedule, value_at
from mcjax.envs.base import Env
from mcjax.sampling.behavior import Behavior, WarmStarts
from mcjax.sampling.reached import Reached

DEFAULT_EPSILON = Power(scale=1000, power=1, floor=0.001)


@struct
class Soft(Control):
    """Exploration for tasks that cannot start anywhere.

    Args:
        epsilon: the probability of a uniform action: a number, or a schedule of the episode count.
        warm_up: the share of episodes that start warm: with a uniform action, in a uniform choice
            of the states that the run has reached. This pushes on from the edge of what is known,
            however far that is from the start. None turns it off.
    """

    epsilon: Schedule = dataclasses.field(default_factory=lambda: DEFAULT_EPSILON)
    _: dataclasses.KW_ONLY
    warm_up: float | None = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        assign(self, epsilon=as_schedule("epsilon", self.epsilon))
        if self.warm_up is not None:
            checks.check_fraction("warm_up", self.warm_up)
            assign(self, warm_up=as_values("warm_up", self.warm_up))

    @classmethod
    def textbook(cls, epsilon: Schedule = 0.1, **options: Any) -> Self:
        """The pseudocode, with every aid turned off. `options` are the constructor's."""
        return super().textbook(**{"epsilon": epsilon, "warm_up": None, **options})

    def soft_policy(self, state: ControlState) -> Array:
        """The policy `[S, A]` that episodes follow."""
        return soften(state.policy, value_at(self.epsilon, state.num_episodes), state.legal)

    def blank_state(self, env: Env) -> ControlState:
        state = super().blank_state(env)
        if self.warm_up is None:
            return state
        return replace(state, reached=Reached.nothing(env.num_states, env._state_types()))

    def behavior(self, state: ControlState) -> Behavior:
        starts = None if state.reached is None else WarmStarts(state.reached, self.warm_up)
        return self.acting(state, self.soft_policy(state), starts=starts)


@struct
class OnPolicyControl(Soft):
    """Follow the epsilon-greedy policy, and average its returns.

    Q approaches the values of the best epsilon-soft policy, `solve(env, epsilon=epsilon).q`. By
    default epsilon shrinks, so that this is nearly the optimum.

    Args:
        epsilon: the probability of a uniform action: a number, or a schedule of the episode count.
        warm_up: the share of episodes that start from a state already reached; None for none.

    The rest, such as `initial_q` `[S, A]`, are those of `ExploringStarts`.
    """

    def evaluated_policy(self, state: ControlState) -> Array:
        return self.soft_policy(state)

    def epsilon_in_q(self, state: ControlState) -> Array:
        return value_at(self.epsilon, state.num_episodes)
