"""What `sweep` returns."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from mcjax.core import checks, replace, static, struct
from mcjax.core.checks import import_extra
from mcjax.results import History
from mcjax.results.result import Result
from mcjax.storage.files import Savable
from mcjax.sweeps.curves import ERRORS, METRICS, Curve, mean_and_band
from mcjax.sweeps.grid import Axes, Label, label_of, position, setting_at, show, unknown_name

_MOST_LISTED_SETTINGS, _MOST_LISTED_SIGNS = 12, 3


@struct
class Block:
    """Settings whose results have one shape. Arrays begin `[setting, seed]`."""

    result: Result
    curves: dict[str, np.ndarray]  # [setting, seed, point]
    optimum: np.ndarray  # [setting]
    predicts: bool = static()
    diagnoses: tuple[tuple[str, ...], ...] = static()  # of each setting's first seed


def _field(name: str) -> Any:
    def gather(self: Sweep) -> np.ndarray:
        return self._gather(lambda block: getattr(block.result, name))

    gather.__doc__ = f"`Result.{name}`, with leading axes `[*grid, seed]`."
    return functools.cached_property(gather)


@struct
class Sweep(Savable):
    """The fields of `Result` as NumPy arrays with leading axes `[*grid, seed]`, and curves.

    If the tasks differ in size, the tables are padded to the largest: with NaN, and counts with 0.
    Selecting a task takes the padding away.

    Attributes:
        axes: the labels of each axis of the grid, in order.
        episodes: `[point]`, the counts of episodes at which the curves were measured.
        seconds: the time that the call took, compilation included.
    """

    _blocks: tuple[Block, ...]
    _places: np.ndarray  # [*grid, 2]: the block of each setting, and its row there
    _keys: Array  # [seed]
    episodes: np.ndarray
    seconds: float
    axes: Axes = static()

    q, v, policy, visits = map(_field, ("q", "v", "policy", "visits"))
    q_stderr, v_stderr = map(_field, ("q_stderr", "v_stderr"))
    q_effective_size, v_effective_size = map(_field, ("q_effective_size", "v_effective_size"))
    num_episodes, num_steps, num_cut = map(_field, ("num_episodes", "num_steps", "num_cut"))
    fault = _field("fault")

    @property
    def shape(self) -> tuple[int, ...]:
        """`[*grid, seed]`."""
        return (*self._places.shape[:-1], len(self._keys))

    @property
    def keys(self) -> Array:
        """`[*grid, seed]`: the key with which `train` repeats each run."""
        return self._keys[np.broadcast_to(np.arange(len(self._keys)), self.shape)]

    @property
    def optimum(self) -> np.ndarray:
        """`[*grid]`: the exact optimal value from the start; NaN for a task with no tables."""
        return self._gather(lambda block: block.optimum)

    @property
    def history(self) -> History:
        """`Result.history`, with fields `[*grid, seed, point]`; NaN where a run has no point."""
        names = {name for block in self._used() for name in block.result.history.metrics}

        def with_every_metric(block: Block) -> History:
            history = block.result.history
            lacking = dict.fromkeys(names, np.nan * history.episodes)
            return replace(history, metrics=lacking | history.metrics)

        return self._gather(with_every_metric)

    @property
    def state(self) -> Any:
        """The algorithm's state, with leading axes `[*grid, seed]`."""
        if len({jax.tree.structure(block.result.state) for block in self._used()}) > 1:
            raise ValueError("These settings have states of different kinds: select one first.")
        return self._gather(lambda block: block.result.state)

    @property
    def diagnosis(self) -> tuple[str, ...]:
        """The signs that a setting is not learning, going by its first seed."""
        return tuple(
            f"{show(setting_at(self.axes, index))}: {line}".removeprefix(": ")
            for index, (block, row) in enumerate(self._places.reshape(-1, 2))
            for line in self._blocks[block].diagnoses[row]
        )

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the curves that were measured."""
        measured = {name for block in self._used() for name in block.curves}
        return tuple(name for name in METRICS if name in measured)

    def select(self, /, **labels: Any) -> Sweep:
        """The part of the sweep with these labels. One label drops its axis; a list keeps it."""
        axes, places = dict(self.axes), self._places
        for name, wanted in labels.items():
            if name not in axes:
                raise ValueError(f"The sweep has no axis {name}: {unknown_name(name, axes)}")
            number = list(axes).index(name)
            several = isinstance(wanted, tuple | range) or getattr(wanted, "ndim", 0) == 1
            if isinstance(wanted, list) or (several and label_of(wanted) not in axes[name]):
                if not (kept := [position(axes, name, label) for label in wanted]):
                    raise ValueError(f"{name} is an empty list: select at least one label.")
                places, axes[name] = places.take(kept, number), tuple(axes[name][i] for i in kept)
            else:
                places = places.take(position(axes, name, wanted), number)
                del axes[name]
        return Sweep(self._blocks, places, self._keys, self.episodes, self.seconds, axes)

    def result(self, /, seed: int = 0, **labels: Any) -> Result:
        """One run, given by its seed and a label on each axis that has several."""
        chosen = self.select(**labels)
        if open_axes := [name for name, left in chosen.axes.items() if len(left) > 1]:
            raise ValueError(f"One run needs one label for {' and '.join(open_axes)}.")
        seed = checks.check_count("seed", seed, least=0, most=len(self._keys) - 1)
        number, row = chosen._places.ravel()
        block = self._blocks[number]
        result = jax.tree.map(lambda leaf: leaf[row, seed], block.result)
        diagnosis = () if seed else block.diagnoses[row]
        return replace(result, history=result.history.trimmed(), diagnosis=diagnosis)

    def curve(self, metric: str | None = None, *, level: float = 0.95) -> Curve:
        """A metric over episodes, with its mean over seeds and a confidence band at `level`.

        By default it is `"rms_error"` in prediction and `"exact_value"` in control, or
        `"sampled_return"` if a task has no tables.
        """
        if metric is not None:
            checks.check_choice("metric", metric, METRICS)
            if metric not in self.metrics:
                raise ValueError(f"{metric} needs a task with tables, and a sweep with exact=True.")
        elif all("exact_value" in block.curves for block in self._used()):
            metric = "rms_error" if any(block.predicts for block in self._used()) else "exact_value"
        else:
            metric = "sampled_return"
        runs = self._curves(metric)
        reference = self._gather(lambda block: _reference(block, metric))
        return Curve(metric, self.episodes, runs, *mean_and_band(runs, level), reference)

    def best(self, metric: str | None = None) -> dict[str, Label]:
        """The labels of the setting whose `curve(metric)` ends highest, or lowest for an error."""
        scores = self._scores(curve := self.curve(metric))
        if np.isnan(scores).all():
            raise ValueError(f"No setting has a final {curve.metric} yet.")
        return setting_at(self.axes, int(np.argsort(scores, kind="stable")[0]))

    def to_frame(self, *, curves: bool = False) -> Any:
        """A pandas data frame with a row for each run, or with `curves` for each run and point.

        Its columns are the axes, `seed`, `episodes`, the metrics and `optimum`.
        """
        pandas = import_extra("pandas", extra="logs", needed_by="to_frame")
        points = slice(None) if curves else slice(-1, None)
        shape = (*self.shape, len(self.episodes[points]))
        *grid, seed, point = np.indices(shape).reshape(len(shape), -1)
        columns = {
            name: pandas.Series(labels).take(places).array
            for (name, labels), places in zip(self.axes.items(), grid, strict=True)
        }
        columns |= {"seed": seed, "episodes": self.episodes[points][point]}
        columns |= {name: self._curves(name)[..., points].ravel() for name in self.metrics}
        columns["optimum"] = np.broadcast_to(self.optimum[..., None, None], shape).ravel()
        if not curves:
            columns |= {"episodes": self.num_episodes.ravel(), "num_steps": self.num_steps.ravel()}
        return pandas.DataFrame(columns)

    def __repr__(self) -> str:
        curve, seeds = self.curve(), len(self._keys)
        order = np.argsort(self._scores(curve), kind="stable")
        means, margins = (x[..., -1].ravel() for x in (curve.mean, curve.high - curve.mean))
        names = {i: show(setting_at(self.axes, i)) for i in order[:_MOST_LISTED_SETTINGS]}
        width = max(map(len, names.values()))
        lines = [
            f"Sweep of {len(order):,} settings x {seeds:,} seeds x {self.episodes[-1]:,} episodes, "
            f"in {self.seconds:.1f} s",
            f"  final {curve.metric}, best first, with a 95% interval for its mean:",
        ]
        for i, name in names.items():
            margin = f" +- {margins[i]:.2g}" if np.isfinite(margins[i]) else ""
            lines.append(f"  {name:<{width}}  {means[i]:.4g}{margin}")
        lines += _more(len(order) - len(names), "settings")
        if np.isnan(means).any():
            low, high = self.num_episodes.min(), self.num_episodes.max()
            lines.append(
                f"  The runs have {low:,} to {high:,} episodes; curve() has the earlier points."
            )
        signs = self.diagnosis
        lines += [f"  ! {line}" for line in signs[:_MOST_LISTED_SIGNS]]
        return "\n".join(lines + _more(len(signs) - _MOST_LISTED_SIGNS, "signs in .diagnosis"))

    def _scores(self, curve: Curve) -> np.ndarray:
        """`[setting]`, lowest for the best."""
        return curve.mean[..., -1].ravel() * (1 if curve.metric in ERRORS else -1)

    def _curves(self, metric: str) -> np.ndarray:
        return self._gather(
            lambda block: block.curves.get(metric, np.nan * block.curves["sampled_return"])
        )

    def _used(self) -> list[Block]:
        return [self._blocks[number] for number in np.unique(self._places[..., 0])]

    def _gather(self, read: Callable[[Block], Any]) -> Any:
        """Lay out as `[*grid, ...]` the arrays `[setting, ...]` that `read` gives for a block."""
        numbers, rows = self._places.reshape(-1, 2).T
        blocks = np.unique(numbers, return_inverse=True)[1]

        def lay_out(*parts: np.ndarray) -> np.ndarray:
            first, rest = parts[blocks[0]], np.max([part.shape for part in parts], 0)[1:]
            if len(parts) == 1 and np.array_equal(rows, np.arange(len(first))):
                return first.reshape((*self.shape[:-1], *rest))
            padding = np.nan if first.dtype.kind == "f" else 0
            whole = np.full((len(rows), *rest), padding, first.dtype)
            for block, part in enumerate(parts):
                whole[blocks == block, *map(slice, part.shape[1:])] = part[rows[blocks == block]]
            return whole.reshape((*self.shape[:-1], *rest))

        return jax.tree.map(lay_out, *map(read, self._used()))


def _reference(block: Block, metric: str) -> np.ndarray:
    if metric in ERRORS:
        return np.full(len(block.optimum), np.nan)
    if block.predicts and "exact_value" in block.curves:
        return block.curves["exact_value"][:, 0, 0].astype(float)
    return block.optimum


def _more(count: int, what: str) -> list[str]:
    return [f"  ... and {count:,} more {what}"] * (count > 0)
