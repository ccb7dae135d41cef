"""`collect`: episodes from a Gymnasium environment that has no tables."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax import Array

from mcjax.backend import limits
from mcjax.core import Episodes, Labels, checks
from mcjax.core.checks import import_extra
from mcjax.envs.gymnasium import make_by_id
from mcjax.logs.policies import align
from mcjax.logs.space import Space, check_pairs

MAX_LABELS = 2**20


def collect(
    key: Array,
    env_or_id: object,
    policy: object = None,
    *,
    num_episodes: int,
    max_steps: int = 10_000,
    **make_options: object,
) -> Episodes:
    """Run a Gymnasium environment step by step, and record each action's probability.

    `Discrete` observations keep their numbers. Tuples are labels, numbered over the whole space in
    row-major order: in Blackjack-v1, `(14, 10, 0)` is state `(14 * 11 + 10) * 2 + 0`.

    Args:
        key: a JAX random key, which also seeds the environment.
        env_or_id: an environment, wrappers and all, or an id for `gymnasium.make`.
        policy: anything that `read_policy` takes. By default all actions are equally likely.
        max_steps: an episode that reaches it is unfinished, like one that Gymnasium truncates.
        **make_options: for `gymnasium.make`.
    """
    gymnasium = import_extra("gymnasium", extra="gymnasium", needed_by="collect")
    checks.check_key(key)
    num_episodes = checks.check_count("num_episodes", num_episodes, most=limits.MAX_STEP_SLOTS)
    max_steps = checks.check_count("max_steps", max_steps)
    if isinstance(env_or_id, str):
        with make_by_id(gymnasium, env_or_id, make_options) as made:
            return collect(key, made, policy, num_episodes=num_episodes, max_steps=max_steps)
    if not isinstance(env := env_or_id, gymnasium.Env) or make_options:
        raise TypeError(
            "collect takes an id with options for gymnasium.make, or one gymnasium.Env (not a "
            f"vector environment) with none; got {env!r}."
        )
    space, first_action = _space_of(gymnasium.spaces, env), int(env.action_space.start)
    number, row_of = _numbering(space), _policy_rows(policy, space)
    seeds = jax.random.bits(key, (3,), np.uint32).tolist()
    random = np.random.default_rng(seeds[1:])
    steps: list[tuple[int, int, float, float]] = []
    ends = []
    for episode in range(num_episodes):
        state, began = number(env.reset(seed=None if episode else seeds[0])[0]), len(steps)
        terminated = truncated = False
        while not (terminated or truncated or len(steps) - began == max_steps):
            probs, bounds = row_of(state)
            action = bisect.bisect_right(bounds, random.random())
            observation, reward, terminated, truncated, _ = env.step(first_action + action)
            steps.append((state, action, float(reward), probs[action]))
            state = number(observation)
        ends.append((len(steps) - began, bool(terminated), state))
    states, actions, rewards, taken = np.array(steps).T
    lengths, finished, lasts = np.array(ends).T
    return Episodes.from_arrays(
        lengths, states, actions, rewards, taken, finished, lasts, labels=space.labels
    )


def _space_of(spaces: ModuleType, env: Any) -> Space:
    actions = env.action_space
    if not isinstance(actions, spaces.Discrete):
        raise ValueError(f"The action space is {actions}; collect needs a Discrete one.")
    parts = _part_ranges(spaces, env.observation_space)
    num_states = math.prod(map(len, parts))
    states: Any = None
    if not (single := isinstance(env.observation_space, spaces.Discrete)) or parts[0].start:
        if num_states > MAX_LABELS:
            raise ValueError(
                f"The observation space has {num_states:,} states, above the limit of "
                f"{MAX_LABELS:,}: merge them with a wrapper."
            )
        states = parts[0] if single else itertools.product(*parts)
    check_pairs(num_states, int(actions.n))
    names = tuple(_part_ranges(spaces, actions)[0]) if actions.start else None
    return Space(Labels(states, names), num_states, int(actions.n))


def _part_ranges(spaces: ModuleType, space: Any) -> list[range]:
    """The values that each part of an observation can take."""
    if isinstance(space, spaces.Tuple):
        return [values for part in space.spaces for values in _part_ranges(spaces, part)]
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * math.prod(space.shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts = np.ravel(space.start)
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        return [range(*ends) for ends in zip(starts, starts + sizes, strict=True)]
    raise ValueError(
        f"The observations are in {space}; collect needs Discrete, MultiDiscrete, MultiBinary or a "
        "Tuple of them. Make them discrete with a wrapper."
    )


def _flatten(observation: Any) -> tuple[int, ...]:
    if isinstance(observation, tuple | list):
        return tuple(value for part in observation for value in _flatten(part))
    return (observation,) if isinstance(observation, int) else tuple(np.ravel(observation).tolist())


def _numbering(space: Space) -> Callable[[object], int]:
    index = {_flatten(label): number for number, label in enumerate(space.labels.states or ())}

    def number(observation: object) -> int:
        parts = _flatten(observation)
        if parts in index:
            return index[parts]
        if not index and len(parts) == 1 and parts[0] in range(space.num_states):
            return int(parts[0])
        raise ValueError(f"The environment gave {observation!r}, outside its observation space.")

    return number


def _policy_rows(policy: object, space: Space) -> Callable[[int], tuple[list[float], list[float]]]:
    """A function from a state to its probabilities and their running sums."""
    table = None if policy is None or callable(policy) else align(policy, space, ())[0]

    @functools.cache
    def row_of(state: int) -> tuple[list[float], list[float]]:
        label = space.labels.state(state)
        if policy is None:
            row = np.ones(space.num_actions)
        elif table is None:
            alone = Space(Labels((label,), space.labels.actions), 1, space.num_actions)
            row = align(policy, alone, [0])[0][0]
        else:
            row = table[state : state + 1].ravel()
        if not row.any():
            raise ValueError(f"The policy gives no action for state {label!r}.")
        if row[space.num_actions :].any():
            raise ValueError(f"In state {label!r} the policy takes an action that does not exist.")
        sums = np.cumsum(row)
        return (row / sums[-1]).tolist(), (sums / sums[-1]).tolist()

    return row_of
