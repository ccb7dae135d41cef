"""Each estimator of the start value as a ratio of two sums over episodes."""

from typing import NamedTuple

import numpy as np

from mcjax.backend import threads
from mcjax.core import Steps
from mcjax.evaluation.weights import Weights, relative

REPORTED_ESTIMATORS = (
    "ordinary",
    "weighted",
    "per_decision",
    "weighted_per_decision",
    "discounting_aware",
    "weighted_discounting_aware",
    "doubly_robust",
    "weighted_doubly_robust",
    "model",
)


def recommend(steps: Steps) -> str:
    """Per-decision weights spare an early reward the later ratios. With none, they add noise."""
    early = np.count_nonzero(steps.rewards) > np.count_nonzero(steps.rewards[steps.lasts])
    return "weighted_per_decision" if early else "weighted"


class Ratio(NamedTuple):
    """`sum(numerators) / sum(denominators)`, both `[episodes]`; with no denominators, a mean."""

    numerators: np.ndarray
    denominators: np.ndarray | None = None

    @property
    def value(self) -> float:
        """NaN if it is undefined, or overflows."""
        total = len(self.numerators) if self.denominators is None else self.denominators.sum()
        value = float(self.numerators.sum() / total)
        return value if np.isfinite(value) else np.nan

    @property
    def influences(self) -> np.ndarray:
        """`[episodes]`: each one's part in the error of the value, to first order."""
        if self.denominators is None:
            return (self.numerators - self.value) / len(self.numerators)
        return (self.numerators - self.value * self.denominators) / self.denominators.sum()


class StepWeights:
    """Each step's weight `w[i, t]`, the product of episode i's ratios up to and with time t."""

    def __init__(self, steps: Steps, log_weights: np.ndarray, discount: float) -> None:
        self._firsts, self._last_times = steps.firsts, steps.lengths - 1
        self._times = steps.times
        horizon, self._finals = int(steps.lengths.max()), log_weights[steps.lasts].astype(float)
        # An episode that has ended keeps its last weight, and earns nothing more.
        ended = np.logaddexp.accumulate(_log_totals(steps.lengths, self._finals, horizon + 1)[0])
        going, self._scale, self._scaled = _log_totals(self._times, log_weights, horizon)
        self._log_totals = np.logaddexp(going, ended[:-1])
        self._log_discounts = np.log(discount) * np.arange(horizon)
        self._log_discounts[0] = 0
        shares = np.exp(self._scale - self._log_totals)
        self._to_shares = np.where(self._scale == -np.inf, 0, shares)

    def ordinary(self, values: np.ndarray) -> np.ndarray:
        """`[episodes]`: `sum_t discount^t w[i, t] values[i, t]`."""
        terms = np.exp(self._log_discounts + self._scale)[self._times]
        terms *= self._scaled
        terms *= values
        return np.add.reduceat(terms, self._firsts)

    def weighted(self, values: np.ndarray) -> np.ndarray:
        """`[episodes]`, with the mean `sum_t discount^t m[t]`.

        `m[t] = sum_i w[i, t] values[i, t] / W[t]` and `W[t] = sum_i w[i, t]`. The entries differ
        from the mean by each episode's first-order effect on it, through both sums. Resampling
        them costs nothing that grows with the longest episode.
        """
        means = np.bincount(self._times, self._scaled * values) * self._to_shares
        terms = values - means[self._times]
        terms *= self._scaled
        terms *= (np.exp(self._log_discounts) * self._to_shares)[self._times]
        effects, parts = np.add.reduceat(terms, self._firsts), np.exp(self._log_discounts) * means
        for sign in (1, -1):
            # The sum over later times of parts / W, in logarithms, a sign at a time.
            logs = np.where(sign * parts > 0, np.log(sign * parts) - self._log_totals, -np.inf)
            later = np.append(np.logaddexp.accumulate(logs[::-1])[-2::-1], -np.inf)
            effects -= sign * np.exp(self._finals + later[self._last_times])
        return parts.sum() + len(effects) * effects


def _log_totals(
    groups: np.ndarray, log_weights: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's log total weight and log largest weight, and the weights over their largest."""
    largest = np.full(size, -np.inf, log_weights.dtype)
    np.maximum.at(largest, groups, log_weights)
    scaled = np.where(np.isfinite(largest), largest, 0).astype(float)[groups]
    np.exp(np.subtract(log_weights, scaled, out=scaled), out=scaled)
    return np.log(np.bincount(groups, scaled, size)) + largest, largest.astype(float), scaled


def estimate_all(
    steps: Steps, weights: Weights, residuals: np.ndarray, baselines: np.ndarray, discount: float
) -> dict[str, Ratio]:
    """The estimators that can be resampled.

    The doubly robust ones (Jiang and Li, 2016; Thomas and Brunskill, 2016) add the weighted
    `residuals` `[steps]` to the `baselines` `[episodes]`. `model.cross_fit` gives both.
    """
    per_step = StepWeights(steps, weights.running_log_weights, discount)
    weighted_residuals, weighted_rewards = threads.in_parallel(
        lambda: per_step.weighted(residuals), lambda: per_step.weighted(steps.rewards)
    )
    ordinary, weighted = _ordinary_and_weighted(weights.returns, weights.log_weights)
    aware, weighted_aware = _ordinary_and_weighted(weights.aware_returns, weights.aware_log_weights)
    ratios = {
        "ordinary": ordinary,
        "weighted": weighted,
        "per_decision": Ratio(weights.per_decision),
        "weighted_per_decision": Ratio(weighted_rewards),
        "discounting_aware": aware,
        "weighted_discounting_aware": weighted_aware,
        "doubly_robust": Ratio(baselines + per_step.ordinary(residuals)),
        "weighted_doubly_robust": Ratio(baselines + weighted_residuals),
    }
    if weights.aware_log_weights.max() == -np.inf:
        ratios = dict.fromkeys(ratios, ordinary)
    return ratios


def _ordinary_and_weighted(returns: np.ndarray, log_weights: np.ndarray) -> tuple[Ratio, Ratio]:
    scaled = relative(log_weights)
    # A 0 that only zero weights produced is no estimate.
    products = np.where(returns == 0, 0, returns * np.exp(log_weights)) + 0 / scaled.max()
    return Ratio(products), Ratio(scaled * returns, scaled)
