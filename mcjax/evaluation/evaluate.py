"""`evaluate`: what a policy would earn, from the episodes of another."""

from mcjax.backend.placement import on_host
from mcjax.core import unguarded
from mcjax.core.episodes import Episodes
from mcjax.evaluation.assessor import Assessor
from mcjax.evaluation.report import Report


@unguarded
@on_host
def evaluate(
    episodes: Episodes,
    policy: object,
    *,
    discount: float = 1.0,
    estimator: str | None = None,
    confidence: float = 0.95,
    return_range: tuple[float, float] | None = None,
    estimate_behavior: bool = False,
    num_resamples: int = 2000,
    seed: int = 0,
) -> Report:
    """Estimate the expected discounted return of `policy`, and say whether to rely on it.

    It assumes that episodes are independent. Importance sampling assumes that each action was drawn
    with its logged probability, and the model that the states are Markov. It runs on the host, and
    reads only the recorded steps.

    Args:
        episodes: from `read_episodes`, `collect`, `rollout` or `Episodes.from_arrays`.
        policy: probabilities `[S, A]`, a `Fit`, or anything else that `read_policy` takes.
        discount: in [0, 1].
        estimator: which one gives the value, the gain and the verdict. By default `"weighted"` if
            rewards come only with last steps, and else `"weighted_per_decision"`. `"model"` suits
            long episodes, and needs no behaviour probabilities.
        confidence: of the intervals and the bound.
        return_range: the least and the greatest discounted return that the task allows, known
            without looking at the log. With it, the report has a finite-sample bound.
        estimate_behavior: use each state's logged action frequencies as the probabilities.
        num_resamples: of the bootstrap.
        seed: of the bootstrap and of the split for cross-fitting.
    """
    options = discount, estimator, confidence, return_range, estimate_behavior, num_resamples, seed
    return Assessor(episodes, "evaluate", *options).assess(policy)[0]
