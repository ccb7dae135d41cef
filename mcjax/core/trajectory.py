"""One episode inside compiled code, to be taken a step at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax


class Step(NamedTuple):
    """One step of a `Trajectory`. All fields are scalars."""

    time: Array
    state: Array
    action: Array
    reward: Array
    behavior_prob: Array
    is_new_state: Array  # whether the state does not appear earlier in the episode
    is_new_pair: Array

    @property
    def pair(self) -> tuple[Array, Array]:
        return self.state, self.action

    def counts_for_v(self, visits: str) -> Array | bool:
        """Whether the step's return counts, under `"first"`, `"every"` or `"initial"` visits."""
        return visits == "every" or (self.is_new_state if visits == "first" else self.time == 0)

    def counts_for_q(self, visits: str) -> Array | bool:
        return self.is_new_pair if visits == "first" else self.counts_for_v(visits)


class Trajectory(NamedTuple):
    """One episode inside compiled code, as `Algorithm.learn` gets it.

    Attributes:
        length: T, the number of recorded steps.
        rest: the return that follows the last of them; 0 if the episode ended there.
        discount: the task's.
        step: gives the `Step` at a time from 0 to T - 1.
    """

    length: Array
    rest: Array
    discount: Array
    step: Callable[[Array], Step]

    def backward(
        self, visit: Callable[..., Any], *values: Any, until: Callable[..., Array] | None = None
    ) -> Any:
        """`values = visit(step, *values)` for t = T - 1, ..., 0, or `until(*values)` holds."""

        def go_back(loop: tuple[Array, Any], **known: Any) -> tuple[Array, Any]:
            new = visit(self.step(loop[0])._replace(**known), *loop[1])
            if type(new) not in (tuple, list) or len(new) != len(values):
                raise TypeError(
                    f"visit must return a tuple of the {len(values)} values that it takes after "
                    "the step. For one value, write return (value,)."
                )
            return loop[0] - 1, tuple(new)

        def go_back_to_a_first_visit(loop: tuple[Array, Any]) -> tuple[Array, Any]:
            # Repeated pairs get a loop of their own, from which `only_if` drops out.
            repeat = functools.partial(go_back, is_new_state=np.False_, is_new_pair=np.False_)
            loop = lax.while_loop(lambda loop: ~self.step(loop[0]).is_new_pair, repeat, loop)
            return go_back(loop, is_new_pair=np.True_)

        last = self.length - 1, values
        if until is None:
            return lax.while_loop(lambda loop: loop[0] >= 0, go_back_to_a_first_visit, last)[1]
        return lax.while_loop(lambda loop: (loop[0] >= 0) & ~until(*loop[1]), go_back, last)[1]
