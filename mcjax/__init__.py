"""Tabular Monte Carlo reinforcement learning in JAX."""

from mcjax import envs
from mcjax.core.pytree import static, struct
from mcjax.envs import MDP, Env

__all__ = ["MDP", "Env", "envs", "static", "struct"]
