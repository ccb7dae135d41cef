"""A file that long work is saved to as it goes, and resumed from."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

from mcjax.core import atomic
from mcjax.core.atomic import hidden_beside
from mcjax.core.pytree import to_host
from mcjax.storage import files
from mcjax.storage.migrations import upgraded_arrays

# The time between saves, and the largest share of the time that they may take.
INTERVAL_SECONDS = 5.0
LARGEST_SHARE = 1 / 20


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `train` or `sweep`. `result` is the `Result` or `Sweep` of the work so far."""

    def __init__(self, result: Any) -> None:
        super().__init__("The work so far is this exception's .result.")
        self.result = result


class Saved(NamedTuple):
    result: Any  # a `Result` or a `Sweep`
    resume: Any  # arrays by name, or for a sweep a list of those
    version: int


class Checkpoint:
    """`identity` names everything that decides the work's outcome, but for its length."""

    def __init__(self, path: Path, identity: dict[str, str]) -> None:
        self.path, self.identity = path, identity
        self._next = time.monotonic() + INTERVAL_SECONDS

    def read(self, path: Path | None = None) -> Saved | None:
        """None if there is no file yet."""
        if not (path := path or self.path).exists():
            return None
        found = files.read_file(path, "result", "identity", "resume")
        if "resume" not in found:
            raise self.refusal("is a saved result, not a checkpoint", path)
        # A name that only one side has goes with a difference in the name above it.
        for name, ours in self.identity.items():
            if (theirs := found["identity"].get(name, ours)) != ours:
                reason = f"is the checkpoint of other work: {name} is {theirs} there, {ours} here"
                raise self.refusal(reason, path)
        return Saved(found["result"], found["resume"], found["version"])

    def refusal(self, reason: str, path: Path | None = None) -> ValueError:
        return ValueError(
            f"{path or self.path} {reason}. It was left as it is: give another checkpoint path to "
            "start afresh."
        )

    def prepare(self) -> None:
        """Find out now, and not after the first stretch of work, if the file cannot be written."""
        path = self.path.resolve()
        with atomic.partial_file(path):
            atomic.remove_partial_files(path)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def write(self, result: Any, resume: Any) -> None:
        """If it fails, the `OSError` carries `result`, so that no work is lost."""
        began = time.monotonic()
        try:
            sections = {"result": result, "identity": self.identity, "resume": resume}
            files.write_file(self.path, sections)
        except OSError as error:
            error.result = result  # type: ignore[attr-defined]
            raise
        now = time.monotonic()
        self._next = now + max(INTERVAL_SECONDS, (now - began) / LARGEST_SHARE)

    def rebuild[T](
        self, model: T, named: dict[str, np.ndarray], version: int, leading: int = 0
    ) -> T:
        """Undo `by_name`, for a tree like `model` but for the sizes of its `leading` axes."""
        expected = by_name(model)
        named = upgraded_arrays(named, version, expected)

        def layout(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
            return {name: (array.shape[leading:], array.dtype) for name, array in arrays.items()}

        if layout(named) != layout(expected):
            raise self.refusal("holds an algorithm's state of another shape")
        return jax.tree.unflatten(jax.tree.structure(model), [named[name] for name in expected])


def by_name(tree: Any) -> dict[str, np.ndarray]:
    """The leaves of `tree` on the host, by their paths."""
    leaves = jax.tree.leaves_with_path(to_host(tree))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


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
