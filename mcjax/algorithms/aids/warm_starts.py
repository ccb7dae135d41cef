"""Starting some episodes from the states already reached, for tasks that cannot start anywhere."""

from jax.typing import ArrayLike

from mcjax.algorithms.control_state import ControlState
from mcjax.core import Episodes, replace
from mcjax.core.schedules import Power
from mcjax.sampling import WarmStarts

# They do most of the exploring, so epsilon can shrink this fast.
SHRINKING_EPSILON = Power(scale=1000, power=1, floor=0.001)


def warm_starts(
    state: ControlState, share: ArrayLike | None, *, then_target: bool = False
) -> WarmStarts | None:
    if state.reached is None or share is None:
        return None
    return WarmStarts(state.reached, share, then_target)


def remember_states(state: ControlState, episodes: Episodes) -> ControlState:
    return replace(state, reached=state.reached and state.reached.adding(episodes.sightings))
