"""Signs that a run is not learning, each with what to change. A healthy run has none."""

from mcjax.algorithms.base import MonteCarlo
from mcjax.training.result import Result
from mcjax.training.rounds import Job


def diagnose(job: Job, result: Result) -> tuple[str, ...]:
    if not isinstance(job.algorithm, MonteCarlo):
        return ()
    return tuple(job.algorithm.diagnose(result.state))
