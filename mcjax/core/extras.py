"""Optional packages, imported on use."""

import importlib
from typing import Any


def import_extra(module: str, *, extra: str, needed_by: str) -> Any:
    """Import `module`, or raise an error that names the `extra` of mcjax that provides it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # A package that is there, but lacks something of its own, needs another remedy.
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{needed_by} needs {package}, which is not installed: install mcjax with its "
            f"{extra} extra.",
            name=package,
        ) from None
