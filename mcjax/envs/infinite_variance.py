"""The task whose importance weights have infinite variance (Sutton and Barto, example 5.5)."""

import numpy as np

from mcjax.core import struct
from mcjax.envs.arguments import Number, as_fraction, as_whole
from mcjax.envs.mdp import MDP


@struct
class InfiniteVariance(MDP):
    """One state. Left (0) loops, or else ends with reward 1. Right (1) ends with reward 0.

    Args:
        loop_prob: the probability that left loops. From 0.5 up, ordinary importance sampling of
            `target_policy` from `behavior_policy` has infinite variance at discount 1.
        discount: in [0, 1].
        max_steps: how many steps of an episode are recorded.
    """

    action_names = ("left", "right")

    def __init__(
        self, *, loop_prob: Number = 0.9, discount: Number = 1.0, max_steps: int | None = 128
    ) -> None:
        loop = as_fraction("loop_prob", loop_prob)
        super().__init__(
            probs=[[[loop, 1 - loop], [0.0, 1.0]]],
            next_states=[[[0, 0], [0, 0]]],
            rewards=[[[0.0, 1.0], [0.0, 0.0]]],
            terminated=[[[False, True], [True, True]]],
            start_probs=[1.0],
            discount=discount,
            max_steps=max_steps,
        )

    @property
    def target_policy(self) -> np.ndarray:
        """`[1, 2]`: always left. It is worth 1 at discount 1."""
        return np.array([[1.0, 0.0]])

    @property
    def behavior_policy(self) -> np.ndarray:
        """`[1, 2]`: a fair coin."""
        return np.array([[0.5, 0.5]])

    def state_index(self) -> int:
        """The number of the only state."""
        return 0

    def describe_state(self, index: int) -> str:
        as_whole("state", index, 0, 0)
        return "the only state"
