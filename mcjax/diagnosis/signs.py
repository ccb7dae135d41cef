"""Signs that a run is not learning, each with what to change. A healthy run has none."""

from collections.abc import Iterator

import jax
import numpy as np
from jax.typing import ArrayLike

from mcjax.envs import MDP, Env
from mcjax.estimation import Table
from mcjax.results import Result
from mcjax.sampling.entering import BY_TERMINATING

# Shares below which a sign makes no practical difference.
_FEW, _MOST = 0.02, 0.5
_LEAST_USABLE = 0.25


def prediction_signs(env: Env, result: Result, at_cut: str, visits: str) -> list[str]:
    if at_cut == "keep":
        cuts = _cut_returns(env, result, "Raise max_steps, or use at_cut='continue'")
    else:
        cuts = _unrecorded_states(env, result, visits)
    return [*cuts, *_no_reward(result, "max_steps")]


def control_signs(
    env: Env,
    result: Result,
    at_cut: str,
    sequential: bool = False,
    warm_up: ArrayLike | None = None,
) -> list[str]:
    """For a `result` whose state is a `ControlState`."""
    remedy = "Use the defaults in place of textbook()" if sequential else "Use at_cut='bootstrap'"
    exploring = result.state.starts is not None
    return [
        *(_cut_returns(env, result, remedy) if at_cut == "keep" else ()),
        *_unexplored(env, result, exploring, float(np.asarray(warm_up or 0))),
        *_no_reward(result, "max_steps" if exploring else "epsilon, or use ExploringStarts"),
        *_unusable_steps(result, sequential),
    ]


def _late_cuts(env: Env, result: Result) -> tuple[float, str]:
    # Control starts with a poor policy, so only the second half of the run counts.
    history = result.history
    late = history.episodes > history.episodes[-1] / 2
    share = np.average(history.cut_share[late], weights=np.diff(history.episodes, prepend=0)[late])
    return (
        share,
        f"{100 * share:.3g}% of the later episodes were cut at max_steps={env.max_steps:,}",
    )


def _cut_returns(env: Env, result: Result, remedy: str) -> Iterator[str]:
    (share, subject), visits = _late_cuts(env, result), result.visits.sum(-1)
    # A few cuts can be all the returns of a rarely visited state.
    if share > _FEW * min(visits[visits > 0].min(initial=2**62) / result.num_episodes, 1):
        yield f"{subject}, and their returns lack the rest. {remedy}."


def _unrecorded_states(env: Env, result: Result, visits: str) -> Iterator[str]:
    """With tails nothing is biased, and in a task without an end every episode is cut."""
    share, subject = _late_cuts(env, result)
    unseen = env.live_states & ~result.visits.any(-1)
    if share > _MOST and isinstance(env, MDP) and unseen.any() and visits != "initial":
        yield (
            f"{subject}, and {unseen.sum():,} states were never recorded. Raise max_steps if "
            "episodes need longer to reach them."
        )


def _unexplored(env: Env, result: Result, exploring: bool, warm_up: float) -> Iterator[str]:
    """What was never reached lies behind a pair that was seldom tried, so those are counted."""
    unknown = result.visits < 2
    if not np.isnan(errors := np.asarray(result.q_stderr)[~unknown]).all():
        unknown[~unknown] = np.isnan(errors)
    reached = env.live_states & (exploring | result.visits.any(-1))
    unknown &= env.legal_actions & reached[:, None]
    visits, doubtful = result.visits.sum(-1), unknown.any(-1)
    # Only tables tell which state numbers can be reached.
    unseen = (env.live_states & ~reached).sum() if isinstance(env, MDP) else 0
    # A state with few of the warm starts was found late, so there may be more to find.
    late = reached & (visits < warm_up * result.num_episodes / max(reached.sum(), 1) / 4)
    if unseen + (doubtful | late).sum() <= _FEW * reached.sum():
        return
    signs = [f"{unseen:,} states were never reached"] if unseen else []
    if doubtful.any():
        state = int(np.argmax((visits + 1) * doubtful))
        action = env.describe_action(int(np.argmax(unknown[state])))
        signs.append(
            f"{unknown.sum():,} pairs, such as {action} in {env.describe_state(state)}, were never "
            "tried, or too seldom or too long ago to judge"
        )
    remedy = "Raise num_episodes"
    if not exploring and not warm_up:
        remedy = "Give the algorithm warm_up=0.5, which starts episodes from the states reached"
    found = ", and ".join(signs) or "new states were still being found late in the run"
    yield f"Exploration is incomplete: {found}. {remedy}."


def _no_reward(result: Result, remedy: str) -> Iterator[str]:
    if not np.nan_to_num(result.q).any() and not result.history.mean_return.any():
        yield f"No reward was ever seen, so all values are 0. Raise num_episodes or {remedy}."


def _unusable_steps(result: Result, sequential: bool) -> Iterator[str]:
    if (used := result.state.steps_used) is None:
        return
    used, length = (count / result.num_episodes for count in (used.exact(), result.num_steps))
    if used < _LEAST_USABLE * length:
        remedy = "Use a behavior nearer to greedy: a smaller epsilon"
        remedy += ", or the defaults in place of textbook()" if sequential else ""
        yield (
            f"Off-policy control could use only the last {used:.3g} of {length:.3g} steps an "
            f"episode, those from the last action that was not greedy. {remedy}."
        )


def terminal_starts(env: Env, entered: ArrayLike | None) -> list[str]:
    """For exploring starts, given how each state was `entered` `[S]`."""
    if entered is None or env.terminal_states is not None:
        return []
    # If that is most states, the task just repeats its last state on ending.
    if not 0 < (ends := (np.asarray(entered) == BY_TERMINATING) & env.live_states).mean() < _MOST:
        return []
    return [
        f"Exploring starts began in {env.describe_state(int(ends.argmax()))}, which only "
        "terminating steps enter. If no episode acts there, list it in terminal_states."
    ]


def uneven_weights(weighted: Table, estimator: str, discount: ArrayLike) -> list[str]:
    """For the table `[S]` of an importance-weighted mean."""
    table = jax.device_get(weighted)
    visits = table.visits.exact()
    with np.errstate(all="ignore"):
        effective = np.nan_to_num(table.weight / table.weight_square)
        mean_weight = table.weight * np.exp(table.log_scale.astype(float)) / visits
        # The mean weight should be 1. It shows missing heavy weights before the spread does.
        noise = mean_weight * np.sqrt(np.maximum(1 / effective - 1 / visits, 0))
        biased = np.abs(mean_weight - 1) > np.maximum(0.1, 3 * noise)
    uneven = (visits >= 100) & (biased | (effective < np.minimum(0.01 * visits, 200)))
    if visits[uneven].sum() <= 0.1 * visits.sum():
        return []
    worst = np.argmax(visits * uneven)
    aware = estimator in ("ordinary", "weighted") and np.asarray(discount) < 1
    return [
        f"The importance weights are too uneven to trust in {uneven.sum():,} states: the "
        f"{visits[worst]:,} visits to state {worst} are worth {effective[worst]:.3g} episodes, "
        f"with a mean weight of {mean_weight[worst]:.3g} in place of 1. Use a behavior closer "
        "to the target" + (", or estimator='weighted_discounting_aware'." if aware else ".")
    ]
