"""From a log and a policy to a `Report`. All policies of one log get the same resamples."""

import copy
from typing import NamedTuple

import numpy as np

from mcjax.backend import threads
from mcjax.core import Steps, checks
from mcjax.core.episodes import Episodes, host_steps, pack
from mcjax.evaluation import estimators, held_out, intervals, verdict
from mcjax.evaluation.estimators import REPORTED_ESTIMATORS, Ratio
from mcjax.evaluation.intervals import UNDEFINED
from mcjax.evaluation.model import LogModel, cross_fit
from mcjax.evaluation.model_estimate import ModelEstimate
from mcjax.evaluation.model_verdict import ASSUMES, judge_model
from mcjax.evaluation.report import Estimate, Report
from mcjax.evaluation.verdict import Coverage, Diagnostics
from mcjax.evaluation.weights import Weights, weigh
from mcjax.logs.policies import Policy
from mcjax.logs.space import ESTIMATED, with_behavior

_NEEDS_PROBABILITIES = "The bound is undefined: it needs the true behaviour probabilities."


class Resampled(NamedTuple):
    """An estimate, and its values `[resample]`."""

    value: float
    draws: np.ndarray

    def minus(self, other: Resampled) -> Resampled:
        return Resampled(self.value - other.value, self.draws - other.draws)

    def estimate(self, confidence: float) -> Estimate:
        known = np.isfinite(self.value)
        return Estimate(
            self.value, intervals.percentiles(self.draws, confidence) if known else UNDEFINED
        )


class _Findings(NamedTuple):
    """What one method has found. `results` has its estimators, and `"logged"`."""

    results: dict[str, Resampled]
    reasons: list[str]
    notes: list[str]


class Assessor:
    """A log, with the checked options of `evaluate`."""

    def __init__(
        self,
        episodes: Episodes,
        caller: str,
        discount: float,
        estimator: str | None,
        confidence: float,
        return_range: tuple[float, float] | None,
        estimate_behavior: bool,
        num_resamples: int,
        seed: int,
    ) -> None:
        self._episodes, self._steps = episodes, host_steps(episodes, caller)
        checks.check_fraction("discount", discount)
        checks.check_fraction("confidence", confidence)
        if confidence in (0, 1):
            raise ValueError(
                f"confidence is {confidence}: give a number between 0 and 1, such as 0.95."
            )
        self._discount, self._confidence = float(discount), float(confidence)
        self._range = return_range
        if return_range is not None:
            self._range = intervals.as_range("return_range", return_range)
        limits = {"least": 100, "most": intervals.MAX_RESAMPLES}
        self._num_resamples = checks.check_count("num_resamples", num_resamples, **limits)
        self._estimator = estimators.recommend(self._steps) if estimator is None else estimator
        checks.check_choice("estimator", self._estimator, REPORTED_ESTIMATORS)
        self._random = np.random.default_rng(checks.check_count("seed", seed, least=0))
        self._order = self._random.permutation(len(self._steps.lengths))
        self._estimates_behavior = bool(estimate_behavior)

    # Weights of 0 and infinity are expected, and what they leave undefined is reported as such.
    @np.errstate(all="ignore")
    def assess(self, policy: object) -> tuple[Report, Resampled]:
        """The report, and the resamples of its value."""
        episodes, steps, by_model = self._episodes, self._steps, self._estimator == "model"
        target, fallbacks = held_out.target_for(policy, episodes, steps)
        notes = [*(episodes.origin.notes if episodes.origin else ()), *fallbacks]
        notes += [ESTIMATED] * self._estimates_behavior
        if by_model and not (steps.has_probs or self._estimates_behavior):
            found, diagnostics, bound = _Findings({}, [], []), Diagnostics(*[np.nan] * 7), UNDEFINED
            model = LogModel.of(steps, target.probs.shape)
            notes += [_NEEDS_PROBABILITIES] * (self._range is not None)
        else:
            found, diagnostics, bound, model = self._by_weights(target, notes)
        results, reasons = found.results, found.reasons

        if by_model:
            modelled = self._by_model(model, target)
            results, reasons = results | modelled.results, modelled.reasons
            notes += [ASSUMES]
        else:
            notes += found.notes
            if reasons and np.isfinite(results["model"].value):
                modelled = self._by_model(model, target)
                results["model"] = modelled.results["model"]
                notes.append(self._second_opinion(modelled))
        value, logged = results[self._estimator], results.pop("logged")
        report = Report(
            estimator=self._estimator,
            estimates={name: each.estimate(self._confidence) for name, each in results.items()},
            reasons=(*held_out.reuse(policy, episodes, steps), *reasons),
            notes=tuple(notes),
            logged=logged.estimate(self._confidence),
            gain=value.minus(logged).estimate(self._confidence),
            bound=bound,
            diagnostics=diagnostics,
            behavior_estimated=self._estimates_behavior,
            confidence=self._confidence,
            discount=self._discount,
            num_episodes=len(steps.lengths),
            num_steps=len(steps.states),
            num_unfinished=int((~steps.terminated).sum()),
        )
        return report, value

    def _by_weights(
        self, target: Policy, notes: list[str]
    ) -> tuple[_Findings, Diagnostics, tuple[float, float], LogModel]:
        """Importance sampling. If the bound is undefined, `notes` gets the reason."""
        discount, estimated = self._discount, self._estimates_behavior
        steps = with_behavior(self._steps, estimated)
        # The sampler's arrays are mostly room to spare; the reader's are packed already.
        packed = self._episodes if self._episodes.origin and not estimated else pack(steps)
        weights, (residuals, baselines, model), coverage = threads.in_parallel(
            lambda: weigh(packed, steps, target.probs, discount),
            lambda: cross_fit(steps, target.probs, discount, self._order % 2 == 1),
            lambda: Coverage(steps, target.probs, target.labels),
        )
        bound = _bound(steps, weights, self._range, self._confidence, estimated, notes)
        ratios = estimators.estimate_all(steps, weights, residuals, baselines, discount)
        results = self._resampled(ratios | {"logged": Ratio(weights.returns)})
        name = estimators.recommend(steps) if self._estimator == "model" else self._estimator
        found = verdict.diagnose(steps, weights, coverage, ratios[name].influences, discount)
        reasons, minor = verdict.judge(found, steps, weights, coverage, self._width(results[name]))
        # A model that has to guess most of the target's actions is no estimate.
        starts = model.values(target.probs, discount)[0][steps.states[steps.firsts]]
        value = Ratio(starts).value if found.unlogged_share < 0.5 else np.nan
        results["model"] = Resampled(value, np.full(1, np.nan))
        minor += _why_undefined(results) if found.effective_size else []
        return _Findings(results, reasons, minor), found, bound, model

    def _by_model(self, model: LogModel, target: Policy) -> _Findings:
        steps = self._steps
        found = ModelEstimate(model, steps, target.probs, self._discount)
        # The model goes on after a cut, so the logging policy is valued in it too.
        logged = ModelEstimate(model, steps, model.usual, self._discount).ratio
        results = self._resampled({"model": found.ratio, "logged": logged})
        coverage = Coverage(steps, target.probs, target.labels)
        return _Findings(
            results, judge_model(found, steps, coverage, self._width(results["model"])), []
        )

    def _second_opinion(self, modelled: _Findings) -> str:
        value, (low, high) = modelled.results["model"].estimate(self._confidence)
        found = f"The log's model gives {value:.6g}"
        if modelled.reasons:
            return f"{found}, but it is not reliable either. {modelled.reasons[0]}"
        return (
            f"{found} [{low:.6g}, {high:.6g}], and passes its own checks. {ASSUMES} If that holds, "
            "use estimator='model'."
        )

    def _resampled(self, ratios: dict[str, Ratio]) -> dict[str, Resampled]:
        random, order = copy.deepcopy(self._random), self._order
        draws = intervals.resample(ratios, order, self._num_resamples, random)
        spoiler = 0 if len(order) > 1 else np.nan  # one episode shows no spread
        return {name: Resampled(each.value, draws[name] + spoiler) for name, each in ratios.items()}

    def _width(self, result: Resampled) -> float:
        low, high = result.estimate(self._confidence).interval
        return high - low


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
        notes.append(_NEEDS_PROBABILITIES)
        return UNDEFINED
    log_weights = np.where(steps.terminated, weights.log_weights, -np.inf)
    bound = intervals.finite_sample_bound(returns, log_weights, return_range, confidence)
    if np.isnan(bound[0]):
        notes.append("The bound is undefined: the weights are too large for true probabilities.")
    return bound


def _why_undefined(estimates: dict[str, Resampled]) -> list[str]:
    undefined, notes = [name for name, each in estimates.items() if np.isnan(each.value)], []
    if overflowing := [name for name in undefined if name != "model"]:
        notes.append(f"Undefined, as their terms overflow: {', '.join(overflowing)}.")
    if "model" in undefined:
        notes.append(
            "The model's estimate is undefined: most of the target's actions were never logged, or "
            "in the model its episodes never end."
        )
    return notes
