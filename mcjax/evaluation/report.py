"""What `evaluate` returns."""

import dataclasses
import math
import textwrap
from typing import Any, NamedTuple

from mcjax.evaluation.verdict import Diagnostics


class Estimate(NamedTuple):
    """A value and its bootstrap interval. What is undefined is NaN."""

    value: float
    interval: tuple[float, float]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """A policy's expected discounted return from the log's starts. Printing it gives a summary.

    Attributes:
        estimator: the name of the estimate that gives `value` and `interval`.
        estimates: every estimator's, by name. That of `"model"` has no interval.
        reasons: why the estimate cannot be relied on. It is `reliable` if there are none.
        notes: what was assumed, and what was too small to be a reason.
        logged: the logging policy's own mean return.
        gain: `value` less that, with an interval from the same resamples.
        bound: the finite-sample interval, or NaN with no `return_range`.
        diagnostics: the numbers behind the verdict.
    """

    estimator: str
    estimates: dict[str, Estimate]
    reasons: tuple[str, ...]
    notes: tuple[str, ...]
    logged: Estimate
    gain: Estimate
    bound: tuple[float, float]
    diagnostics: Diagnostics
    behavior_estimated: bool
    confidence: float
    discount: float
    num_episodes: int
    num_steps: int
    num_unfinished: int

    @property
    def value(self) -> float:
        return self.estimates[self.estimator].value

    @property
    def interval(self) -> tuple[float, float]:
        return self.estimates[self.estimator].interval

    @property
    def reliable(self) -> bool:
        return not self.reasons

    @property
    def effective_size(self) -> float:
        return self.diagnostics.effective_size

    @property
    def mean_weight(self) -> float:
        return self.diagnostics.mean_weight

    def to_dict(self) -> dict[str, Any]:
        """Plain values for `json.dumps`, with None for what is undefined."""
        summary = {"value": self.value, "interval": self.interval, "reliable": self.reliable}
        return _plain({**summary, **vars(self)})

    def __repr__(self) -> str:
        def line(name: str, estimate: Estimate) -> str:
            return (
                f"  {name:<28}{_number(estimate.value):>11}  {_range(estimate.interval)}".rstrip()
            )

        def items(mark: str, texts: tuple[str, ...]) -> list[str]:
            indents: Any = {"initial_indent": f"  {mark} ", "subsequent_indent": "    "}
            return [textwrap.fill(text, 100, **indents) for text in texts]

        level, interval = f"{100 * self.confidence:g}%", _range(self.interval)
        bound = _range(self.bound)
        return "\n".join(
            [
                f"Value {_number(self.value)}{interval and f', {level} interval {interval}'}: "
                + ("reliable" if self.reliable else "NOT RELIABLE"),
                *items("!", self.reasons),
                f"  {self.num_episodes:,} episodes ({self.num_unfinished:,} unfinished), "
                f"{self.num_steps:,} steps, discount {self.discount:g}",
                f"  effective sample size {self.effective_size:,.1f}, mean weight "
                f"{self.mean_weight:.4g}",
                line("logging policy", self.logged),
                line("gain over it", self.gain),
                *([f"  {'finite-sample bound':<41}{bound}"] if bound else []),
                "Estimates (* gives the value)",
                *(
                    line(name + " *" * (name == self.estimator), estimate)
                    for name, estimate in self.estimates.items()
                ),
                *(["Notes", *items("-", self.notes)] if self.notes else []),
            ]
        )


def _number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.6g}"


def _range(interval: tuple[float, float]) -> str:
    return "" if math.isnan(interval[0]) else f"[{interval[0]:.6g}, {interval[1]:.6g}]"


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, tuple):
        return [_plain(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
