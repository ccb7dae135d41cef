"""Keeping a checkpoint to one call at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from mcjax.core.atomic import hidden_beside


@contextlib.contextmanager
def locked(path: Path | None) -> Iterator[None]:
    """Hold `path`, or refuse if another call does. The system frees the lock of a dead process."""
    if path is None:
        yield
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    lock_file = hidden_beside(target, "mcjax-lock")
    try:
        held = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"{path} is in use by another call of train or sweep. It was left as it is: wait for "
            "that call to end, or give another checkpoint path."
        ) from None
    with held:
        try:
            yield
        finally:
            # Removed while it is held, so that it is nobody else's. Windows removes it on release.
            with contextlib.suppress(OSError):
                lock_file.unlink()
