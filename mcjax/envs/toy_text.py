"""Names and charts for Gymnasium's own tasks. `from_gymnasium` fills in their tables."""

import chex
import numpy as np
from numpy.typing import ArrayLike

from mcjax.core.pytree import struct
from mcjax.envs import charts
from mcjax.envs.arguments import as_position, as_whole, per_state
from mcjax.envs.grid import GridTask
from mcjax.envs.mdp import MDP

_PLACES = ("red", "green", "yellow", "blue", "taxi")
_TAXI_SHAPE = (5, 5, 5, 4)


@struct
class FrozenLake(GridTask):
    """Gymnasium's FrozenLake. The layout has "S" (start), "H" (hole) and "G" (goal)."""

    action_names = ("left", "down", "right", "up")


@struct
class CliffWalking(GridTask):
    """Gymnasium's CliffWalking. The layout has "S" (start), "C" (cliff) and "G" (goal)."""

    action_names = ("up", "right", "down", "left")


@struct
class Taxi(MDP):
    """Gymnasium's Taxi. Every action is legal: its own action mask is only advice."""

    action_names = ("south", "north", "east", "west", "pickup", "dropoff")

    def state_index(
        self, row: int, column: int, passenger: int | str, destination: int | str
    ) -> int:
        """The number of a state. Places are red, green, yellow, blue and taxi, or 0 to 4."""
        position = (
            as_whole("row", row, 0, 4),
            as_whole("column", column, 0, 4),
            as_position("passenger", passenger, _PLACES),
            as_position("destination", destination, _PLACES[:-1]),
        )
        return int(np.ravel_multi_index(position, _TAXI_SHAPE))

    def describe_state(self, index: int) -> str:
        index = as_whole("state", index, 0, self.num_states - 1)
        row, column, passenger, destination = np.unravel_index(index, _TAXI_SHAPE)
        return f"row {row}, column {column}, passenger {_trip(int(passenger), int(destination))}"

    def as_table(self, values: ArrayLike) -> chex.Array:
        """`[S, ...]` as `[row, column, passenger, destination, ...]`."""
        array = per_state(values, self.num_states)
        return array.reshape(*_TAXI_SHAPE, *array.shape[1:])

    def format_policy(self, policy: ArrayLike) -> str:
        """A grid of the likeliest actions for each trip: from each place, and once aboard."""
        symbols = charts.action_symbols(self, policy).reshape(_TAXI_SHAPE)
        lines = []
        for passenger in range(len(_PLACES)):
            panels = [
                [f"{_trip(passenger, goal):19}", *charts.grid_lines(symbols[..., passenger, goal])]
                for goal in range(4)
                if goal != passenger
            ]
            lines += [*charts.side_by_side(panels), ""]
        return "\n".join([*lines, charts.legend(self)])


def _trip(passenger: int, destination: int) -> str:
    place = "aboard" if _PLACES[passenger] == "taxi" else f"at {_PLACES[passenger]}"
    return f"{place} for {_PLACES[destination]}"
