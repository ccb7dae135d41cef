"""The environment contract, tables, and the textbook tasks."""

from mcjax.envs.base import Env, check_settings
from mcjax.envs.blackjack import Blackjack
from mcjax.envs.check import check_env
from mcjax.envs.grid import GridWorld
from mcjax.envs.gymnasium import from_gymnasium
from mcjax.envs.infinite_variance import InfiniteVariance
from mcjax.envs.mdp import MDP, follows_tables
from mcjax.envs.racetrack import Racetrack
from mcjax.envs.sepsis import ICUSepsis

__all__ = [
    "MDP",
    "Blackjack",
    "Env",
    "GridWorld",
    "ICUSepsis",
    "InfiniteVariance",
    "Racetrack",
    "check_env",
    "from_gymnasium",
]
