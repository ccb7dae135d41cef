"""Small tasks for testing the engine. Most share one shape, so that they share compiled code."""

import jax
import jax.numpy as jnp
import numpy as np

import mcjax as mc
from benchmarks.tasks import random_mdp

SHAPE = (6, 3)
MAX_STEPS = 16
UNIFORM = np.full(SHAPE, 1 / 3)
KEY = jax.random.key(0)


def random_task(seed=0, **options):
    """About 3% of its episodes outlast `max_steps`."""
    return random_mdp(seed, **{"max_steps": MAX_STEPS, "discount": 0.9, **options})


def random_policy(seed):
    """Close enough to uniform that importance weights have a finite variance."""
    return np.random.default_rng(seed).dirichlet(np.full(3, 20), SHAPE[0])


def random_mask(seed):
    """One illegal action in most states."""
    return np.random.default_rng(seed).integers(0, 4, (SHAPE[0], 1)) != np.arange(3)


def listed_task(outcomes, **options):
    """A task that starts in state 0, from `{(state, action): [(prob, next, reward, ends), ...]}`.

    Actions that are not listed are illegal.
    """
    tables, legal = np.zeros((*SHAPE, 4, 4)), np.zeros(SHAPE, bool)
    for pair, rows in outcomes.items():
        tables[pair][: len(rows)], legal[pair] = rows, True
    probs, next_states, rewards, ends = np.moveaxis(tables, -1, 0)
    given = probs, next_states.astype(int), rewards, ends.astype(bool), np.eye(SHAPE[0])[0]
    return mc.MDP(*given, **{"max_steps": MAX_STEPS, "action_mask": legal, **options})


def with_rewards(env, rewards):
    tables = env.probs, env.next_states, rewards, env.terminated, env.start_probs
    return mc.MDP(*tables, discount=env.discount, max_steps=env.max_steps)


def stay_or_leave():
    """Action 0 stays and action 1 ends; both cost 1."""
    return listed_task({(0, 0): [(1, 0, -1, False)], (0, 1): [(1, 1, -1, True)]})


def always(action):
    return np.eye(SHAPE[1])[np.full(SHAPE[0], action)]


def pick(mapped, index):
    """One case of what `vmap` returned."""
    return jax.tree.map(lambda leaf: leaf[index], mapped)


@mc.struct
class Corridor(mc.Env):
    slip: float = 0.1
    num_states, num_actions, max_steps = 8, 2, 64

    def reset(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        move = jnp.where(jax.random.bernoulli(key, self.slip), 1 - action, action)
        state = jnp.clip(state + 2 * move - 1, 0, 7)
        return state, -1.0, state == 7


@mc.struct
class Misbehaving(mc.Env):
    """Counts from `start` to 3. The step from state `when` leads to `goes_to` and pays `pays`."""

    start: int = 0
    when: int = 1
    goes_to: int = 2
    pays: float = 1.0
    blocked: int = -1  # a state with no legal action
    discount: float = 1.0
    num_states, num_actions, max_steps = 4, 1, 2

    @property
    def action_mask(self):
        return (np.arange(4) != self.blocked)[:, None]

    def reset(self, key):
        return self.start

    def step(self, key, state, action):
        odd = state == self.when
        return jnp.where(odd, self.goes_to, state + 1), jnp.where(odd, self.pays, 1), state == 2
