"""What `evaluate` returns."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Iterable
from typing import Any, NamedTuple

from mcjax.evaluation.verdict import Diagnostics

Row = tuple[str, str, str]  # a name, a value and an interval
_ESTIMATES = "Estimates (* gives the value)"


class Estimate(NamedTuple):
    """A value and its bootstrap interval. What is undefined is NaN."""

    value: float
    interval: tuple[float, float]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """A policy's expected discounted return from the log's starts. Printing it gives a summary.

    Attributes:
        estimator: the name of the estimate that gives `value` and `interval`.
        estimates: every estimator's, by name. That of `"model"` has an interval only if it gives
            the value, or if importance sampling is not reliable.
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
        return _for_json({**summary, **vars(self)})

    def label(self, estimator: str) -> str:
        """An estimator's name for display, with a star if it gives `value`."""
        return estimator + " *" * (estimator == self.estimator)

    def _headline(self) -> str:
        ends = _show_ends(self.interval)
        interval = ends and f", {100 * self.confidence:g}% interval {ends}"
        verdict = "reliable" if self.reliable else "NOT RELIABLE"
        return f"Value {_show_value(self.value)}{interval}: {verdict}"

    def _facts(self) -> list[str]:
        sizes = (
            f"{self.num_episodes:,} episodes ({self.num_unfinished:,} unfinished), "
            f"{self.num_steps:,} steps, discount {self.discount:g}"
        )
        weights = f"effective sample size {self.effective_size:,.1f}, mean weight "
        return [sizes] if self.estimator == "model" else [sizes, f"{weights}{self.mean_weight:.4g}"]

    def _tables(self) -> tuple[list[Row], list[Row]]:
        """The comparison with the logging policy, and the estimates."""
        comparison = [_row("logging policy", self.logged), _row("gain over it", self.gain)]
        if bound := _show_ends(self.bound):
            comparison.append(("finite-sample bound", "", bound))
        return comparison, [_row(self.label(name), each) for name, each in self.estimates.items()]

    def __repr__(self) -> str:
        def lines(rows: list[Row]) -> list[str]:
            return [f"  {name:<28}{value:>11}  {ends}".rstrip() for name, value, ends in rows]

        def items(mark: str, texts: tuple[str, ...]) -> list[str]:
            wrapper = textwrap.TextWrapper(100, f"  {mark} ", subsequent_indent="    ")
            return [wrapper.fill(text) for text in texts]

        comparison, estimates = map(lines, self._tables())
        head = [self._headline(), *items("!", self.reasons)]
        facts = [f"  {fact}" for fact in self._facts()]
        notes = ["Notes", *items("-", self.notes)] if self.notes else []
        return "\n".join([*head, *facts, *comparison, _ESTIMATES, *estimates, *notes])

    def _repr_html_(self) -> str:
        # Reasons and notes quote the log's labels, file name and titles.
        def tags(tag: str, texts: Iterable[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        def table(title: str, rows: list[Row]) -> str:
            body = "".join(f"<tr>{tags('td', row)}</tr>" for row in rows)
            return f"<tr>{tags('th', [title, 'Value', 'Interval'])}</tr>{body}"

        comparison, estimates = self._tables()
        return (
            f"<p>{tags('strong', [self._headline()])}</p>"
            + (f"<ul>{tags('li', self.reasons)}</ul>" if self.reasons else "")
            + tags("p", ["; ".join(self._facts())])
            + f"<table>{table('Comparison', comparison)}{table(_ESTIMATES, estimates)}</table>"
            + tags("p", (f"Note: {note}" for note in self.notes))
        )


def _row(name: str, estimate: Estimate) -> Row:
    return name, *show_estimate(estimate)


def show_estimate(estimate: Estimate) -> tuple[str, str]:
    return _show_value(estimate.value), _show_ends(estimate.interval)


def _show_value(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.6g}"


def _show_ends(interval: tuple[float, float]) -> str:
    return "" if math.isnan(interval[0]) else f"[{interval[0]:.6g}, {interval[1]:.6g}]"


def _for_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _for_json(entry) for name, entry in value.items()}
    if isinstance(value, tuple):
        return [_for_json(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
