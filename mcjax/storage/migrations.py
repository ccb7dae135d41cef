"""Bringing a file of an older format up to today's, one version at a time."""

from typing import NamedTuple

import numpy as np

from mcjax.storage.trees import Node


class _Change(NamedTuple):
    """What a version changed."""

    added_fields: dict[str, dict[str, Node]]  # by class, with the value for older files
    added_arrays: tuple[str, ...]  # parts of the names of arrays that start blank in a resumed run
    renamed_arrays: dict[str, str]


_CHANGES = {
    2: _Change(
        added_fields={
            "mcjax.ControlState": {"cuts": None, "news_age": None, "reached": None},
            "mcjax.Iteration": {"cuts": None, "last_gain": None},
        },
        added_arrays=("cuts", "news_age", "reached", "last_gain"),
        renamed_arrays={},
    ),
    3: _Change(
        added_fields={
            "mcjax.History": {"metrics": {"keys": [], "values": []}},
            "mcjax.Fit": {"log_digest": "", "log_episodes": None},
        },
        added_arrays=("metrics",),
        renamed_arrays={"part_size": "largest_batch", "run.part_size": "run.largest_batch"},
    ),
}


def upgraded(node: Node, version: int) -> Node:
    """A JSON `node` of a file of that `version`, as today's format would have it."""
    if isinstance(node, list):
        return [upgraded(item, version) for item in node]
    if not isinstance(node, dict):
        return node
    parts = {name: upgraded(part, version) for name, part in node.items()}
    if isinstance(name := parts.get("class"), str) and isinstance(fields := parts["fields"], dict):
        for change in _since(version):
            fields |= change.added_fields.get(name, {})
    return parts


def upgraded_arrays(
    saved: dict[str, np.ndarray], version: int, blank: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The arrays that resume a run, with those that their `version` lacked taken from `blank`."""
    for change in _since(version):
        saved = {change.renamed_arrays.get(name, name): array for name, array in saved.items()}
        added = set(change.added_arrays)
        saved = {name: blank[name] for name in blank if added & set(name.split("."))} | saved
    return saved


def _since(version: int) -> list[_Change]:
    return [change for number, change in _CHANGES.items() if number > version]
