"""Tasks that the benchmarks and the tests share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mcjax as mc


def random_mdp(seed, states=6, actions=3, outcomes=4, stop=0.2, **options):
    """A sparse random task in which every action ends the episode with probability `stop`."""
    rng = np.random.default_rng(seed)
    shape = (states, actions, outcomes)
    probs = (1 - stop) * rng.dirichlet(np.ones(outcomes - 1), shape[:2])
    probs = np.concatenate([probs, np.full((states, actions, 1), stop)], -1)
    terminated = np.broadcast_to(np.arange(outcomes) == outcomes - 1, shape)
    next_states, rewards = rng.integers(0, states, shape), rng.normal(size=shape)
    return mc.MDP(probs, next_states, rewards, terminated, np.full(states, 1 / states), **options)


def merged(episodes, count):
    """The log that shows each `count` neighbouring states as one, and has no probabilities."""
    steps = episodes.steps()
    states, last_states = steps.states // count, steps.last_states // count
    return mc.Episodes.from_arrays(
        *steps._replace(states=states, last_states=last_states, behavior_probs=None)
    )


def icu_sepsis():
    """ICU-Sepsis (Choudhary, Gupta and Thomas, 2024; MIT) and the clinicians' policy."""
    env = mc.envs.ICUSepsis()
    return env, env.clinician_policy


def shifted_lake(shift):
    """FrozenLake, with `shift` added to every value."""
    env = mc.from_gymnasium("FrozenLake-v1", discount=0.99)
    rewards = env.rewards + shift * np.where(env.terminated, 1, 0.01)
    tables = env.probs, env.next_states, rewards, env.terminated, env.start_probs
    return mc.MDP(*tables, discount=0.99)


@mc.struct
class Stepped(mc.Env):
    """An `MDP`'s dynamics as a user would write them, with a pytree for a state."""

    num_states: int
    num_actions: int
    max_steps: int
    probs: Any
    next_states: Any
    rewards: Any
    terminated: Any
    action_mask: Any
    discount: float

    @staticmethod
    def like(env):
        tables = env.probs, env.next_states, env.rewards, env.terminated
        return Stepped(
            *env.action_mask.shape, env.max_steps, *tables, env.action_mask, env.discount
        )

    def reset(self, key):
        return self.reset_to(key, jax.random.randint(key, (), 0, self.num_states))

    def reset_to(self, key, index):
        return {"place": index, "trail": jnp.zeros(2)}

    def observe(self, state):
        return state["place"]

    def step(self, key, state, action):
        pair = state["place"], action
        outcome = (*pair, jax.random.choice(key, self.probs.shape[2], p=self.probs[pair]))
        following = {"place": self.next_states[outcome], "trail": state["trail"] + action}
        return following, self.rewards[outcome], self.terminated[outcome]
