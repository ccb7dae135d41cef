"""What the core's importance sampling makes of each logged episode, as float64 on the host."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.core import Episodes, replace, unguarded
from mcjax.core.packing import Packing, Steps
from mcjax.core.returns import returns
from mcjax.core.rows import as_arrays
from mcjax.estimation.importance import importance_returns, log_ratios


class Weights(NamedTuple):
    """Fields are `[episodes]`, but for the last. `importance_returns` defines the symbols."""

    returns: np.ndarray  # G
    log_weights: np.ndarray  # log rho
    per_decision: np.ndarray  # P
    aware_returns: np.ndarray  # N / D
    aware_log_weights: np.ndarray  # log D
    running_log_weights: np.ndarray  # [steps], log of the ratios' product up to and with each step


@unguarded
def weigh(episodes: Episodes, steps: Steps, target: np.ndarray, discount: float) -> Weights:
    """`episodes` must be `pack(steps)`."""
    lanes = Packing.holding(steps.lengths)
    starts = lanes.places(steps.firsts)
    ratios, running, ends = _step_log_ratios(replace(episodes, size=None, labels=None), target)

    def at_starts(estimator: str) -> tuple[np.ndarray, np.ndarray]:
        values, logs = _state_returns(episodes.rewards, ratios, ends, discount, estimator)
        return np.asarray(values)[starts].astype(float), np.asarray(logs)[starts].astype(float)

    whole, log_weights = at_starts("weighted")
    aware = (whole, log_weights) if discount == 1 else at_starts("discounting_aware")
    return Weights(whole, log_weights, at_starts("per_decision")[0], *aware, lanes.unpack(running))


@jax.jit
def _step_log_ratios(episodes: Episodes, target: Array) -> tuple[Array, Array, Array]:
    ratios = jnp.where(episodes.mask, as_arrays(log_ratios(episodes, target)), 0)
    # A sum from the start is a return with time reversed.
    return ratios, returns(ratios[::-1], 1, ends=episodes.starts[::-1])[::-1], episodes.ends


@functools.partial(jax.jit, static_argnames="estimator")
def _state_returns(
    rewards: Array, ratios: Array, ends: Array, discount: float, estimator: str
) -> tuple[Array, Array]:
    return importance_returns(rewards, ratios, discount, estimator=estimator, ends=ends)[0]


def relative(log_weights: np.ndarray) -> np.ndarray:
    """The weights over the largest of them; all 0 if that is."""
    largest = log_weights.max()
    return np.exp(log_weights - (largest if np.isfinite(largest) else 0))
