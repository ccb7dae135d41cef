"""What went wrong inside compiled code, kept as numbers until the host can raise it."""

from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mcjax.core.pytree import struct

TAIL_LIMIT = 1_000_000


class Cause(IntEnum):
    NONE = 0
    BAD_START = 1
    BAD_STATE = 2
    BAD_REWARD = 3
    NO_ACTION = 4
    BAD_POLICY = 5
    BAD_DISCOUNT = 6
    NEVER_ENDS = 7
    NOT_FINITE = 8


_MESSAGES = {
    Cause.BAD_START: (
        "An episode starts in state {index}, which is out of range: reset, reset_to and observe "
        "must give numbers from 0 to num_states - 1."
    ),
    Cause.BAD_STATE: (
        "step went to state {index} from state {state} with action {action}, which is out of "
        "range: keep states from 0 to num_states - 1, on the last step too, or raise num_states."
    ),
    Cause.BAD_REWARD: (
        "step gave the reward {value} in state {state} for action {action}: rewards must be finite."
    ),
    Cause.NO_ACTION: (
        "An episode has to act in state {state}, which has no legal action or is listed in "
        "terminal_states: allow an action in action_mask, or return terminated=True on the way in."
    ),
    Cause.BAD_POLICY: (
        "The policy's row for state {state} is not a distribution over the legal actions: check "
        "the policy, and that epsilon stays in [0, 1]."
    ),
    Cause.BAD_DISCOUNT: "discount is {value}: give a number in [0, 1].",
    Cause.NEVER_ENDS: (
        f"An episode never ends: it is in state {{state}} after {TAIL_LIMIT:,} more steps than "
        "max_steps, and the discount has not made the rest negligible. Use a policy that ends, a "
        "smaller discount, or at_cut='keep' for the returns of the first max_steps steps."
    ),
    Cause.NOT_FINITE: (
        "The estimate for state {state} is not finite: check that the returns and importance "
        "weights fit float32, and that step_size stays in [0, 1]."
    ),
}


@struct
class Fault:
    """The first thing that went wrong in a run, and where. All fields are scalars."""

    cause: Array
    state: Array
    action: Array
    index: Array
    value: Array

    @staticmethod
    def of(
        cause: Any = Cause.NONE,
        *,
        when: Any = True,
        state: Any = 0,
        action: Any = 0,
        index: Any = 0,
        value: Any = 0,
    ) -> Fault:
        numbers = (jnp.where(when, jnp.int32(cause), 0), state, action, index)
        return Fault(*(jnp.int32(number) for number in numbers), jnp.asarray(value, float))  # type: ignore[call-arg]

    @property
    def occurred(self) -> Array:
        return self.cause != 0

    def __or__(self, later: Fault) -> Fault:
        return jax.tree.map(lambda old, new: jnp.where(self.occurred, old, new), self, later)

    def __bool__(self) -> bool:
        return int(self.cause) != 0

    def raise_if_any(self) -> None:
        if self:
            details = {name: number.item() for name, number in vars(self).items()}
            raise ValueError(_MESSAGES[Cause(details["cause"])].format(**details))
