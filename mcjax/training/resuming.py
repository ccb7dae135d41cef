"""The checkpoint of one run."""

from collections.abc import Callable

import jax

from mcjax.core.pytree import from_host
from mcjax.storage.checkpoint import Checkpoint, by_name
from mcjax.storage.files import PathLike, check_savable, file_at
from mcjax.storage.identity import describe, describe_env
from mcjax.training.result import Result
from mcjax.training.rounds import Job, Run


def describe_job(job: Job, env_lines: dict[str, str] | None = None) -> dict[str, str]:
    """All that decides a run's outcome, but for its key and its budget."""
    lines = env_lines or describe_env(job.env)
    for name in ("algorithm", "stop", "batch_size"):
        lines = lines | describe(name, getattr(job, name))
    return lines | describe("jax_enable_x64", jax.config.read("jax_enable_x64"))


class Keeper:
    """Holds the latest `run` that a longer one would pass through, and saves it if given a path."""

    def __init__(
        self, path: PathLike | None, job: Job, blank: Run, summarize: Callable[[Run], Result]
    ) -> None:
        self.run, self._summarize, self._checkpoint = blank, summarize, None
        if path is None:
            return
        check_savable(blank.state)
        identity = {"the call": "train", **describe_job(job), **describe("key", job.seed)}
        self._checkpoint = Checkpoint(file_at("checkpoint", path), identity)
        if found := self._checkpoint.read():
            result, resume = found
            if result.num_episodes > job.budget.exact():
                raise self._checkpoint.refusal(
                    f"already holds {result.num_episodes:,} episodes, more than num_episodes"
                )
            self.run = from_host(self._checkpoint.rebuild(blank, resume), blank)
        self._checkpoint.prepare()

    def keep(self, run: Run) -> None:
        self.run = run
        if self._checkpoint and self._checkpoint.due:
            self.finish(run)

    def finish(self, run: Run) -> Result:
        """The result of `run`, saved. A run that went wrong raises its error, and saves nothing."""
        result = self._summarize(run)
        if self._checkpoint:
            self._checkpoint.write(result, by_name(self.run))
        return result
