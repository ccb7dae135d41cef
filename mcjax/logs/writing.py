"""Episodes as a table that `read_episodes` reads back."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
lazy import pandas as pd

from mcjax.core import Labels
from mcjax.core.atomic import replacing
from mcjax.core.checks import import_extra
from mcjax.core.episodes import Episodes, host_steps
from mcjax.logs.sources import connect


def to_frame(episodes: Episodes) -> pd.DataFrame:
    """A pandas data frame with a row for each step, under the episodes' labels.

    An unfinished episode has one more row for its last state, if that is known. A state of several
    parts takes the columns `state_0`, `state_1` and so on. Unrecorded tails are left out.
    """
    pandas = import_extra("pandas", extra="logs", needed_by="to_frame")
    steps, labels = host_steps(episodes, "to_frame"), episodes.labels or Labels()
    observed = ~steps.terminated & (steps.last_states >= 0)
    lengths, after = steps.lengths + observed, steps.lasts[observed] + 1
    ends = np.cumsum(lengths)
    terminated = np.zeros(ends[-1], bool)
    terminated[ends - 1] = steps.terminated
    states = np.insert(steps.states, after, steps.last_states[observed])
    actions = np.insert(steps.actions, after, -1)
    columns = {
        "episode": np.repeat(np.arange(len(lengths)), lengths),
        "step": np.arange(ends[-1]) - np.repeat(ends - lengths, lengths),
        **label_columns(pandas, "state", states, labels.states),
        **label_columns(pandas, "action", actions, labels.actions),
        "reward": np.insert(steps.rewards, after, np.nan),
    }
    if steps.has_probs:
        columns["behavior_prob"] = np.insert(steps.behavior_probs, after, np.nan)
    return pandas.DataFrame({**columns, "terminated": terminated}, copy=False)


def label_columns(
    pandas: ModuleType, role: str, numbers: np.ndarray, labels: Sequence[Hashable] | None
) -> dict[str, object]:
    """The labels of `numbers` as columns, blank for -1."""
    if labels is None:
        blank = numbers < 0
        return {role: pandas.arrays.IntegerArray(numbers, blank) if blank.any() else numbers}
    parts: dict[str, Sequence[Hashable]] = {role: labels}
    sizes = {len(label) if isinstance(label, tuple) else 0 for label in labels}
    if role == "state" and len(sizes) == 1 and min(sizes) > 1:
        parts = {f"state_{k}": part for k, part in enumerate(zip(*labels, strict=True))}

    def column(part: Sequence[Any]) -> object:
        whole = all(isinstance(label, int) and abs(label) < 2**63 for label in part)
        values = pandas.array([*map(int, part)] if whole else [*map(str, part)])
        return values.take(numbers, allow_fill=True)

    return {name: column(part) for name, part in parts.items()}


def write_episodes(episodes: Episodes, path: str | os.PathLike[str]) -> None:
    """Write `to_frame(episodes)` to a file whose name ends in `.csv`, `.csv.gz` or `.parquet`.

    The file is replaced in one step, so a write that fails leaves the old one as it was.
    """
    target = Path(path).expanduser().absolute()
    parquet = target.name.lower().endswith(".parquet")
    if not (parquet or target.name.lower().endswith(".csv") or target.name.endswith(".csv.gz")):
        raise ValueError(f"{path} must end in .csv, .csv.gz or .parquet.")
    duckdb = import_extra("duckdb", extra="logs", needed_by="write_episodes")
    with connect("write_episodes") as connection, replacing(target) as partial:
        table = connection.from_df(to_frame(episodes))
        # DuckDB's own temporary file would overwrite a neighbour whose name begins with tmp_.
        try:
            if parquet:
                table.write_parquet(str(partial), use_tmp_file=False)
            else:
                compression = "gzip" if target.name.endswith(".gz") else "none"
                table.write_csv(str(partial), compression=compression, use_tmp_file=False)
        except duckdb.IOException as error:
            raise OSError(str(error)) from None
