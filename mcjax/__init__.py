"""Tabular Monte Carlo reinforcement learning in JAX."""

from mcjax import envs
from mcjax.algorithms.base import Algorithm, Estimates
from mcjax.algorithms.exploring_starts import ExploringStarts
from mcjax.algorithms.mc_basic import MCBasic
from mcjax.algorithms.off_policy_control import OffPolicyControl
from mcjax.algorithms.off_policy_prediction import OffPolicyPrediction
from mcjax.algorithms.on_policy_control import OnPolicyControl
from mcjax.algorithms.prediction import Prediction
from mcjax.core import schedules
from mcjax.core.episodes import Episode, Episodes
from mcjax.core.policies import epsilon_greedy, greedy, uniform_policy
from mcjax.core.pytree import static, struct
from mcjax.core.returns import returns
from mcjax.envs import MDP, Env
from mcjax.envs.check import check_env
from mcjax.envs.gymnasium import from_gymnasium
from mcjax.estimation.importance import importance_ratios, importance_returns
from mcjax.estimation.updates import sample_average_update, weighted_update
from mcjax.exact import Solution, exact_values, solve
from mcjax.sampling.behavior import Behavior
from mcjax.sampling.rollout import rollout
from mcjax.training import stop
from mcjax.training.result import Result
from mcjax.training.train import train

__all__ = [
    "MDP",
    "Algorithm",
    "Behavior",
    "Env",
    "Episode",
    "Episodes",
    "Estimates",
    "ExploringStarts",
    "MCBasic",
    "OffPolicyControl",
    "OffPolicyPrediction",
    "OnPolicyControl",
    "Prediction",
    "Result",
    "Solution",
    "check_env",
    "envs",
    "epsilon_greedy",
    "exact_values",
    "from_gymnasium",
    "greedy",
    "importance_ratios",
    "importance_returns",
    "returns",
    "rollout",
    "sample_average_update",
    "schedules",
    "solve",
    "static",
    "stop",
    "struct",
    "train",
    "uniform_policy",
    "weighted_update",
]
