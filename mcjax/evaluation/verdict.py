"""Whether a log can support an estimate. `benchmarks/coverage.py` measures these thresholds."""

from typing import NamedTuple

import numpy as np

from mcjax.core import Labels, Steps
from mcjax.evaluation.weights import Weights, relative

LEAST_EFFECTIVE_SIZE = 200
MEAN_WEIGHT_TOLERANCE = 0.1
LARGEST_WEIGHT_SHARE = 0.05
LARGEST_SKEW = 0.5
# A gap in the log matters if it touches this share of the episodes, or could move the value by
# this share of the interval's width.
LARGEST_GAP, LARGEST_SHIFT = 0.01, 0.125
# An action that was never logged may be merely rare. It counts as unsupported if its importance
# ratio would have to be above this, had the logging policy taken it.
LARGEST_HIDDEN_RATIO = 10
# In n visits, actions of total probability 3 / n all stay away one time in twenty.
HIDDEN_VISITS = 3


class Coverage:
    """Where a target policy takes actions that a log never shows.

    Attributes:
        visits: `[S]`.
        unlogged: `[S, A]`, the target's probabilities of the actions never logged there.
        unsupported: `[S]`, their sum, where chance does not explain their absence.
    """

    def __init__(self, steps: Steps, target: np.ndarray, labels: Labels) -> None:
        pairs = (steps.states * target.shape[1] + steps.actions).astype(np.intp)
        counts = np.bincount(pairs, minlength=target.size).reshape(target.shape)
        probs = np.bincount(pairs, steps.behavior_probs, target.size).reshape(target.shape)
        self.visits, self.unlogged, self._labels = counts.sum(-1), target * (counts == 0), labels
        left_over = np.maximum(1 - (probs / np.maximum(counts, 1)).sum(-1), 0)
        room = np.fmin(left_over, HIDDEN_VISITS / np.maximum(self.visits, 1))
        missing = self.unlogged.sum(-1) * (self.visits > 0)
        self.unsupported = missing * (missing > LARGEST_HIDDEN_RATIO * room)

    def describe_worst(self, importance: np.ndarray | None = None) -> str:
        """By the states' `importance` `[S]`, or else by their visits."""
        importance = self.visits if importance is None else importance
        state, labels = int(np.argmax(importance * self.unsupported)), self._labels
        action = int(self.unlogged[state].argmax())
        return (
            f"action {labels.action(action)!r} in state {labels.state(state)!r} (probability "
            f"{self.unlogged[state, action]:.3g}, never taken in {self.visits[state]:,} visits)"
        )


class Diagnostics(NamedTuple):
    """What the verdict rests on. A weight is the product of an episode's importance ratios."""

    effective_size: float  # sum(w)^2 / sum(w^2)
    mean_weight: float  # 1 in expectation, if the log covers the target
    largest_weight_share: float  # max(w) / sum(w)
    skew: float  # of the estimate's error; far from 0 if a few episodes decide it
    unlogged_share: float  # the target's mean probability, at a step, of unlogged actions
    unsupported_share: float  # discounted steps an episode on actions that the log cannot show
    unfinished_share: float  # of the weight, times the discount at each cut


def diagnose(
    steps: Steps, weights: Weights, coverage: Coverage, influences: np.ndarray, discount: float
) -> Diagnostics:
    scaled = relative(weights.log_weights)
    total, cut = scaled.sum(), ~steps.terminated
    influences = influences / np.abs(influences).max()
    squares = influences * influences
    exposed, firsts = np.flatnonzero((coverage.unsupported > 0)[steps.states]), steps.firsts
    times = exposed - firsts[np.searchsorted(firsts, exposed, "right") - 1]
    # The weight before a step tells how likely the target is to get there.
    reach = np.exp(np.where(times > 0, weights.running_log_weights[exposed - 1], 0).clip(max=50))
    missed = reach * discount**times * coverage.unsupported[steps.states[exposed]]
    return Diagnostics(
        effective_size=float(total**2 / (scaled @ scaled)) if total else 0.0,
        mean_weight=float(np.exp(weights.log_weights.max() + np.log(scaled.mean()))),
        largest_weight_share=float(scaled.max() / total),
        skew=float(squares @ influences / squares.sum() ** 1.5),
        unlogged_share=float(coverage.visits @ coverage.unlogged.sum(-1) / len(steps.states)),
        unsupported_share=float(min(missed.sum() / len(firsts), 1)),
        unfinished_share=float(scaled[cut] @ discount ** steps.lengths[cut] / total),
    )


def judge(
    found: Diagnostics, steps: Steps, weights: Weights, coverage: Coverage, width: float
) -> tuple[list[str], list[str]]:
    """The reasons not to rely on an interval of this `width`, and notes on lesser faults."""
    reasons, notes = _weight_reasons(found, len(steps.lengths)), []
    scale = np.abs(weights.returns).max()

    def report(share: float, text: str, remedy: str) -> None:
        if share <= LARGEST_GAP and not share * scale > max(LARGEST_SHIFT * width, 1e-6 * scale):
            notes.append(f"{text}; that is too little to matter.")
        else:
            reasons.append(f"{text}. {remedy}.")

    if coverage.unsupported.any():
        report(
            found.unsupported_share,
            f"The target takes actions that were never logged, in about "
            f"{percent(found.unsupported_share)} of its episodes, above all "
            f"{coverage.describe_worst()}",
            "The log says nothing of what follows them",
        )
    if unfinished := int((~steps.terminated).sum()):
        share = f", with {percent(found.unfinished_share)} of the discounted weight"
        report(
            found.unfinished_share,
            f"{unfinished:,} of the {len(steps.lengths):,} episodes are unfinished"
            + share * bool(found.effective_size),
            "The value lacks the rewards that would have followed",
        )
    counted = weights.returns[weights.log_weights > -np.inf]
    if len(counted) and (counted == counted[0]).all():
        (notes if counted[0] else reasons).append(
            f"Every episode that counts has the return {counted[0]:.6g}, so the interval cannot "
            "allow for an outcome too rare to have been logged. The bound for a return_range does."
        )
    elif abs(found.skew) > LARGEST_SKEW and not reasons:
        reasons.append(
            "A few episodes with rare returns or large weights decide the value (its error has "
            f"skewness {found.skew:.2g}), so the interval is likely too narrow. Log more episodes."
        )
    if not (reasons or np.isfinite(width)):
        reasons.append("The returns overflow, so the value is undefined. Scale the rewards down.")
    return reasons, notes


def _weight_reasons(found: Diagnostics, count: int) -> list[str]:
    if not found.effective_size:
        return [
            "No overlap: every episode has an action that the target never takes, so the value is "
            "undefined."
        ]
    reasons = []
    if found.effective_size < LEAST_EFFECTIVE_SIZE:
        reasons.append(
            f"The effective sample size is {found.effective_size:.3g} of {count:,} episodes, under "
            f"{LEAST_EFFECTIVE_SIZE}. Log more, or keep the target closer to the logging policy."
        )
    if not abs(found.mean_weight - 1) <= MEAN_WEIGHT_TOLERANCE:
        cause = "the log lacks episodes that the target would often have"
        cause = cause if found.mean_weight < 1 else "rare episodes count for too much"
        reasons.append(
            f"The mean weight is {found.mean_weight:.3g}, where it should be 1: {cause}, or the "
            "behaviour probabilities are wrong."
        )
    if found.largest_weight_share > max(LARGEST_WEIGHT_SHARE, 2 / count):
        reasons.append(
            f"One episode has {percent(found.largest_weight_share)} of all the weight, so heavier "
            "ones are likely missing."
        )
    return reasons


def percent(share: float) -> str:
    return f"{100 * share:.{3 if share >= 0.1 else 2}g}%"
