"""The MDP that a log's counts describe, and the target's values in it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from mcjax.core import Steps
from mcjax.exact.evaluation import evaluate_chain
from mcjax.exact.model import Model


class Counts(NamedTuple):
    """Sums over some of the steps. With S states, a step that ends the task leads to S.

    The last step of an unfinished episode leads to S + 1, unless the log says where it led.
    """

    moves: sparse.csr_array  # [S * A, S + 2], how often each pair led where
    rewards: np.ndarray  # [S * A]


def next_states(steps: Steps, num_states: int) -> np.ndarray:
    """`[steps]`: where each led, numbered as in `Counts`."""
    following = np.roll(steps.states, -1)
    cut_at = np.where(steps.last_states < 0, num_states + 1, steps.last_states)
    following[steps.lasts] = np.where(steps.terminated, num_states, cut_at)
    return following


def count_steps(steps: Steps, rows: np.ndarray, num_rows: int, num_states: int) -> Counts:
    """Count each step in its entry of `rows` `[steps]`, such as `state * A + action`."""
    following, width = next_states(steps, num_states), num_states + 2
    # Narrow keys sort twice as fast.
    narrow = np.int32 if num_rows * width < 2**31 else np.int64
    keys, counts = np.unique(rows.astype(narrow) * width + following, return_counts=True)
    moves = sparse.csr_array((counts.astype(float), np.divmod(keys, width)), (num_rows, width))
    return Counts(moves, np.bincount(rows, steps.rewards, num_rows))


class LogModel:
    """The task that `Counts` describe.

    An action that was never logged in a state is taken to be like the state's average logged step,
    and a state that was never logged like the whole log's. For that, such states lead to one more
    state, which pays nothing and moves to a logged one.

    Attributes:
        visits: `[S, A]`.
        usual: `[S, A]`, each state's action frequencies.
        blind: `[S, A]`, the pairs that were logged, but never with where they led.
        task: it has S + 1 states, and its legal actions are the logged ones.
    """

    def __init__(self, counts: Counts, shape: tuple[int, ...]) -> None:
        num_states, num_actions = shape
        visits, unknown = counts.moves.sum(1), counts.moves[:, [num_states + 1]].toarray().ravel()
        moves = (sparse.diags_array(1 / np.maximum(visits - unknown, 1)) @ counts.moves).tocsr()
        rewards = counts.rewards / np.maximum(visits, 1)
        self.visits, self.blind = visits.reshape(shape), (visits == unknown).reshape(shape)
        self.blind &= self.visits > 0
        in_state = self.visits.sum(-1)
        self.usual = self.visits / np.maximum(in_state, 1)[:, None]

        self._stand_ins = np.append(in_state == 0, True)[:, None] & (np.arange(num_actions) == 0)
        to_extra = sparse.csr_array(self._stand_ins[:-1].reshape(-1, 1).astype(float))
        shares = sparse.csr_array(in_state[None] / max(in_state.sum(), 1))
        from_extra = sparse.csr_array(self._stand_ins[-1:].T.astype(float)) @ shares
        onward = [[moves[:, :num_states], to_extra], [from_extra, None]]
        ends = moves[:, [num_states]].toarray().reshape(shape) + self.blind
        rewards, ends, legal = map(_with_extra_state, (rewards.reshape(shape), ends, self.visits))
        ends[-1] = not in_state.any()
        legal = (legal > 0) | self._stand_ins
        self.task = Model(
            sparse.block_array(onward, format="csr"), rewards, abs(rewards), ends, legal
        )

    @staticmethod
    def of(steps: Steps, shape: tuple[int, ...]) -> LogModel:
        pairs = steps.states * shape[1] + steps.actions
        return LogModel(count_steps(steps, pairs, shape[0] * shape[1], shape[0]), shape)

    def acting(self, target: np.ndarray) -> np.ndarray:
        """`[S + 1, A]`: the policy in `task` that stands for `target` `[S, A]`."""
        logged = self.visits > 0
        policy = target * logged + self.usual * (target * ~logged).sum(-1, keepdims=True)
        return _with_extra_state(policy) + self._stand_ins

    def values(self, target: np.ndarray, discount: float) -> tuple[np.ndarray, np.ndarray]:
        """`v` `[S]` and `q` `[S, A]` of `target`. They can be infinite at discount 1."""
        solved = evaluate_chain(self.task.under(self.acting(target)), discount)
        v = np.where(solved.too_long, np.nan, solved.v)
        q = self.task.rewards + discount * self.task.ahead(v)
        v, q, logged = v[:-1], q[:-1], self.visits > 0
        average = np.where(logged.any(-1), np.where(logged, self.usual * q, 0).sum(-1), v)
        return v, np.where(logged, q, average[:, None])


def _with_extra_state(table: np.ndarray) -> np.ndarray:
    return np.pad(table, [(0, 1), (0, 0)])


def model_judge(
    steps: Steps, shape: tuple[int, int], discount: float
) -> Callable[[np.ndarray], float]:
    """A function from a policy of `shape` to its start value in the model of all the steps."""
    model, starts = LogModel.of(steps, shape), steps.states[steps.firsts]

    def start_value(policy: np.ndarray) -> float:
        with np.errstate(invalid="ignore"):
            return float(model.values(policy.astype(float), discount)[0][starts].mean())

    return start_value


def cross_fit(
    steps: Steps, target: np.ndarray, discount: float, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, LogModel]:
    """`folds` `[episodes]` splits the log in two. Each half is judged by the other's model.

    Returns the residuals `R + discount * v(S') - q(S, A)` `[steps]`, the baselines `v(S[0])`
    `[episodes]`, and the model of the whole log.
    """
    (num_states, num_actions), size = target.shape, target.size
    # The second half has states of its own, numbered after those of the first.
    states = steps.states + np.repeat(folds, steps.lengths) * np.int32(num_states)
    pairs = states * num_actions + steps.actions
    moves, rewards = count_steps(steps, pairs, 2 * size, num_states)
    first, second = Counts(moves[:size], rewards[:size]), Counts(moves[size:], rewards[size:])
    q = np.stack(
        [LogModel(half, target.shape).values(target, discount)[1] for half in (second, first)]
    )
    # Any finite q keeps the estimate unbiased, as long as v is its mean under the target.
    q = np.where(np.isfinite(q), q, 0)
    v, firsts = (q * target).sum(-1), steps.firsts
    residuals = (discount * v).take(np.roll(states, -1))
    residuals[steps.lasts] = 0
    residuals += steps.rewards
    residuals -= q.take(pairs)
    both = Counts(first.moves + second.moves, first.rewards + second.rewards)
    return residuals, v.take(states[firsts]), LogModel(both, target.shape)
