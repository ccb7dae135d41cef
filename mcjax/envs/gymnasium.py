"""Importing a Gymnasium environment's transition table, with names and charts for its own tasks."""

import importlib
from types import ModuleType
from typing import Any

import chex
import numpy as np
from numpy.typing import ArrayLike

from mcjax.core import struct
from mcjax.core.checks import import_extra
from mcjax.envs import charts
from mcjax.envs.arguments import Number, as_position, as_whole, per_state
from mcjax.envs.grid import GridTask
from mcjax.envs.mdp import MDP

_HARMLESS_WRAPPERS = (
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
)
_CLIFF_LAYOUT = (*["." * 12] * 3, "S" + "C" * 10 + "G")
_PLACES = ("red", "green", "yellow", "blue", "taxi")
_TAXI_SHAPE = (5, 5, 5, 4)


def from_gymnasium(
    env_or_id: object, *, discount: Number = 1.0, max_steps: int | None = None, **make_options: Any
) -> MDP:
    """An `MDP` from a Gymnasium environment's `P` and `initial_state_distrib`.

    States and actions keep Gymnasium's numbers. What the table cannot show is refused: a wrapper
    that does more than check, record or limit time, and Taxi's fickle passenger.

    Args:
        env_or_id: an environment, or an id for `gymnasium.make`.
        discount: in [0, 1].
        max_steps: how many steps of an episode are recorded. By default the environment's time
            limit, or `MDP`'s default if it has none. Values are those without a limit.
        **make_options: for `gymnasium.make`, such as `is_slippery=False`.
    """
    gymnasium = import_extra("gymnasium", extra="gymnasium", needed_by="from_gymnasium")
    if isinstance(env_or_id, str):
        with make_by_id(gymnasium, env_or_id, make_options) as made:
            return from_gymnasium(made, discount=discount, max_steps=max_steps)
    if not isinstance(env_or_id, gymnasium.Env):
        raise TypeError(
            "from_gymnasium takes an id or one gymnasium.Env (not a vector environment), got "
            f"{env_or_id!r}."
        )
    if make_options:
        raise TypeError(
            f"{', '.join(make_options)} cannot change an environment that is already made: pass "
            "its id instead."
        )
    env, time_limit = _strip_wrappers(gymnasium, env_or_id)
    toy_text = importlib.import_module("gymnasium.envs.toy_text")
    _check_table_is_the_task(gymnasium, toy_text, env)

    tables = (*_read_outcomes(env), env.initial_state_distrib)
    max_steps = time_limit if max_steps is None else max_steps
    options: dict[str, Any] = {"discount": discount, "max_steps": max_steps}
    if isinstance(env, toy_text.FrozenLakeEnv):
        layout = ["".join(row).replace("F", ".") for row in env.desc.astype(str)]
        return FrozenLake(layout, *tables, **options)
    if type(env) is toy_text.CliffWalkingEnv:
        return CliffWalking(_CLIFF_LAYOUT, *tables, **options)
    return (Taxi if type(env) is toy_text.TaxiEnv else MDP)(*tables, **options)


def _strip_wrappers(gymnasium: ModuleType, env: Any) -> tuple[Any, int | None]:
    """The environment inside the wrappers, and the shortest of their time limits."""
    harmless = [getattr(gymnasium.wrappers, name) for name in _HARMLESS_WRAPPERS]
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        # Not isinstance: a subclass of a harmless wrapper can do anything.
        if type(env) not in harmless:
            raise ValueError(
                f"The wrapper {type(env).__name__} may change rewards, actions, observations or "
                "dynamics, and the table P would not show it. Pass env.unwrapped for the task "
                "without it, and make the change in the tables of the MDP."
            )
        if type(env) is gymnasium.wrappers.TimeLimit:
            limits.append(env._max_episode_steps)
        env = env.env
    return env, min(limits, default=None)


def _check_table_is_the_task(gymnasium: ModuleType, toy_text: ModuleType, env: Any) -> None:
    name = type(env).__name__
    remedy = "write the task as an mcjax.Env with a step function"
    if not hasattr(env, "P"):
        remedy = "use mcjax.envs.Blackjack" if "blackjack" in name.lower() else remedy
        raise ValueError(f"{name} has no transition table P: {remedy}.")
    if not hasattr(env, "initial_state_distrib"):
        raise ValueError(
            f"{name} has no initial_state_distrib: set it to each state's start probability."
        )
    if getattr(env, "fickle_passenger", False):
        raise ValueError(
            f"fickle_passenger=True changes the destination outside {name}'s table P: turn it "
            f"off, or {remedy}."
        )
    for parent in (toy_text.FrozenLakeEnv, toy_text.CliffWalkingEnv, toy_text.TaxiEnv):
        for method in ("step", "reset") if isinstance(env, parent) else ():
            if getattr(type(env), method) is not getattr(parent, method):
                raise ValueError(
                    f"{name} overrides {parent.__name__}.{method}, and its tables would not show "
                    f"the change: change P or initial_state_distrib instead, or {remedy}."
                )
    for field in ("observation_space", "action_space"):
        space = getattr(env, field, None)
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
            raise ValueError(f"{name}.{field} is {space}; it must be Discrete, starting from 0.")


def _read_outcomes(env: Any) -> np.ndarray:
    """`[4, S, A, K]`: probabilities, next states, rewards and terminations, padded with zeros."""
    shape = int(env.observation_space.n), int(env.action_space.n)
    listed = {pair: _read_pair(env, *pair) for pair in np.ndindex(shape)}
    table = np.zeros((*shape, max(map(len, listed.values())), 4))
    for pair, outcomes in listed.items():
        table[pair][: len(outcomes)] = outcomes
    return np.moveaxis(table, -1, 0)


def _read_pair(env: Any, state: int, action: int) -> np.ndarray:
    try:
        outcomes = np.array(env.P[state][action], float)
    except LookupError, TypeError, ValueError:
        outcomes = np.empty(0)
    if outcomes.shape[1:] != (4,):
        raise ValueError(
            f"{type(env).__name__}.P[{state}][{action}] must be a list of one or more "
            "(probability, next_state, reward, terminated)."
        )
    return outcomes


def make_by_id(gymnasium: ModuleType, name: str, options: dict[str, object]) -> Any:
    """`gymnasium.make`, with a bad id as the `ValueError` that any bad argument gives."""
    try:
        return gymnasium.make(name, **options)
    except gymnasium.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from error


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
        row, column = as_whole("row", row, 0, 4), as_whole("column", column, 0, 4)
        passenger = as_position("passenger", passenger, _PLACES)
        destination = as_position("destination", destination, _PLACES[:-1])
        return int(np.ravel_multi_index((row, column, passenger, destination), _TAXI_SHAPE))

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
