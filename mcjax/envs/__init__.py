"""The environment contract, tables, and the textbook tasks."""

from mcjax.envs.base import Env
from mcjax.envs.mdp import MDP

__all__ = ["MDP", "Env"]
