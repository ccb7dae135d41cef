"""Tabular Monte Carlo reinforcement learning in JAX."""

from mcjax import envs, plot
from mcjax.algorithms.exploring_starts import ExploringStarts
from mcjax.algorithms.mc_basic import MCBasic
from mcjax.algorithms.off_policy_control import OffPolicyControl
from mcjax.algorithms.off_policy_prediction import OffPolicyPrediction
from mcjax.algorithms.on_policy_control import OnPolicyControl
from mcjax.algorithms.prediction import Prediction
from mcjax.algorithms.protocol import Algorithm, Traits
from mcjax.backend.batching import only_if
from mcjax.core import Labels, Step, Trajectory, schedules, static, struct
from mcjax.core.episodes import Episode, Episodes
from mcjax.core.policies import epsilon_greedy, greedy, uniform_policy
from mcjax.core.returns import returns
from mcjax.envs import MDP, Env
from mcjax.envs.check import check_env
from mcjax.envs.gymnasium import from_gymnasium
from mcjax.estimation import Table, add_return, add_returns
from mcjax.estimation.importance import importance_ratios, importance_returns
from mcjax.estimation.table import sample_average_update, weighted_update
from mcjax.evaluation.compare import Comparison, compare
from mcjax.evaluation.evaluate import evaluate
from mcjax.evaluation.fit import Fit, fit
from mcjax.evaluation.planning import Planning
from mcjax.evaluation.report import Estimate, Report
from mcjax.exact import Solution, exact_values, solve
from mcjax.logs.collect import collect
from mcjax.logs.policies import Policy, read_policy
from mcjax.logs.reading import read_episodes
from mcjax.logs.writing import to_frame, write_episodes
from mcjax.results import Estimates, Result
from mcjax.sampling import Behavior
from mcjax.sampling.rollout import rollout
from mcjax.storage.checkpoint import Interrupted
from mcjax.storage.files import load, save
from mcjax.sweeps.curves import Curve
from mcjax.sweeps.labelled import Sweep
from mcjax.sweeps.sweep import sweep
from mcjax.training import stop
from mcjax.training.train import train

__all__ = [
    "MDP",
    "Algorithm",
    "Behavior",
    "Comparison",
    "Curve",
    "Env",
    "Episode",
    "Episodes",
    "Estimate",
    "Estimates",
    "ExploringStarts",
    "Fit",
    "Interrupted",
    "Labels",
    "MCBasic",
    "OffPolicyControl",
    "OffPolicyPrediction",
    "OnPolicyControl",
    "Planning",
    "Policy",
    "Prediction",
    "Report",
    "Result",
    "Solution",
    "Step",
    "Sweep",
    "Table",
    "Traits",
    "Trajectory",
    "add_return",
    "add_returns",
    "check_env",
    "collect",
    "compare",
    "envs",
    "epsilon_greedy",
    "evaluate",
    "exact_values",
    "fit",
    "from_gymnasium",
    "greedy",
    "importance_ratios",
    "importance_returns",
    "load",
    "only_if",
    "plot",
    "read_episodes",
    "read_policy",
    "returns",
    "rollout",
    "sample_average_update",
    "save",
    "schedules",
    "solve",
    "static",
    "stop",
    "struct",
    "sweep",
    "to_frame",
    "train",
    "uniform_policy",
    "weighted_update",
    "write_episodes",
]
