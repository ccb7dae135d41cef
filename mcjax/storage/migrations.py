"""What older formats lack. docs/saving.md lists the formats."""

from typing import Any

# Fields that format 2 added, by class. They are None in a result, and start blank in a resumed run.
_ADDED_IN_FORMAT_2 = {
    "mcjax.ControlState": ("cuts", "news_age", "reached"),
    "mcjax.Iteration": ("cuts", "last_gain"),
}


def upgraded(node: Any, version: int) -> Any:
    """A JSON `node` of a file of that format `version`, as today's format would have it."""
    if version > 1 or not isinstance(node, list | dict):
        return node
    if isinstance(node, list):
        return [upgraded(item, version) for item in node]
    node = {name: upgraded(part, version) for name, part in node.items()}
    if isinstance(name := node.get("class"), str) and name in _ADDED_IN_FORMAT_2:
        node["fields"] |= dict.fromkeys(_ADDED_IN_FORMAT_2[name])
    return node


def is_newer(path: str) -> bool:
    """Whether an older checkpoint may lack the array that has this dotted `path`."""
    added = {field for fields in _ADDED_IN_FORMAT_2.values() for field in fields}
    return not added.isdisjoint(path.split("."))
