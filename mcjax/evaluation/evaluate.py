"""`evaluate`: what a policy would earn, from the episodes of another."""

import numpy as np

from mcjax.backend import threads
from mcjax.backend.placement import on_host
from mcjax.core import Steps, checks, unguarded
from mcjax.core.episodes import Episodes, host_steps, pack
from mcjax.evaluation import estimators, intervals, model, verdict
from mcjax.evaluation.estimators import REPORTED_ESTIMATORS, Ratio
from mcjax.evaluation.intervals import UNDEFINED
from mcjax.evaluation.report import Estimate, Report
from mcjax.evaluation.weights import Weights, weigh
from mcjax.logs.policies import policy_for
from mcjax.logs.space import ESTIMATED, with_behavior


@unguarded
@on_host
def evaluate(
    episodes: Episodes,
    policy: object,
    *,
    discount: float = 1.0,
    estimator: str | None = None,
    confidence: float = 0.95,
    return_range: tuple[float, float] | None = None,
    estimate_behavior: bool = False,
    num_resamples: int = 2000,
    seed: int = 0,
) -> Report:
    """Estimate the expected discounted return of `policy`, and say whether to rely on it.

    It assumes that episodes are independent, and that each action was drawn with its logged
    probability. It runs on the host, and reads only the recorded steps.

    Args:
        episodes: from `read_episodes`, `collect`, `rollout` or `Episodes.from_arrays`.
        policy: probabilities `[S, A]`, or anything else that `read_policy` takes.
        discount: in [0, 1].
        estimator: which one gives the value, the gain and the verdict. By default `"weighted"` if
            rewards come only with last steps, and else `"weighted_per_decision"`.
        confidence: of the intervals and the bound.
        return_range: the least and the greatest discounted return that the task allows, known
            without looking at the log. With it, the report has a finite-sample bound.
        estimate_behavior: use each state's logged action frequencies as the probabilities.
        num_resamples: of the bootstrap.
        seed: of the bootstrap and of the split for cross-fitting.
    """
    steps = host_steps(episodes, "evaluate")
    checks.check_fraction("discount", discount)
    checks.check_fraction("confidence", confidence)
    if confidence in (0, 1):
        raise ValueError(
            f"confidence is {confidence}: give a number between 0 and 1, such as 0.95."
        )
    discount, confidence = float(discount), float(confidence)
    if return_range is not None:
        return_range = intervals.as_range("return_range", return_range)
    checks.check_count("num_resamples", num_resamples, least=100, most=intervals.MAX_RESAMPLES)
    estimator = estimators.recommend(steps) if estimator is None else estimator
    checks.check_choice("estimator", estimator, REPORTED_ESTIMATORS)
    random = np.random.default_rng(checks.check_count("seed", seed, least=0))
    target = policy_for(policy, episodes, steps)
    steps = with_behavior(steps, estimate_behavior)
    notes = [*(episodes.origin.notes if episodes.origin else ()), *[ESTIMATED] * estimate_behavior]
    # The sampler's arrays are mostly room to spare; the reader's are packed already.
    packed = episodes if episodes.origin and not estimate_behavior else pack(steps)

    # Weights of 0 and infinity are expected, and what they leave undefined is reported as such.
    with np.errstate(all="ignore"):
        order = random.permutation(len(steps.lengths))
        weights, (residuals, baselines, model_values), coverage = threads.in_parallel(
            lambda: weigh(packed, steps, target.probs, discount),
            lambda: model.cross_fit(steps, target.probs, discount, order % 2 == 1),
            lambda: verdict.Coverage(steps, target.probs, target.labels),
        )
        bound = _bound(steps, weights, return_range, confidence, estimate_behavior, notes)
        ratios = estimators.estimate_all(steps, weights, residuals, baselines, discount)
        ratios["logged"] = Ratio(weights.returns)
        resampled = intervals.resample(ratios, order, int(num_resamples), random)
        values = {name: ratio.value for name, ratio in ratios.items()}
        values["gain"] = values[estimator] - values["logged"]
        resampled["gain"] = resampled[estimator] - resampled["logged"]
        estimates = {
            name: Estimate(value, intervals.percentiles(resampled[name], confidence))
            if np.isfinite(value) and len(order) > 1
            else Estimate(value, UNDEFINED)
            for name, value in values.items()
        }
        found = verdict.diagnose(steps, weights, coverage, ratios[estimator].influences, discount)
        low, high = estimates[estimator].interval
        reasons, minor = verdict.judge(found, steps, weights, coverage, high - low)
        # A model that has to guess most of the target's actions is no estimate.
        model_value = Ratio(model_values).value if found.unlogged_share < 0.5 else np.nan
        estimates["model"] = Estimate(model_value, UNDEFINED)
    logged, gain = estimates.pop("logged"), estimates.pop("gain")
    return Report(
        estimator=estimator,
        estimates=estimates,
        reasons=tuple(reasons),
        notes=(*notes, *minor, *(_why_undefined(estimates) if found.effective_size else ())),
        logged=logged,
        gain=gain,
        bound=bound,
        diagnostics=found,
        behavior_estimated=bool(estimate_behavior),
        confidence=confidence,
        discount=discount,
        num_episodes=len(steps.lengths),
        num_steps=len(steps.states),
        num_unfinished=int((~steps.terminated).sum()),
    )


def _bound(
    steps: Steps,
    weights: Weights,
    return_range: tuple[float, float] | None,
    confidence: float,
    estimated: bool,
    notes: list[str],
) -> tuple[float, float]:
    """The finite-sample bound. If it is undefined, `notes` gets the reason."""
    if return_range is None:
        return UNDEFINED
    (low, high), returns = return_range, weights.returns
    slack = 1e-5 * max(abs(low), abs(high))
    if (outside := steps.terminated & ((returns < low - slack) | (returns > high + slack))).any():
        raise ValueError(
            f"Episode {outside.argmax()} has the return {returns[outside][0]:.6g}, outside "
            f"return_range = ({low:g}, {high:g}): give the range of whole discounted returns."
        )
    if estimated:
        notes.append("The bound is undefined: it needs the true behaviour probabilities.")
        return UNDEFINED
    log_weights = np.where(steps.terminated, weights.log_weights, -np.inf)
    bound = intervals.finite_sample_bound(returns, log_weights, return_range, confidence)
    if np.isnan(bound[0]):
        notes.append("The bound is undefined: the weights are too large for true probabilities.")
    return bound


def _why_undefined(estimates: dict[str, Estimate]) -> list[str]:
    undefined, notes = [name for name, each in estimates.items() if np.isnan(each.value)], []
    if overflowing := [name for name in undefined if name != "model"]:
        notes.append(f"Undefined, as their terms overflow: {', '.join(overflowing)}.")
    if "model" in undefined:
        notes.append(
            "The model's estimate is undefined: most of the target's actions were never logged, or "
            "in the model its episodes never end."
        )
    return notes
