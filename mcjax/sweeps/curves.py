"""Learning curves: where their points lie, what is measured there, and the band over seeds."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
lazy from scipy import special

from mcjax.backend import placement
from mcjax.core import checks
from mcjax.envs import MDP, Env
from mcjax.exact import dense
from mcjax.exact.evaluation import evaluate_chain
from mcjax.exact.model import model_of
from mcjax.exact.solvers import solve

ERRORS = ("rms_error", "start_squared_error")
EXACT_METRICS = ("exact_value", "start_estimate", *ERRORS)
METRICS = ("sampled_return", *EXACT_METRICS)
MAX_POINTS = 10_000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Curve:
    """One metric of a sweep over episodes.

    Attributes:
        metric: its name.
        episodes: `[point]`.
        runs: `[*grid, seed, point]`.
        mean: `[*grid, point]`, over the seeds that have a value there.
        low: `[*grid, point]`, the lower end of the mean's confidence band; NaN with one seed.
        high: its upper end.
        reference: `[*grid]`, the exact value that the curve should approach; NaN if none is known.
    """

    metric: str
    episodes: np.ndarray
    runs: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    reference: np.ndarray

    def __repr__(self) -> str:
        return f"Curve({self.metric}, runs of shape {self.runs.shape})"


def mean_and_band(runs: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean of `runs` `[..., seed, point]` over seeds, and Student's interval for it."""
    if not 0 < level < 1:
        raise ValueError(f"level is {level}: give a number between 0 and 1, such as 0.95.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # too few seeds give NaN, as they should
        count, mean = (~np.isnan(runs)).sum(-2), np.nanmean(runs, -2, float)
        stderr = np.nanstd(runs, -2, float, ddof=1) / np.sqrt(count)
        margin = special.stdtrit(count - 1, (1 + level) / 2) * stderr
        return mean, mean - margin, mean + margin


def affordable_points(envs: Iterable[Env], num_episodes: int) -> int:
    """20, or fewer where solving large tables at each would take longer than the runs."""
    largest = max((np.size(env.probs) for env in envs if isinstance(env, MDP)), default=1)
    return min(max(2000 * num_episodes // largest, 2), 20)


def choose_points(points: Any, spacing: str, num_episodes: int) -> np.ndarray:
    """The counts of episodes `[point]` at which runs are measured. The last is `num_episodes`."""
    checks.check_choice("spacing", spacing, ("log", "even"))
    if np.ndim(points) == 0:
        count = checks.check_count("points", points, most=MAX_POINTS)
        if spacing == "log":
            counts = np.geomspace(num_episodes, max(num_episodes / 1000, 1), count)[1:]
        else:
            counts = np.linspace(0, num_episodes, count + 1)[1:-1]
        chosen = np.maximum(np.round(counts), 1).astype(np.int64).tolist()
    else:
        checks.check_count("The number of points", len(points), least=0, most=MAX_POINTS)
        chosen = [checks.check_count("A point", point, most=num_episodes) for point in points]
    return np.unique([*chosen, num_episodes])


class Judge:
    """Measures the policies and estimates of runs on one task against its tables."""

    def __init__(self, env: MDP) -> None:
        self._env, self._model = env, model_of(env)
        self._live, self._starts = env.live_states, np.flatnonzero(env.start_probs)
        self._start_probs = np.asarray(env.start_probs, float)[self._starts]
        self._latest: dict[bytes, np.ndarray] = {}

    def optimum(self) -> float:
        try:
            return solve(self._env).start_value
        except ValueError:  # at discount 1 there may be none
            return np.nan

    def measure(self, policies: np.ndarray, v: np.ndarray) -> dict[str, np.ndarray]:
        """The `EXACT_METRICS` `[run]` of `policies` `[run, S, A]` and estimates `v` `[run, S]`."""
        exact, v = self._values(policies), np.nan_to_num(v.astype(float))
        with np.errstate(invalid="ignore"):
            value, estimate = ((x[:, self._starts] * self._start_probs).sum(1) for x in (exact, v))
            error = np.sqrt(((v - exact)[:, self._live] ** 2).mean(1))
        metrics = value, estimate, error, (estimate - value) ** 2
        return dict(zip(EXACT_METRICS, metrics, strict=True))

    def _values(self, policies: np.ndarray) -> np.ndarray:
        """`[run, S]`. Only the policies that are new are solved for."""
        if not placement.on_cpu():  # where each new count of policies would compile again
            return self._solve(policies)
        names, latest = [policy.tobytes() for policy in policies], self._latest
        known = {name: latest[name] for name in names if name in latest}
        if new := {name: run for run, name in enumerate(names) if name not in known}:
            known |= zip(new, self._solve(policies[list(new.values())]), strict=True)
        self._latest = known
        return np.array([known[name] for name in names])

    def _solve(self, policies: np.ndarray) -> np.ndarray:
        """All at once, since a call has a fixed cost."""
        probs, discount = policies.astype(float), float(self._env.discount)
        probs /= probs.sum(-1, keepdims=True)
        if dense.suits(self._model, discount):
            return dense.values_of(self._model, probs, discount)
        v, _, too_long, _ = evaluate_chain(self._model.under(probs), discount)
        return np.where(too_long, np.nan, v).reshape(len(probs), -1)
