"""Off-policy estimates, and the weights behind them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mcjax.core.episodes import Episodes, host_steps, pack
from mcjax.envs.arguments import as_number
from mcjax.evaluation.compare import Comparison
from mcjax.evaluation.held_out import target_for
from mcjax.evaluation.report import Report
from mcjax.evaluation.weights import weigh
from mcjax.logs.space import with_behavior
from mcjax.plot import canvas

_NUM_BINS = 40


def estimates(
    report: Report | Comparison | Mapping[str, Report],
    *,
    exact: Any = None,
    ax: canvas.Where = None,
) -> canvas.Axes:
    """Draw off-policy estimates with their intervals. Those that are not reliable are hollow.

    Args:
        report: a `Report`, for a row each estimator; or a `Comparison` or a dictionary of
            reports, for a row each policy.
        exact: the true value, if known: one number, or `[row]` of them.
        ax: the `Axes` to draw on. By default a new figure's.
    """
    report = report.reports if isinstance(report, Comparison) else report
    reports = canvas.named("report", report)
    for each in reports.values():
        if not isinstance(each, Report):
            raise TypeError(f"estimates draws what evaluate returns, got {type(each).__name__}.")
    if isinstance(report, Report):
        rows = [(report.label(name), found, report) for name, found in report.estimates.items()]
    else:
        rows = [(name, each.estimates[each.estimator], each) for name, each in reports.items()]
    if exact is not None:
        if (shape := np.shape(exact)) not in ((), (len(rows),)):
            raise ValueError(
                f"exact has shape {shape}: give one number, or one for each of {len(rows)} rows."
            )
        exact = [as_number("exact", each) for each in np.broadcast_to(exact, len(rows))]

    ax, samples = canvas.chart(ax, (8.2, 1.2 + 0.3 * len(rows))), {}
    for row, (_, (value, interval), each) in enumerate(rows):
        if np.isnan(value):
            ax.text(0.01, row, "undefined", va="center", transform=ax.get_yaxis_transform())
            continue
        color, face = (canvas.BLUE, canvas.BLUE) if each.reliable else (canvas.RED, "white")
        ax.plot(interval, (row, row), color=color, linewidth=2)
        (point,) = ax.plot(value, row, "o", color=color, markerfacecolor=face, zorder=3)
        samples["reliable" if each.reliable else "not reliable"] = point
    if exact is not None:
        places = np.arange(len(rows))
        samples["exact"] = ax.vlines(exact, places - 0.5, places + 0.5, colors=canvas.INK)
    levels = " or ".join(sorted({f"{100 * each.confidence:g}%" for each in reports.values()}))
    ax.set_yticks(range(len(rows)), [canvas.literal(name) for name, _, _ in rows])
    ax.set(xlabel=f"estimated value, with its {levels} interval", ylim=(len(rows) - 0.5, -0.5))
    ax.set_ylabel("estimator (* gives the value)" if isinstance(report, Report) else "policy")
    canvas.legend(ax, samples)
    return ax


def weights(
    episodes: Episodes, policy: object, *, estimate_behavior: bool = False, ax: canvas.Where = None
) -> canvas.Axes:
    """Draw the spread of the episodes' importance weights, and where their total lies.

    If most of the weight is where few episodes are, the estimate rests on those few.

    Args:
        episodes: the log.
        policy: the target, `[S, A]` or anything else that `evaluate` takes.
        estimate_behavior: as for `evaluate`.
        ax: the `Axes` to draw on. By default a new figure's.
    """
    steps = host_steps(episodes, "plot.weights")
    target = target_for(policy, episodes, steps)[0].probs
    steps = with_behavior(steps, estimate_behavior)
    logs = weigh(pack(steps), steps, target, 1.0).log_weights
    # The weights of long episodes overflow, so the axis holds their powers of ten.
    powers = logs[logs > -np.inf] / np.log(10)

    ax, samples = canvas.chart(ax, (7.6, 3.0)), {}
    if len(powers):
        edges = np.linspace(powers.min() - 0.25, powers.max() + 0.25, _NUM_BINS + 1)
        sizes = 10 ** (powers - powers.max())
        counts = 100 * np.histogram(powers, edges)[0] / len(logs)
        shares = 100 * np.histogram(powers, edges, weights=sizes)[0] / sizes.sum()
        samples["of the episodes"] = ax.stairs(counts, edges, fill=True, color=canvas.SKY)
        samples["of all the weight"] = ax.stairs(shares, edges, color=canvas.RED, linewidth=1.8)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.xaxis.set_major_formatter("$10^{{{x:zg}}}$")
    zeros = len(logs) - len(powers)
    hidden = f" (it is 0 for {zeros:,} of {len(logs):,})" if zeros else ""
    ax.set(xlabel=f"an episode's weight{hidden}", ylabel="share (%)")
    canvas.legend(ax, samples)
    return ax
