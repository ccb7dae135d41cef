"""Passes of an algorithm over the same episodes, each from empty tables."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from mcjax.algorithms.control import Control
from mcjax.algorithms.mc_basic import MCBasic
from mcjax.algorithms.off_policy_control import OffPolicyControl
from mcjax.algorithms.off_policy_prediction import OffPolicyPrediction
from mcjax.algorithms.prediction import Prediction
from mcjax.algorithms.protocol import Algorithm, completed
from mcjax.core import Episodes, Steps, replace
from mcjax.envs import Env
from mcjax.evaluation.model import model_judge
from mcjax.results import Estimates

# The built-in algorithms, whose settings and states the passes know.
Greedy = Control | MCBasic
BuiltIn = Greedy | Prediction | OffPolicyPrediction


def completes_cuts(algorithm: Algorithm) -> bool:
    """Whether the algorithm wants a value for what follows an unfinished episode."""
    return isinstance(algorithm, BuiltIn) and algorithm.at_cut != "keep"


def make_passes(
    episodes: Episodes, steps: Steps, algorithm: Any, task: Env, max_passes: int
) -> tuple[Any, Estimates, list[str]]:
    """Repeat until the policy and the values after the cuts settle.

    A pass hands on only its policy, and its values of the states where episodes were cut.
    Returns the state of one pass, its estimates, and a warning if they have not settled.
    """
    improves = isinstance(algorithm, OffPolicyControl) and not algorithm.sequential
    cut_states = steps.last_states[~steps.terminated & completes_cuts(algorithm)]
    judge = model_judge(steps, task.legal_actions.shape, task.discount) if improves else None
    tails, tried, best, best_value = np.zeros(task.num_states), set(), None, -np.inf
    for _ in range(max_passes):
        if len(cut_states) and not isinstance(algorithm, Greedy):
            after = jnp.asarray(tails)[episodes.next_states]
            episodes = replace(episodes, tail_returns=after, tail_log_weights=jnp.zeros_like(after))
        blank = algorithm.init(task)
        if isinstance(algorithm, Greedy):  # the passes settle the values after the cuts
            blank = replace(blank, cuts=None)
        state = algorithm.update(blank, episodes)[0]
        found = completed(algorithm.estimates(state), algorithm, state, task)
        policy = np.asarray(found.policy)
        before, tails = tails, np.nan_to_num(np.asarray(found.v))
        moved = (np.abs(tails - before)[cut_states] > 1e-5 * np.abs(tails).max()).any()
        changes = np.any(np.abs(policy - blank.policy) > 1e-6, -1).sum() if improves else 0
        if not (moved or changes):
            return state, found, []
        if judge and (value := judge(policy)) >= best_value:
            best, best_value = (state, found), value
        if not moved and policy.tobytes() in tried:
            break
        tried.add(policy.tobytes())
        if isinstance(algorithm, Greedy):
            initial_q = jnp.nan_to_num(found.main_table) if len(cut_states) else algorithm.initial_q
            algorithm = replace(algorithm, initial_policy=policy, initial_q=initial_q)
    if not changes:
        warning = "The values after unfinished episodes have not settled: raise max_passes."
        return state, found, [warning]
    # Few long episodes follow a greedy policy to their end, so late passes can be the worst.
    state, found = best or (state, found)
    warning = (
        f"The policy keeps changing in {changes:,} states, where the log cannot decide. This is "
        "the pass whose policy does best in a model of the log; q is that of the policy before it."
    )
    return state, found, [warning]
