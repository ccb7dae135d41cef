"""Bootstrap intervals, and a bound that holds at any sample size."""

from collections.abc import Mapping

import numpy as np
lazy from scipy import optimize, special

from mcjax.core import checks
from mcjax.evaluation.estimators import Ratio

MAX_GROUPS = 2**12
MAX_RESAMPLES = 100_000
UNDEFINED = (np.nan, np.nan)


def as_range(name: str, given: object) -> tuple[float, float]:
    ends = checks.as_array(name, given)
    if ends.shape != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(f"{name} is {given!r}: give two finite numbers, the lower one first.")
    return float(ends[0]), float(ends[1])


def resample(
    ratios: Mapping[str, Ratio], order: np.ndarray, num_resamples: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """Each ratio's value `[num_resamples]`, on the same resamples of episodes.

    Beyond `MAX_GROUPS` episodes, the random permutation `order` deals them into that many groups,
    and the groups are resampled. Their sums are independent draws just as the episodes are, and a
    heavy episode is missed or repeated as often, but the cost no longer grows with the log.
    """
    size = min(len(order), MAX_GROUPS)
    groups = order % size
    counts = np.bincount(groups)
    terms = [terms for ratio in ratios.values() for terms in ratio]
    sums = np.stack([counts if t is None else np.bincount(groups, t) for t in terms], 1)
    totals = []
    for done in range(0, num_resamples, 64):
        picks = random.integers(size, size=(min(64, num_resamples - done), size))
        picks += size * np.arange(len(picks))[:, None]
        totals.append(np.bincount(picks.ravel(), minlength=picks.size).reshape(-1, size) @ sums)
    columns = np.concatenate(totals).T
    return dict(zip(ratios, columns[::2] / columns[1::2], strict=True))


def percentiles(resampled: np.ndarray, confidence: float) -> tuple[float, float]:
    """The middle `confidence` of the resamples; NaN if more than a tail's worth are undefined."""
    tail, known = (1 - confidence) / 2, resampled[np.isfinite(resampled)]
    if len(known) < (1 - tail) * len(resampled):
        return UNDEFINED
    low, high = np.quantile(known, [tail, 1 - tail])
    return float(low), float(high)


def finite_sample_bound(
    returns: np.ndarray,
    log_weights: np.ndarray,
    return_range: tuple[float, float],
    confidence: float,
) -> tuple[float, float]:
    """An interval that holds the value with probability `confidence`, whatever the weights.

    `rho * (G - low)` is never negative, and its mean is at most `value - low`; likewise from
    above. An episode of log weight -inf thus counts as the worst case on both sides.
    """
    low, high = return_range
    returns, risk = np.clip(returns, low, high), (1 - confidence) / 2
    above, below = (
        (high - low) * _least_mean(log_weights + np.log(gap / (high - low)), risk)
        for gap in (returns - low, high - returns)
    )
    # Bounds that cross are a sign of wrong probabilities.
    return (low + above, high - below) if low + above <= high - below else UNDEFINED


def _least_mean(log_samples: np.ndarray, risk: float) -> float:
    """A lower bound in [0, 1] on the mean of samples X >= 0 (Waudby-Smith and Ramdas, 2024).

    If the mean is at most m, the wealth `prod(1 - b + b * X / m)` of a bettor who stakes the share
    b has expectation at most 1, as has its average over stakes. So m is ruled out, by Markov's
    inequality, once that average reaches `1 / risk`.
    """
    # Rounding down keeps the bound valid, and leaves few distinct samples.
    levels, counts = np.unique(np.floor(log_samples * 2**13) / 2**13, return_counts=True)
    stakes = np.append(0.9, 0.5 ** np.arange(1, 3 + np.log2(len(log_samples)) / 2))[:, None]

    def evidence(log_mean: float) -> float:
        wealth = np.logaddexp(np.log1p(-stakes), np.log(stakes) + levels - log_mean) @ counts
        return float(special.logsumexp(wealth) - np.log(len(stakes) / risk))

    if evidence(-30) <= 0:
        return 0.0
    return 1.0 if evidence(0) >= 0 else float(np.exp(optimize.brentq(evidence, -30, 0, xtol=1e-7)))
