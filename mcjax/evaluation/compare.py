"""`compare`: several policies on one log, with paired differences."""

import dataclasses
import textwrap
from collections.abc import Mapping

import numpy as np

from mcjax.backend.placement import on_host
from mcjax.core import Episodes, checks, unguarded
from mcjax.evaluation.assessor import Assessor, Resampled
from mcjax.evaluation.report import Estimate, Report, show_estimate


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. Printing it gives each value, and each difference from the first.

    Attributes:
        reports: the `Report` of each policy, by name.
    """

    reports: dict[str, Report]
    _values: dict[str, Resampled]

    @property
    def reliable(self) -> bool:
        """Whether every report is. A difference is reliable if the reports of both sides are."""
        return all(report.reliable for report in self.reports.values())

    def difference(self, name: str, other: str) -> Estimate:
        """The value of `name` less that of `other`. Luck that they share cancels out."""
        for each in (name, other):
            checks.check_choice("A policy's name", each, tuple(self.reports))
        with np.errstate(invalid="ignore"):
            gap = self._values[name].minus(self._values[other])
        return gap.estimate(self.reports[name].confidence)

    def __repr__(self) -> str:
        (base, first), *others = self.reports.items()
        rows = [
            (name, each.estimates[each.estimator], each.reliable)
            for name, each in self.reports.items()
        ]
        rows += [
            (f"{name} - {base}", self.difference(name, base), each.reliable and first.reliable)
            for name, each in others
        ]
        width = max(len(name) for name, _, _ in rows)
        lines = [f"Values by {first.estimator}, with {100 * first.confidence:g}% intervals"]
        for name, estimate, reliable in rows:
            value, ends = show_estimate(estimate)
            verdict = "reliable" if reliable else "NOT RELIABLE"
            lines.append(f"  {name:<{width}}{value:>13}  {ends:<28}{verdict}")
        wrapper = textwrap.TextWrapper(100, "  ! ", subsequent_indent="    ")
        for name, report in self.reports.items():
            lines += [wrapper.fill(f"{name}: {reason}") for reason in report.reasons]
        return "\n".join(lines)


@unguarded
@on_host
def compare(
    episodes: Episodes,
    policies: Mapping[str, object],
    *,
    discount: float = 1.0,
    estimator: str | None = None,
    confidence: float = 0.95,
    return_range: tuple[float, float] | None = None,
    estimate_behavior: bool = False,
    num_resamples: int = 2000,
    seed: int = 0,
) -> Comparison:
    """Evaluate several policies on the same resamples of one log.

    Args:
        policies: two or more by name, each in any form that `evaluate` takes.

    The other arguments are those of `evaluate`.
    """
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies):
        raise TypeError(
            "policies must be a dictionary with text for keys, as in {'old': old, 'new': new}."
        )
    if len(policies) < 2:
        raise ValueError("policies must hold at least two. For one, use evaluate.")
    options = discount, estimator, confidence, return_range, estimate_behavior, num_resamples, seed
    assessor, reports, values = Assessor(episodes, "compare", *options), {}, {}
    for name, policy in policies.items():
        try:
            reports[name], values[name] = assessor.assess(policy)
        except (TypeError, ValueError) as error:
            error.add_note(f"The policy is {name!r}.")
            raise
    return Comparison(reports, values)
