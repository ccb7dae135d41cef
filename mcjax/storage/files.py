"""`save` and `load`: one `.npz` file, versioned, and renamed into place."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from mcjax.core import unguarded
from mcjax.core.atomic import replacing
from mcjax.storage.migrations import upgraded
from mcjax.storage.schema import VERSION
from mcjax.storage.trees import decode, encode

PathLike = str | os.PathLike[str]


class Savable:
    """What `save` takes and `load` gives: a `Result` or a `Sweep`."""


def save(result: Savable, path: PathLike) -> None:
    """Write a `Result` or a `Sweep` to the file `path`, making its folder if need be.

    The file is replaced in one step, so a write that fails leaves the old one as it was.
    """
    if isinstance(path, Savable) and isinstance(result, str | os.PathLike):
        result, path = path, result  # the order of `numpy.save`
    if not isinstance(result, Savable):
        raise TypeError(f"save takes a Result or a Sweep, got {type(result).__name__}.")
    if file_at("path", path) != as_path("path", path):
        raise IsADirectoryError(f"{path} is a folder: give the path of a file, such as run.npz.")
    if (path := as_path("path", path)).is_file() and _is_checkpoint(path):
        raise ValueError(
            f"{path} is a checkpoint, and could not be resumed after this. It was left as it is: "
            "save to another path. load opens checkpoints too."
        )
    write_file(path, {"result": result})


@unguarded
def load(path: PathLike) -> Any:
    """The `Result` or `Sweep` that `save` wrote, or that a checkpoint has reached.

    Loading runs no code. A class of your own in `.state` comes back as itself if it is a `struct`
    that has been defined, and otherwise as a dict of its fields.
    """
    return read_file(file_at("path", path), "result")["result"]


def as_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"{name} must be the path of a file, got {path!r}.")
    return Path(path).expanduser()


def file_at(name: str, given: Any) -> Path:
    """A folder stands for the checkpoint inside it."""
    path = as_path(name, given)
    is_folder = path.is_dir() or os.fspath(given).endswith(("/", os.sep))
    return path / "checkpoint.npz" if is_folder else path


def _is_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.startswith("resume.") for name in archive.namelist())
    except OSError, zipfile.BadZipFile:
        return False


def check_savable(state: Any) -> None:
    """Find out before the work, and not after it, if an algorithm's `state` cannot be saved."""
    encode(state, "result.state", {})


def write_file(path: Path, sections: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    contents = {name: encode(value, name, arrays) for name, value in sections.items()}
    text = json.dumps({"format": "mcjax", "version": VERSION, **contents})
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial, open(partial, "wb") as file:
        np.savez(file, contents=np.frombuffer(text.encode(), np.uint8), **arrays)


def read_file(path: Path, *names: str) -> dict[str, Any]:
    """The sections with these `names` that the file has. It always has a result and a version."""
    with open(path, "rb") as file:
        try:
            # NumPy alone would not notice damage that makes an array shorter.
            if (damaged := zipfile.ZipFile(file).testzip()) is not None:
                raise ValueError(f"{damaged} fails its checksum")
            file.seek(0)
            arrays = np.load(file, allow_pickle=False)
            contents = json.loads(arrays["contents"].tobytes())
            if contents["format"] != "mcjax":
                raise ValueError("it has another format")
            if (version := contents["version"]) <= VERSION:
                found = {
                    name: decode(upgraded(contents[name], version), arrays)
                    for name in names
                    if name in contents
                }
                if not isinstance(found["result"], Savable):
                    raise ValueError("it holds no result")
                return found | {"version": version}
        except MemoryError:
            raise
        except Exception as error:  # zipfile, json and NumPy have a dozen kinds between them
            raise ValueError(
                f"{path} is damaged, or was not written by mcjax ({error}). It was left as it is."
            ) from None
    raise ValueError(
        f"{path} has format version {version}, newer than the {VERSION} that this mcjax "
        "reads: upgrade mcjax. The file was left as it is."
    )
