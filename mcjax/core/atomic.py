"""Writing a file in one step, without touching any other."""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

# File systems allow 255 bytes, and a hidden name adds a few.
_LONGEST_NAME = 200


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a new, empty file to write, which then takes the place of `path`.

    A symbolic link is followed, and an old file's permissions are kept. If the writing fails,
    nothing changes.
    """
    target = path.resolve()
    try:
        if os.path.lexists(target) and not target.is_file():
            raise OSError("Not a regular file")
        with partial_file(target) as partial:
            yield partial
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            os.replace(partial, target)
    except OSError as error:
        reason = f"{error.strerror or error}; nothing was changed"
        raise OSError(error.errno, reason, str(target)) from None


@contextlib.contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """A new file beside `path`, under a name that nothing else has. It is removed at the end."""
    partial = hidden_beside(path, f"{secrets.randbits(64)}.partial")
    partial.touch(exist_ok=False)
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(path: Path) -> None:
    """Clear away what killed writers of `path` have left."""
    pattern = re.escape(hidden_beside(path, "").name) + r"\d+\.partial"
    for neighbor in path.parent.iterdir():
        if re.fullmatch(pattern, neighbor.name):
            neighbor.unlink(missing_ok=True)


def hidden_beside(path: Path, suffix: str) -> Path:
    raw = os.fsencode(path.name)
    name = path.name if len(raw) <= _LONGEST_NAME else hashlib.sha256(raw).hexdigest()
    return path.with_name(f".{name}.{suffix}")
