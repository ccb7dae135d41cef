"""Safe policy improvement in the log's model (Laroche, Trichelair and Tachet des Combes, 2019)."""

import dataclasses

import jax.numpy as jnp
import numpy as np
lazy from scipy import sparse

from mcjax.core import Count, Steps, checks, replace
from mcjax.envs import Env
from mcjax.evaluation.model import LogModel, next_states
from mcjax.exact.iteration import PolicyIteration
from mcjax.exact.model import Model
from mcjax.results import Estimates

USUAL_MIN_COUNT = 10

# A log with this many repeated pairs, none with a new outcome, is of a task without chance.
_CONVINCING_REPEATS = 300


@dataclasses.dataclass(frozen=True)
class Planning:
    """For `fit`: the best policy in the log's model, kept to the logger where data are thin.

    An action that a state has logged fewer than `min_count` times keeps its frequency there. The
    rest of the probability goes to the best of the other actions. In a state where the log never
    acts, the policy takes each legal action as often as the whole log does.

    Args:
        min_count: by default 10, or 1 if the log shows that a pair always has the same outcome.
    """

    min_count: int | None = None

    def __post_init__(self) -> None:
        if self.min_count is not None:
            checks.check_count("min_count", self.min_count)


def plan(planning: Planning, steps: Steps, task: Env) -> tuple[Estimates, list[str]]:
    """The policy with its values in the model, and what the user should know of it."""
    legal, discount = np.asarray(task.legal_actions), float(task.discount)
    model = LogModel.of(steps, legal.shape)
    min_count = planning.min_count or (USUAL_MIN_COUNT if _has_chance(steps, model) else 1)
    trusted = model.visits >= min_count
    kept = np.where(trusted, 0, model.usual)

    search = PolicyIteration(_choices(model, trusted), discount, epsilon=0)
    if search.run().any():
        raise ValueError(
            "In the log's model, a policy can earn without end: give a discount below 1."
        )
    best = trusted & (search.actions[:-1, None] == np.arange(legal.shape[1]))
    policy = kept + best * (1 - kept.sum(-1, keepdims=True))

    seen, overall = model.visits.any(-1), legal * model.visits.sum(0)
    fallback = np.where(overall.any(-1, keepdims=True), overall, legal | ~legal.any(-1)[:, None])
    policy = np.where(seen[:, None], policy, fallback / fallback.sum(-1, keepdims=True))
    with np.errstate(invalid="ignore"):
        v, q = model.values(policy, discount)
    tables = np.where(model.visits > 0, q, np.nan), np.where(seen, v, np.nan), policy
    sizes, visits = jnp.asarray(model.visits, float), Count.of(model.visits.astype(np.int64))
    found = Estimates(*(jnp.asarray(table, float) for table in tables))
    found = replace(found, visits=visits, q_effective_size=sizes, v_effective_size=sizes.sum(-1))
    thin, unseen = seen & ~trusted.any(-1), ~seen & np.asarray(task.live_states)
    return found, _notes(min_count, int(thin.sum()), int(unseen.sum()))


def _choices(model: LogModel, trusted: np.ndarray) -> Model:
    """The task whose action a means: act as the log does with rare actions, and else take a."""
    task, (num_states, num_actions) = model.task, model.task.legal.shape
    trusted = np.pad(trusted, [(0, 1), (0, 0)])
    kept = np.where(trusted, 0, model.acting(model.usual))
    rare, rest = task.under(kept), trusted * (1 - kept.sum(-1, keepdims=True))
    # A state with no trusted action has one choice, in which `rest` is 0.
    legal = trusted | ~trusted.any(-1, keepdims=True) & (np.arange(num_actions) == 0)
    pairs = np.flatnonzero(legal)
    places = pairs, pairs // num_actions
    to_pairs = sparse.csr_array((np.ones(len(pairs)), places), (legal.size, num_states))
    moves = (sparse.diags_array(rest.ravel()) @ task.moves + to_pairs @ rare.moves).tocsr()
    moves.eliminate_zeros()
    rewards, stakes, ends = (
        rest * own + legal * others[:, None]
        for own, others in zip(task[1:4], rare[1:], strict=True)
    )
    return Model(moves, rewards, stakes, np.where(legal, ends, 1), legal)


def _has_chance(steps: Steps, model: LogModel) -> bool:
    """Whether a pair might have more than one outcome."""
    following = next_states(steps, len(model.visits))
    known = following <= len(model.visits)
    pairs = (steps.states * model.visits.shape[1] + steps.actions)[known]
    for outcome in (following[known], steps.rewards[known]):
        one = np.zeros(model.visits.size, outcome.dtype)
        one[pairs] = outcome
        if (one[pairs] != outcome).any():
            return True
    return len(pairs) - int(np.count_nonzero(model.visits)) < _CONVINCING_REPEATS


def _notes(min_count: int, thin: int, unseen: int) -> list[str]:
    notes = [
        "q and v are the model's, and choosing the best actions has made them too hopeful: "
        "evaluate the policy on other episodes."
    ]
    if thin:
        notes.append(
            f"In {thin:,} of the states no action was logged {min_count:,} times, so the policy "
            "acts there as the log does."
        )
    if unseen:
        notes.append(
            f"The log never acts in {unseen:,} of the states. There the policy takes each action "
            "as often as the whole log does."
        )
    return notes
