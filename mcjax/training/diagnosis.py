"""Signs that a run is not learning, each with what to change. A healthy run has none."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mcjax.algorithms.base import MonteCarlo
from mcjax.algorithms.greedy import Greedy
from mcjax.envs.base import Env
from mcjax.envs.mdp import MDP
from mcjax.training.audit import Audit
from mcjax.training.result import Result
from mcjax.training.rounds import BY_TERMINATING

# Shares below which a sign makes no practical difference.
_FEW, _MOST = 0.02, 0.5
_LEAST_USABLE = 0.25


def diagnose(env: Env, algorithm: object, result: Result, entered: Any) -> tuple[str, ...]:
    if not isinstance(algorithm, MonteCarlo) or not result.num_episodes or result.fault:
        return ()
    signs = (_cut_episodes, _unexplored, _no_reward, _unusable_steps)
    found = [line for sign in signs for line in sign(env, algorithm, result)]
    found += [*_terminal_starts(env, result, entered), *algorithm.diagnose(result.state)]
    # The signs above make Q itself unsound, and then an audit would blame the wrong cause.
    if isinstance(algorithm, Greedy) and not found:
        return tuple(Audit(env, algorithm, result).causes())
    return tuple(found)


def _cut_episodes(env: Env, algorithm: MonteCarlo, result: Result) -> Iterator[str]:
    # Control starts with a poor policy, so only the second half of the run counts.
    history, visits = result.history, result.visits.sum(-1)
    late = history.episodes > history.episodes[-1] / 2
    share = np.average(history.cut_share[late], weights=np.diff(history.episodes, prepend=0)[late])
    subject = f"{100 * share:.3g}% of the later episodes were cut at max_steps={env.max_steps:,}"
    if algorithm.at_cut == "keep":
        # A few cuts can be all the returns of a rarely visited state.
        if share > _FEW * min(visits[visits > 0].min(initial=2**62) / result.num_episodes, 1):
            remedy = "Raise max_steps, or use at_cut='continue'"
            if isinstance(algorithm, Greedy):
                remedy = "Use at_cut='bootstrap'"
                remedy = (
                    "Use the defaults in place of textbook()" if algorithm.sequential else remedy
                )
            yield f"{subject}, and their returns lack the rest. {remedy}."
    elif share > _MOST and isinstance(env, MDP) and not isinstance(algorithm, Greedy):
        # Nothing is biased, and in a task without an end every episode is cut.
        unseen = env.live_states & (visits == 0)
        if unseen.any() and getattr(algorithm, "visits", "initial") != "initial":
            yield (
                f"{subject}, and {unseen.sum():,} states were never recorded. Raise max_steps if "
                "episodes need longer to reach them."
            )


def _unexplored(env: Env, algorithm: MonteCarlo, result: Result) -> Iterator[str]:
    """What was never reached lies behind a pair that was seldom tried, so those are counted."""
    if not isinstance(algorithm, Greedy) or algorithm.diagnose(result.state):
        return
    exploring, unknown = result.state.starts is not None, result.visits < 2
    if not np.isnan(errors := np.asarray(result.q_stderr)[~unknown]).all():
        unknown[~unknown] = np.isnan(errors)
    reached = env.live_states & (exploring | result.visits.any(-1))
    unknown &= env.legal_actions & reached[:, None]
    visits, doubtful = result.visits.sum(-1), unknown.any(-1)
    # Only tables tell which state numbers can be reached.
    unseen = (env.live_states & ~reached).sum() if isinstance(env, MDP) else 0
    # A state with few of the warm starts was found late, so there may be more to find.
    warm_up = float(getattr(algorithm, "warm_up", None) or 0)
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


def _no_reward(env: Env, algorithm: MonteCarlo, result: Result) -> Iterator[str]:
    if not np.nan_to_num(result.q).any() and not result.history.mean_return.any():
        remedy = "epsilon, or use ExploringStarts" if isinstance(algorithm, Greedy) else "max_steps"
        if getattr(result.state, "starts", None) is not None:
            remedy = "max_steps"
        yield f"No reward was ever seen, so all values are 0. Raise num_episodes or {remedy}."


def _unusable_steps(env: Env, algorithm: MonteCarlo, result: Result) -> Iterator[str]:
    if (used := getattr(result.state, "steps_used", None)) is None:
        return
    used, length = (count / result.num_episodes for count in (used.exact(), result.num_steps))
    if used < _LEAST_USABLE * length:
        remedy = "Use a behavior nearer to greedy: a smaller epsilon"
        remedy += ", or the defaults in place of textbook()" if algorithm.sequential else ""
        yield (
            f"Off-policy control could use only the last {used:.3g} of {length:.3g} steps an "
            f"episode, those from the last action that was not greedy. {remedy}."
        )


def _terminal_starts(env: Env, result: Result, entered: Any) -> Iterator[str]:
    exploring = getattr(result.state, "starts", None) is not None
    if entered is None or not exploring or env.terminal_states is not None:
        return
    # If that is most states, the task just repeats its last state on ending.
    if 0 < (ends := (np.asarray(entered) == BY_TERMINATING) & env.live_states).mean() < _MOST:
        yield (
            f"Exploring starts began in {env.describe_state(int(ends.argmax()))}, which only "
            "terminating steps enter. If no episode acts there, list it in terminal_states."
        )
