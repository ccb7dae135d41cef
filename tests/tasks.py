"""Tasks that several test files share."""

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
