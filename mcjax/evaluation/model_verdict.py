"""Whether the log's model can be trusted. `benchmarks/model.py` measures these thresholds."""

from collections.abc import Iterator

import numpy as np

from mcjax.core import Steps
from mcjax.evaluation.model_estimate import ModelEstimate
from mcjax.evaluation.verdict import LARGEST_SHIFT, Coverage, percent

# In standard deviations of the test's statistic.
LARGEST_DEPENDENCE = 4.5
# A pair that was logged once shows no error, and one that was never logged is a guess.
LARGEST_THIN_SHARE = 0.1
# The interval's own width is uncertain if it rests on fewer episodes.
LEAST_DECIDING_EPISODES = 30
# The actions that a log lacks are taken to gain this many times what the target's others do.
GUESSED_GAIN = 1.5

ASSUMES = (
    "The model assumes that the state holds all that matters for what follows, and all that the "
    "logging policy looked at."
)


def judge_model(found: ModelEstimate, steps: Steps, coverage: Coverage, width: float) -> list[str]:
    """The reasons not to rely on an interval of this `width`."""
    if not np.isfinite(found.ratio.value):
        return ["In the model the target's episodes never end, so they need a discount."]
    return _hidden_causes(found, steps) + (
        _gaps(found, steps, coverage, width) or _too_few(found, steps)
    )


def _hidden_causes(found: ModelEstimate, steps: Steps) -> list[str]:
    """If the states are Markov, nothing else can predict the residuals of a pair."""
    for name, history in _histories(found, steps):
        if (strength := _dependence(found, history)) > LARGEST_DEPENDENCE:
            return [
                f"What follows a state and an action also depends on {name} (by {strength:.3g} "
                "standard deviations), so the states leave out something that matters. Add it to "
                "the state, or use importance sampling."
            ]
    return []


def _histories(found: ModelEstimate, steps: Steps) -> Iterator[tuple[str, np.ndarray]]:
    """What might do so, as small whole numbers `[steps]`."""
    firsts, times = np.repeat(steps.firsts, steps.lengths), steps.times

    def sum_before(column: np.ndarray) -> np.ndarray:
        earlier = np.cumsum(column) - column
        return earlier - earlier[firsts]

    yield "the state before it", np.where(times, np.roll(steps.states, 1) + 1, 0)
    yield "the action before it", np.where(times, np.roll(steps.actions, 1) + 1, 0)
    yield "the number of the step", times
    # This is the part of the past in which the target's episodes differ from the log's.
    ratios = found.target.take(found.pairs) / found.model.usual.take(found.pairs)
    log_weights = sum_before(np.log(np.where(ratios > 0, ratios, 1)))
    levels = np.round(2 * log_weights.clip(-8, 8)).astype(int) + 17
    yield "how far the episode has followed the target", levels * (sum_before(ratios == 0) == 0)
    if steps.has_probs:
        yield "its logged probability", np.round(-4 * np.log(steps.behavior_probs)).astype(int)


def _dependence(found: ModelEstimate, history: np.ndarray) -> float:
    """How strongly a pair's residuals depend on `history` `[steps]`, in standard deviations."""
    used = found.weights > 0
    pairs, residuals = found.pairs[used].astype(np.int64), found.residuals[used]
    counts = np.bincount(pairs)
    variances = np.bincount(pairs, residuals * residuals) / np.maximum(counts - 1, 1)
    varies = variances > (1e-6 * np.abs(found.q[np.isfinite(found.q)]).max(initial=0)) ** 2
    width = int(history.max()) + 1
    keys, groups = np.unique(pairs * width + history[used], return_inverse=True)
    owners, kept = keys // width, varies[keys // width]
    between = (np.bincount(groups, residuals) ** 2 / np.bincount(groups) / variances[owners])[kept]
    freedom = len(between) - varies.sum()
    if freedom <= 0:
        return 0.0
    # The cube root of a chi-square is nearly normal (Wilson and Hilferty, 1931).
    variance = 2 / (9 * freedom)
    return float((np.cbrt(between.sum() / freedom) - 1 + variance) / np.sqrt(variance))


def _gaps(found: ModelEstimate, steps: Steps, coverage: Coverage, width: float) -> list[str]:
    """Where the target goes and the log does not, if that could move the value."""
    model, occupancy, in_state = found.model, found.occupancy, found.in_state
    reached = in_state > 0
    scale = max(np.abs(found.v[reached]).max(), np.abs(steps.rewards).max())
    tolerated, reasons = max(LARGEST_SHIFT * width, 1e-6 * scale), []

    if (unsupported := in_state @ coverage.unsupported) * scale > tolerated:
        reasons.append(
            f"The target takes actions that were never logged, in about "
            f"{percent(min(unsupported, 1))} of its episodes, above all "
            f"{coverage.describe_worst(in_state)}. The log says nothing of what follows them."
        )
    endless = 1 - np.sum(occupancy * model.task.ends[:-1]) if found.discount == 1 else 0
    if (lost := endless + occupancy[model.blind].sum()) * scale > tolerated:
        reasons.append(
            f"The log does not show how about {percent(min(lost, 1))} of the target's episodes "
            "end. Log more episodes, and log them to their end."
        )

    guessed = in_state @ coverage.unlogged.sum(-1)
    q, own = np.nan_to_num(found.q[reached]), (found.target * (model.visits > 0))[reached]
    gains = own * (q - (model.usual[reached] * q).sum(-1, keepdims=True))
    # Only a state with several logged actions can show what a choice gains.
    choices = in_state[reached] @ (own.sum(-1) * (model.usual[reached].max(-1) < 1))
    gain = abs(in_state[reached] @ gains.sum(-1)) / choices if choices else scale
    thin = (guessed + (in_state[:, None] * found.target)[model.visits == 1].sum()) / in_state.sum()
    if not reasons and (thin > LARGEST_THIN_SHARE or GUESSED_GAIN * guessed * gain > tolerated):
        reasons.append(
            f"In {percent(thin)} of its steps, the target takes an action that was logged there "
            "once or never. Log more episodes, or keep the target closer to the logging policy."
        )
    return reasons


def _too_few(found: ModelEstimate, steps: Steps) -> list[str]:
    influences, value = found.ratio.influences, found.ratio.value
    if not steps.rewards[found.weights > 0].any():
        return [
            "No step that counts has a reward, so the interval cannot allow for one that is too "
            "rare to have been logged."
        ]
    if (largest := np.abs(influences).max()) * len(influences) <= 1e-6 * abs(value):
        # Nothing varies, and each pair's count says how surely.
        deciding = found.occupancy.sum() / (found.weights @ found.weights)
    else:
        squares = (influences / largest) ** 2
        deciding = squares.sum() ** 2 / (squares @ squares)
    if deciding >= LEAST_DECIDING_EPISODES:
        return []
    return [
        f"The interval rests on about {deciding:.0f} episodes, under {LEAST_DECIDING_EPISODES}, "
        "as the others say little about the target. It may be too narrow: log more episodes."
    ]
