"""On-policy epsilon-greedy control (Sutton and Barto, section 5.4; Zhao, algorithm 5.3)."""

import dataclasses
from typing import Any, Self

from jax import Array

from mcjax.algorithms.base import as_values
from mcjax.algorithms.control import Control, ControlState
from mcjax.core import checks
from mcjax.core.policies import soften
from mcjax.core.pytree import assign, struct
from mcjax.core.schedules import Power, Schedule, as_schedule, value_at
from mcjax.sampling.behavior import Behavior


@struct
class Soft(Control):
    """Exploration for tasks that cannot start anywhere.

    Args:
        epsilon: the probability of a uniform action: a number, or a schedule of the episode count.
        warm_up: the share of episodes that begin with up to 100 unrecorded uniform actions, which
            reaches states that the policy avoids. None turns it off.
    """

    epsilon: Schedule = dataclasses.field(default_factory=lambda: Power(scale=3, floor=0.001))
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
        return soften(state.policy, value_at(self.epsilon, state.num_episodes), state.legal)

    def behavior(self, state: ControlState) -> Behavior:
        return Behavior(self.soft_policy(state), warm_up=self.warm_up, follow_tails=False)


@struct
class OnPolicyControl(Soft):
    """Follow the epsilon-greedy policy, and average its returns.

    Q approaches the values of the best epsilon-soft policy, `solve(env, epsilon=epsilon).q`. By
    default epsilon shrinks, so that this is nearly the optimum. Besides `epsilon` and `warm_up`,
    the arguments are those of `ExploringStarts`.
    """

    def evaluated_policy(self, state: ControlState) -> Array:
        return self.soft_policy(state)
