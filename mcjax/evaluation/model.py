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


def count_steps(steps: Steps, rows: np.ndarray, num_rows: int, num_states: int) -> Counts:
    """Count each step in its entry of `rows` `[steps]`, such as `state * A + action`."""
    next_states, width = np.roll(steps.states, -1), num_states + 2
    cut_at = np.where(steps.last_states < 0, num_states + 1, steps.last_states)
    next_states[steps.lasts] = np.where(steps.terminated, num_states, cut_at)
    # Narrow keys sort twice as fast.
    narrow = np.int32 if num_rows * width < 2**31 else np.int64
    keys, counts = np.unique(rows.astype(narrow) * width + next_states, return_counts=True)
    moves = sparse.csr_array((counts.astype(float), np.divmod(keys, width)), (num_rows, width))
    return Counts(moves, np.bincount(rows, steps.rewards, num_rows))


def model_judge(
    steps: Steps, shape: tuple[int, int], discount: float
) -> Callable[[np.ndarray], float]:
    """A function from a policy of `shape` to its start value in the model of all the steps."""
    pairs, starts = steps.states * shape[1] + steps.actions, steps.states[steps.firsts]
    counts = count_steps(steps, pairs, shape[0] * shape[1], shape[0])

    def start_value(policy: np.ndarray) -> float:
        with np.errstate(invalid="ignore"):
            return float(model_values(counts, policy.astype(float), discount)[0][starts].mean())

    return start_value


def cross_fit(
    steps: Steps, target: np.ndarray, discount: float, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`folds` `[episodes]` splits the log in two. Each half is judged by the other's model.

    Returns the residuals `R + discount * v(S') - q(S, A)` `[steps]`, the baselines `v(S[0])`
    `[episodes]`, and `v(S[0])` `[episodes]` in the model of the whole log.
    """
    (num_states, num_actions), size = target.shape, target.size
    # The second half has states of its own, numbered after those of the first.
    states = steps.states + np.repeat(folds, steps.lengths) * np.int32(num_states)
    pairs = states * num_actions + steps.actions
    moves, rewards = count_steps(steps, pairs, 2 * size, num_states)
    first, second = Counts(moves[:size], rewards[:size]), Counts(moves[size:], rewards[size:])
    q = np.stack([model_values(half, target, discount)[1] for half in (second, first)])
    # Any finite q keeps the estimate unbiased, as long as v is its mean under the target.
    q = np.where(np.isfinite(q), q, 0)
    v, firsts = (q * target).sum(-1), steps.firsts
    residuals = (discount * v).take(np.roll(states, -1))
    residuals[steps.lasts] = 0
    residuals += steps.rewards
    residuals -= q.take(pairs)
    both = Counts(first.moves + second.moves, first.rewards + second.rewards)
    whole = model_values(both, target, discount)[0]
    return residuals, v.take(states[firsts]), whole[steps.states[firsts]]


def model_values(
    counts: Counts, target: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray]:
    """`v` `[S]` and `q` `[S, A]` of `target` in the model. They can be infinite at discount 1.

    An action that was never logged in a state is taken to be like the state's average logged step,
    and a state that was never logged like the whole log's.
    """
    num_states = len(target)
    visits = counts.moves.sum(1)
    unknown = counts.moves[:, [num_states + 1]].toarray().ravel()
    per_move = sparse.diags_array(1 / np.maximum(visits - unknown, 1))
    moves = (per_move @ counts.moves).tocsr()
    rewards = (counts.rewards / np.maximum(visits, 1)).reshape(target.shape)
    ends = moves[:, [num_states]].toarray().ravel() + (visits == unknown)
    visits = visits.reshape(target.shape)
    logged, in_state = visits > 0, visits.sum(-1, keepdims=True)
    model = Model(moves[:, :num_states], rewards, abs(rewards), ends.reshape(target.shape), logged)

    usual = visits / np.maximum(in_state, 1)
    policy = target * logged + usual * (target * ~logged).sum(-1, keepdims=True)
    chain, unseen = model.under(policy), in_state[:, 0] == 0
    # One more state, which pays nothing and moves to a logged state, stands in for the unseen.
    to_hub = sparse.csr_array(unseen[:, None].astype(float))
    from_hub = sparse.csr_array(in_state.T / max(in_state.sum(), 1))
    chain = chain._replace(
        moves=sparse.block_array([[chain.moves, to_hub], [from_hub, None]], format="csr"),
        rewards=np.append(chain.rewards, 0),
        stakes=np.append(chain.stakes, 0),
        ends=np.append(chain.ends, unseen.all()),
    )
    solved = evaluate_chain(chain, discount)
    v = np.where(solved.too_long, np.nan, solved.v)[:num_states]
    q = rewards + discount * model.ahead(v)
    average = np.where(unseen, v, np.where(logged, usual * q, 0).sum(-1))
    return v, np.where(logged, q, average[:, None])
