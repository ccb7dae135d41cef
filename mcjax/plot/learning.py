"""Learning curves, and heat maps of where a sweep's runs end."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mcjax.envs.arguments import Number, as_number
from mcjax.plot import canvas
from mcjax.results import Result
from mcjax.sweeps.curves import ERRORS
from mcjax.sweeps.labelled import Sweep

_AXIS_LABELS = {
    "sampled_return": "mean return of the sampled episodes",
    "exact_value": "exact value of the policy",
    "start_estimate": "estimated value of the start",
    "rms_error": "root mean square error of V",
    "start_squared_error": "squared error at the start",
}
_DASHES = ("-", (0, (4, 1.5)), "-.", (0, (4, 1.5, 1, 1.5, 1, 1.5)))
_MOST_CURVES = len(canvas.PALETTE) * len(_DASHES)


class _Line(NamedTuple):
    label: str
    metric: str
    episodes: np.ndarray  # [point]
    runs: np.ndarray  # [seed, point]
    mean: np.ndarray  # [point]
    band: Any = (np.nan, np.nan)  # its low and high ends, [point] each
    reference: float = np.nan
    optimum: float = np.nan


def curves(
    runs: Sweep | Result | Mapping[str, Sweep | Result],
    metric: str | None = None,
    *,
    level: float = 0.95,
    each_seed: bool = False,
    exact: Number | None = None,
    ax: canvas.Where = None,
) -> canvas.Axes:
    """Draw learning curves: each setting's mean over seeds, its band, and the exact answer.

    Episodes are on a logarithmic scale, and so are errors.

    Args:
        runs: a `Sweep`, a `Result` (for its history), or a dictionary of these by name.
        metric: as for `Sweep.curve`. A `Result` has only `"sampled_return"`.
        level: the confidence of the bands.
        each_seed: draw every run, in place of the mean and its band.
        exact: one number to draw as the exact answer. By default the sweep's own, if it has one.
        ax: the `Axes` to draw on. By default a new figure's.
    """
    given = canvas.named("runs", runs).items()
    lines = [line for name, each in given for line in _read_lines(name, each, metric, level)]
    if len(lines) > _MOST_CURVES:
        raise ValueError(
            f"{len(lines)} curves cannot be told apart: keep at most {_MOST_CURVES} with "
            "runs.select, or use plot.heatmap."
        )
    if len(metrics := sorted({line.metric for line in lines})) > 1:
        raise ValueError(f"The runs have different metrics, {metrics}: choose one with metric=.")
    references = [line.reference if exact is None else as_number("exact", exact) for line in lines]

    ax, samples, styles = canvas.chart(ax), {}, _styles(runs, len(lines))
    for line, style in zip(lines, styles, strict=True):
        if each_seed:
            drawn, *_ = ax.plot(line.episodes, line.runs.T, linewidth=0.9, alpha=0.75, **style)
        else:
            marker = "o" if len(line.episodes) == 1 else None
            (drawn,) = ax.plot(line.episodes, line.mean, linewidth=1.8, marker=marker, **style)
        samples[line.label or ("one run" if each_seed else "mean")] = drawn
    logarithmic = metrics[0] in ERRORS and all((line.mean > 0).all() for line in lines)
    ax.set(xscale="log", xlabel="episodes", ylabel=_AXIS_LABELS.get(metrics[0], metrics[0]))
    if logarithmic:
        _use_log_scale(ax, np.concatenate([line.mean for line in lines]))
    for line, style in zip(lines, styles, strict=True):
        if not (each_seed or np.isnan(line.band).all()):
            low, high = line.band
            # A band can reach below 0, which a logarithmic scale does not have.
            low = np.maximum(low, line.mean / 10) if logarithmic else low
            ax.fill_between(line.episodes, low, high, color=style["color"], alpha=0.18, linewidth=0)
            samples[f"{100 * level:g}% band of the mean"] = canvas.patch(canvas.GREY, alpha=0.35)
    optimal = np.allclose(references, [line.optimum for line in lines], atol=0, equal_nan=True)
    name = "exact optimum" if optimal and metrics[0] != "start_estimate" else "exact answer"
    if np.isfinite(references).any():
        _draw_references(ax, references, [style["color"] for style in styles])
        samples[name] = canvas.matplotlib("lines").Line2D([], [], color=canvas.INK, ls=":")
    canvas.legend(ax, samples)
    return ax


def _read_lines(name: str, runs: Any, metric: str | None, level: float) -> Iterator[_Line]:
    if isinstance(runs, Result):
        yield _read_history(name, runs, metric)
        return
    curve = _as_sweep(runs).curve(metric, level=level)
    for place in np.ndindex(np.shape(curve.mean)[:-1]):
        parts = [
            labels[index] if isinstance(labels[index], str) else f"{axis} {_label(labels[index])}"
            for (axis, labels), index in zip(runs.axes.items(), place, strict=True)
        ]
        yield _Line(
            ", ".join(filter(None, [name, *parts])),
            curve.metric,
            curve.episodes,
            curve.runs[place],
            curve.mean[place],
            (curve.low[place], curve.high[place]),
            float(curve.reference[place]),
            float(runs.optimum[place]),
        )


def _read_history(name: str, result: Result, metric: str | None) -> _Line:
    if metric not in (None, "sampled_return"):
        raise ValueError(f"A Result records only 'sampled_return': use sweep for {metric!r}.")
    if np.ndim(result.q) != 2:
        raise ValueError(f"This Result holds several runs (q is {result.q.shape}): use sweep.")
    history = result.history.trimmed()
    returns = history.mean_return
    return _Line(name or result.title, "sampled_return", history.episodes, returns[None], returns)


def _as_sweep(runs: object) -> Sweep:
    if not isinstance(runs, Sweep):
        raise TypeError(f"runs must be what sweep returns, got {type(runs).__name__}.")
    return runs


def _label(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _styles(runs: object, count: int) -> list[dict[str, Any]]:
    """Each curve's colour and dashes. Where they suffice, colour follows a sweep's last axis."""
    hues = runs.shape[-2] if isinstance(runs, Sweep) and runs.axes else 1
    if not (1 < hues <= len(canvas.PALETTE) and count <= hues * len(_DASHES)):
        hues = len(canvas.PALETTE)
    places = [divmod(index, hues) for index in range(count)]
    return [{"color": canvas.PALETTE[hue], "linestyle": _DASHES[dash]} for dash, hue in places]


def _use_log_scale(ax: canvas.Axes, errors: np.ndarray) -> None:
    ax.set_yscale("log")
    ticker, narrow = canvas.matplotlib("ticker"), errors.max() < 100 * errors.min()
    ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if narrow else (1,)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter(ticker.NullFormatter())


def _draw_references(ax: canvas.Axes, references: list[float], colors: list[str]) -> None:
    """One dark line if all the curves approach one value, and else one in each curve's colour."""
    shared = np.allclose(references, references[0], atol=0)
    for reference, color in zip(references, [canvas.INK] if shared else colors, strict=False):
        if np.isfinite(reference):
            ax.axhline(reference, color=color, linestyle=":", linewidth=1.4)


def heatmap(runs: Sweep, metric: str | None = None, *, ax: canvas.Where = None) -> canvas.Axes:
    """Draw each setting's last `metric`, averaged over seeds, and frame the best.

    Args:
        runs: a `Sweep` whose grid is `[rows, columns]` or `[columns]`.
        metric: as for `Sweep.curve`.
        ax: the `Axes` to draw on. By default a new figure's.
    """
    axes = dict(_as_sweep(runs).axes)
    if len(axes) not in (1, 2):
        raise ValueError(
            f"A heat map has one or two axes, but the sweep has {list(axes)}: give the others one "
            "label each with runs.select."
        )
    curve = runs.curve(metric)
    table = np.atleast_2d(np.asarray(curve.mean, float)[..., -1])
    size = min(0.8 * table.shape[1], 9) + 2.4, max(0.5 * table.shape[0] + 1, 2.6)
    (ax,) = canvas.panels(ax, [""], size)
    # The better end is the brighter one.
    colors = canvas.COLOR_MAP + "_r" * (curve.metric in ERRORS)
    image = ax.imshow(table, cmap=colors, aspect="auto", interpolation="nearest")
    canvas.rule_cells(ax, table.shape)
    canvas.color_bar(ax, image, _AXIS_LABELS.get(curve.metric, curve.metric))
    if table.shape[1] <= 14:
        canvas.write_numbers(ax, image, table, "z.3g")
    ax.set_yticks([])
    for axis, (name, labels) in zip((ax.xaxis, ax.yaxis), reversed(axes.items()), strict=False):
        axis.set_ticks(range(len(labels)), [canvas.literal(_label(each)) for each in labels])
        axis.set_label_text(canvas.literal(name))
    title = f"After {int(curve.episodes[-1]):,} episodes"
    if np.isfinite(table).any():
        best = runs.best(curve.metric)
        *_, row, column = 0, *(labels.index(best[name]) for name, labels in axes.items())
        canvas.outline(ax, row, column, canvas.RED)
        title += "; the best is framed"
    ax.set_title(title, fontsize="medium")
    return ax
