"""The host loop of `train` and `sweep`: progress, checkpoints and Ctrl-C."""

import contextlib
import sys
import warnings
from collections.abc import Generator
from typing import Any, Protocol

from mcjax.storage.checkpoint import Checkpoint, Interrupted

# Short runs, and the compilation that begins every run, show no bar unless asked to.
_BAR_DELAY_SECONDS = 2.0


class Work[T](Protocol):
    """A run or a sweep."""

    def progress(self) -> tuple[int, int]:
        """The episodes done so far, and in all."""

    def slices(self) -> Generator[int]:
        """Do the work, and yield the count of episodes done several times a second."""

    def has_result(self) -> bool:
        """Whether there is anything to hand over, if the work is cut short."""

    def result(self) -> T: ...

    def resume_data(self) -> object: ...


def supervise[T](work: Work[T], checkpoint: Checkpoint | None, progress: bool | None) -> T:
    """Finish `work`. However it ends, what was done is saved, and goes with the error."""
    has_news = False

    def saved() -> T:
        result = work.result()
        if checkpoint and has_news:
            checkpoint.write(result, work.resume_data())
        return result

    try:
        with _bar(*work.progress(), progress) as bar, contextlib.closing(work.slices()) as slices:
            for episodes in slices:
                has_news = True
                bar.update(episodes - bar.n)
                if checkpoint and checkpoint.due:
                    saved()
        return saved()
    except (KeyboardInterrupt, Exception) as error:
        if hasattr(error, "result") or not work.has_result():  # a failed write is not tried again
            raise
        if isinstance(error, KeyboardInterrupt):
            raise Interrupted(saved()) from None
        error.result = saved()  # type: ignore[attr-defined]
        raise


def _bar(done: int, total: int, progress: bool | None) -> Any:
    """With `progress=None`, it appears on long runs in terminals and notebooks."""
    with warnings.catch_warnings():
        # In a notebook without widgets tqdm warns, and then draws a perfectly good text bar.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=total,
        initial=done,
        unit=" episodes",
        unit_scale=True,
        leave=bool(progress),
        delay=0 if progress else _BAR_DELAY_SECONDS,
        disable=not (watched if progress is None else progress),
    )
