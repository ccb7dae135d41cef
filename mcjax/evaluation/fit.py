"""`fit`: run an algorithm on logged episodes."""

import time
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.algorithms.mc_basic import MCBasic, unfinished_iteration
from mcjax.algorithms.off_policy_control import OffPolicyControl
from mcjax.algorithms.off_policy_prediction import OffPolicyPrediction
from mcjax.algorithms.prediction import Prediction
from mcjax.algorithms.protocol import Algorithm
from mcjax.backend.placement import on_host
from mcjax.core import Labels, Steps, checks, replace, static, struct, unguarded
from mcjax.core.checks import import_extra
from mcjax.core.episodes import Episodes, host_steps, pack, part_of
from mcjax.core.policies import uniform_policy
from mcjax.diagnosis import uneven_weights
from mcjax.envs import Env
from mcjax.evaluation.passes import BuiltIn, Greedy, completes_cuts, make_passes
from mcjax.evaluation.planning import Planning, plan
from mcjax.evaluation.verdict import Coverage
from mcjax.logs.policies import align_with_log, place_of
from mcjax.logs.space import ESTIMATED, Space, check_pairs, with_behavior
from mcjax.logs.writing import label_columns
from mcjax.results import Estimates, History
from mcjax.results.result import Result


@struct
class Fit(Result):
    """A `Result` whose tables `[S, A]` have rows and columns that stand for `labels`."""

    labels: Labels = static(Labels())
    # Which episodes of which log the policy was learned from, for `evaluate` to check.
    log_digest: str = ""
    log_episodes: Any = None

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each pair. It also serves as a policy table."""
        pandas = import_extra("pandas", extra="logs", needed_by="to_frame")
        states, actions = np.indices(self.q.shape).reshape(2, -1)
        names = self.labels.actions and [*map(self.labels.action, range(self.q.shape[1]))]
        columns = {
            **label_columns(pandas, "state", states, self.labels.states),
            **label_columns(pandas, "action", actions, names),
            "probability": np.ravel(self.policy),
            **{name: np.ravel(getattr(self, name)) for name in ("q", "q_stderr", "visits")},
            **{name: np.asarray(getattr(self, name))[states] for name in ("v", "v_stderr")},
        }
        return pandas.DataFrame(columns)


@struct
class _Sizes(Env):
    """All that `init` may know of the task behind a log. It cannot be run."""

    num_states: int
    num_actions: int
    discount: float = 1.0
    action_mask: Any = None
    terminal_states: Any = None
    max_steps = 1
    _can_idle = False

    def reset(self, key: Array) -> Array:
        return jnp.int32(0)

    def reset_to(self, key: Array, index: Array) -> Array:
        return index


@unguarded
@on_host
def fit(
    episodes: Episodes,
    algorithm: Algorithm | Planning,
    *,
    discount: float = 1.0,
    action_mask: Any = None,
    estimate_behavior: bool = False,
    max_passes: int = 100,
) -> Fit:
    """Learn V, Q or a better policy from logged episodes, by the algorithm's own update.

    `Prediction` needs the policy that made the log. `OffPolicyPrediction` weighs by the logged
    probabilities, and by its `behavior` only if there are none. `OffPolicyControl` evaluates and
    improves its policy until that is stable. Other control makes one step of improvement on the
    logging policy. Each pass starts from empty tables, so no episode counts twice.

    After an unfinished episode comes the estimate for its last state. Where the log lacks that
    state, `fit` raises an error unless the algorithm has `at_cut="keep"`.

    Args:
        episodes: as for `evaluate`.
        algorithm: `Planning()`, a built-in algorithm, or your own, which gets one update.
        discount: in [0, 1].
        action_mask: booleans `[S, A]`. It also gives the sizes, if the log does not reach them.
        estimate_behavior: use each state's logged action frequencies as the probabilities.
        max_passes: over the episodes.
    """
    began, steps = time.perf_counter(), host_steps(episodes, "fit")
    if not isinstance(algorithm, Algorithm | Planning):
        raise TypeError(
            "algorithm must be mcjax.Planning(), or an instance of Algorithm such as "
            f"mcjax.OffPolicyControl(); got {algorithm!r}."
        )
    checks.check_fraction("discount", discount)
    max_passes = checks.check_count("max_passes", max_passes)
    policies = {
        name: align_with_log(policy, episodes, steps)[0]
        for name in ("policy", "target", "behavior_policy", "initial_policy")
        if isinstance(algorithm, BuiltIn) and (policy := getattr(algorithm, name, None)) is not None
    }
    task, labels = _task(episodes, steps, list(policies.values()), float(discount), action_mask)
    if isinstance(algorithm, Planning):
        if estimate_behavior:
            raise ValueError("Planning has no use for estimate_behavior.")
        state, (found, doubts) = None, plan(algorithm, steps, task)
    else:
        algorithm = replace(algorithm, **{name: _padded(p, task) for name, p in policies.items()})
        state, found, doubts = _learn(
            episodes, steps, algorithm, task, estimate_behavior, max_passes
        )
    count, num_steps, num_cut = len(steps.lengths), len(steps.states), (~steps.terminated).sum()
    gain = (task.discount ** np.arange(steps.lengths.max()))[steps.times] @ steps.rewards
    # Prediction's policy was given, so it has taken nothing from these episodes.
    predicts = isinstance(algorithm, Algorithm) and algorithm.traits.predicts
    log_digest, log_episodes = ("", None) if predicts else part_of(episodes, steps)
    means = count, gain / count, num_steps / count, num_cut / count
    shape, visits = (task.num_states, task.num_actions), found.counted_visits
    return Fit(
        **found.reported(task, task.terminal_states, num_steps / count),
        policy=jnp.asarray(found.policy),
        visits=np.zeros(shape, np.int64) if visits is None else visits.exact(),
        num_episodes=np.int64(count),
        num_steps=np.int64(num_steps),
        num_cut=num_cut,
        history=History(*np.array(means, float)[:, None]),
        state=state,
        fault=jnp.bool(False),
        title=f"{type(algorithm).__name__} on logged episodes",
        seconds=time.perf_counter() - began,
        diagnosis=tuple(doubts),
        labels=labels,
        log_digest=log_digest,
        log_episodes=log_episodes,
    )


def _learn(
    episodes: Episodes,
    steps: Steps,
    algorithm: Algorithm,
    task: _Sizes,
    estimate_behavior: bool,
    max_passes: int,
) -> tuple[Any, Estimates, list[str]]:
    state = algorithm.init(task)
    steps = _with_probs(steps, algorithm, state, estimate_behavior)
    doubts = [ESTIMATED] * estimate_behavior + _doubts(episodes, steps, algorithm, state)
    doubts += _check_unfinished(steps, algorithm, task)
    packed = replace(pack(steps), discount=jnp.asarray(task.discount))
    state, found, unsettled = make_passes(packed, steps, algorithm, task, max_passes)
    doubts += unsettled
    if isinstance(algorithm, OffPolicyPrediction):
        doubts += uneven_weights(state.v.weighted, algorithm.estimator, state.discount)
    elif isinstance(algorithm, MCBasic):
        doubts += unfinished_iteration(state)
    if np.isinf(np.asarray(found.main_table)).any():
        raise ValueError("The estimates overflow: use a weighted estimator, or smaller rewards.")
    return state, found, doubts


def _padded(policy: np.ndarray, task: _Sizes) -> np.ndarray:
    """At the task's sizes, and uniform in the states that it left out."""
    legal = task.legal_actions
    policy = np.pad(policy, [(0, extra) for extra in np.subtract(legal.shape, policy.shape)])
    return np.where(policy.any(-1, keepdims=True), policy, np.asarray(uniform_policy(legal)))


def _task(
    episodes: Episodes, steps: Steps, policies: list[np.ndarray], discount: float, action_mask: Any
) -> tuple[_Sizes, Labels]:
    labels, *shape = Space.of(steps, episodes.labels)
    for policy in policies:
        shape = [*map(max, shape, policy.shape, strict=False)]
    if action_mask is not None:
        action_mask = checks.as_array("action_mask", action_mask).astype(bool)
        if action_mask.ndim != 2 or (np.array(action_mask.shape) < shape).any():
            checks.check_shape("action_mask", action_mask, tuple(shape), "[states, actions]")
        check_pairs(*(shape := list(action_mask.shape)))
        if not (legal := action_mask[steps.states, steps.actions]).all():
            place = place_of(episodes, steps, int(legal.argmin()), "action")
            raise ValueError(f"{place} is an action that action_mask rules out.")
    terminal = np.zeros(shape[0], bool)
    terminal[steps.last_states[steps.terminated & (steps.last_states >= 0)]] = True
    terminal[steps.states] = False
    return _Sizes(shape[0], shape[1], discount, action_mask, terminal), labels


def _with_probs(steps: Steps, algorithm: Algorithm, state: Any, estimate: bool) -> Steps:
    off_policy = isinstance(algorithm, OffPolicyPrediction | OffPolicyControl)
    given = getattr(algorithm, "behavior_policy", None) is not None
    if off_policy and given and not (estimate or steps.has_probs):
        probs = np.asarray(state.behavior)[steps.states, steps.actions]
        if not probs.all():
            raise ValueError("The log has an action that the algorithm's behavior never takes.")
        return steps._replace(behavior_probs=probs)
    if estimate and isinstance(algorithm, BuiltIn) and not off_policy:
        raise ValueError(f"{type(algorithm).__name__} has no use for estimate_behavior.")
    return with_behavior(steps, estimate) if off_policy or estimate else steps


def _doubts(episodes: Episodes, steps: Steps, algorithm: Algorithm, state: Any) -> list[str]:
    """Where the log is not what the algorithm would have sampled for itself."""
    if isinstance(algorithm, Prediction):
        probs = np.asarray(state.policy)[steps.states, steps.actions]
        # Logged probabilities may be rounded.
        if (other := (probs == 0) | (np.abs(probs - steps.behavior_probs) > 0.01)).any():
            step = int(other.argmax())
            raise ValueError(
                f"{place_of(episodes, steps, step, 'action')} did not come from this policy, which "
                f"gives it probability {probs[step]:.3g}: use OffPolicyPrediction."
            )
    elif isinstance(algorithm, OffPolicyPrediction):
        coverage = Coverage(steps, np.asarray(state.policy), episodes.labels or Labels())
        if coverage.unsupported.any():
            worst = coverage.describe_worst()
            return [f"The values leave out actions that were never logged, above all {worst}."]
    elif isinstance(algorithm, Greedy) and not isinstance(algorithm, OffPolicyControl):
        return [
            "q is the logging policy's, so the policy is one step of improvement on it. "
            "OffPolicyControl goes further."
        ]
    return []


def _check_unfinished(steps: Steps, algorithm: Algorithm, task: _Sizes) -> list[str]:
    if steps.terminated.all():
        return []
    cut, remedy = ~steps.terminated, "give the algorithm at_cut='keep' to count them as ended."
    subject = f"{cut.sum():,} of the {len(cut):,} episodes are unfinished"
    if not completes_cuts(algorithm):
        return [f"{subject}, and their returns lack the rewards that would have followed."]
    if (steps.last_states[cut] < 0).any():
        raise ValueError(
            f"{subject}, and the log does not say in which state, so their returns are not known. "
            f"End each with a row that has only its last state, or {remedy}"
        )
    if isinstance(algorithm, Greedy) and task.discount == 1:
        raise ValueError(
            f"{subject}, which control can make up for "
            f"only with a discount below 1: give one, or {remedy}"
        )
    unknown = np.isin(steps.last_states[cut], steps.states, invert=True).sum()
    return [
        f"{subject}. The estimate for its last state completes each, which the standard errors "
        "do not allow for."
        + (f" {unknown:,} stop where the log never acts, which counts as 0." if unknown else "")
    ]
