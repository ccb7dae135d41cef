"""A task written once, as tables and as a step function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mcjax as mc

END = "end"


def tabulate(outcomes, starts, num_actions, **options):
    """The `MDP` of the states that `starts`, a list of equally likely states, lead to.

    `outcomes(state, action)` lists `(probability, next_state, reward)`, or nothing if the action
    is illegal. The next state `END` ends the episode.
    """
    states, rows = list(starts), {}
    numbers = {state: number for number, state in enumerate(states)}
    for state in states:  # it grows as the search goes
        for action in range(num_actions * (state != END)):
            listed = [row for row in outcomes(state, action) if row[0] > 0]
            for _, following, _ in listed:
                if numbers.setdefault(following, len(states)) == len(states):
                    states.append(following)
            if listed:
                rows[numbers[state], action] = [(p, numbers[s], r, s == END) for p, s, r in listed]
    tables = np.zeros((len(states), num_actions, max(map(len, rows.values())), 4))
    for pair, listed in rows.items():
        tables[pair][: len(listed)] = listed
    probs, next_states, rewards, ends = np.moveaxis(tables, -1, 0)
    start_probs = (np.arange(len(states)) < len(starts)) / len(starts)
    given = probs, next_states.astype(int), rewards, ends.astype(bool), start_probs
    return mc.MDP(*given, action_mask=probs.any(-1), **options)


@mc.struct
class StepFunction(mc.Env):
    """Dynamics that the library can only sample. A state is a pytree."""

    start_bounds: Any
    bounds: Any
    next_states: Any
    rewards: Any
    terminated: Any
    num_states: int
    num_actions: int
    max_steps: int
    discount: float
    action_mask: Any

    def reset(self, key):
        return {"number": _draw(key, self.start_bounds)}

    def observe(self, state):
        return state["number"]

    def step(self, key, state, action):
        pair = state["number"], action
        outcome = *pair, _draw(key, self.bounds[pair])
        following = {"number": self.next_states[outcome]}
        return following, self.rewards[outcome], self.terminated[outcome]


@mc.struct
class StepFunctionWithStarts(StepFunction):
    def reset_to(self, key, index):
        return {"number": index}


def as_step_function(env, *, reset_to=False):
    """The same task without its tables. Exploring starts need `reset_to`."""
    start_probs = env.start_probs[: np.flatnonzero(env.start_probs)[-1] + 1]
    return (StepFunctionWithStarts if reset_to else StepFunction)(
        *map(_bounds, (start_probs, env.probs)),
        *map(jnp.asarray, (env.next_states, env.rewards, env.terminated)),
        env.num_states,
        env.num_actions,
        env.max_steps,
        env.discount,
        env.legal_actions & env.live_states[:, None],
    )


def _bounds(probs):
    """Where each outcome's share of the 31-bit integers ends."""
    return jnp.asarray(np.round(np.cumsum(probs, -1) * 2**31).astype(np.uint32))


def _draw(key, bounds):
    return (jax.random.bits(key, dtype=jnp.uint32) >> 1 >= bounds).sum(dtype=jnp.int32)
