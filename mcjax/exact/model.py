"""An `MDP` as sparse matrices, and the Markov chain that a policy makes of it."""

import weakref
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from mcjax.envs import MDP


class Chain(NamedTuple):
    """One step of a policy."""

    moves: sparse.csr_array  # [S, S], the probability of going there with the episode not over
    rewards: np.ndarray  # [S], E[R]
    stakes: np.ndarray  # [S], E[|R|]: zero only if nothing is ever paid
    ends: np.ndarray  # [S], the probability of terminating

    def only(self, states: np.ndarray) -> Chain:
        """The chain that ends with no reward outside `states`, booleans `[S]`."""
        if states.all():
            return self
        moves = self.moves.copy()
        moves.data *= np.repeat(states, np.diff(moves.indptr))
        moves.eliminate_zeros()
        return Chain(
            moves, self.rewards * states, self.stakes * states, np.where(states, self.ends, 1)
        )


class Model(NamedTuple):
    """One step of each pair. Illegal pairs, and those of terminal states, end with no reward."""

    moves: sparse.csr_array  # [S * A, S]
    rewards: np.ndarray  # [S, A]
    stakes: np.ndarray  # [S, A]
    ends: np.ndarray  # [S, A]
    legal: np.ndarray  # [S, A], all true in a state that has no legal action

    def ahead(self, values: np.ndarray) -> np.ndarray:
        """`[S, A]`: the mean of `values` `[S]` at the next state, counting 0 on termination."""
        return (self.moves @ values).reshape(self.legal.shape)

    def soft_policy(self, actions: np.ndarray, epsilon: float) -> np.ndarray:
        """`[S, A]`: `epsilon / |A(s)|` for each legal action, and the rest for `actions` `[S]`."""
        policy = self.legal * (epsilon / self.legal.sum(-1, keepdims=True))
        policy[np.arange(len(actions)), actions] += 1 - epsilon
        return policy

    def under(self, policy: np.ndarray) -> Chain:
        """The chain of `policy` `[S, A]`. Pairs of probability 0 are not read.

        Policies `[N, S, A]` give one chain of N * S states, in N parts that never meet.
        """
        (num_states, num_actions), index = self.legal.shape, self.moves.indices.dtype
        rows, taken = policy.size // num_actions, np.flatnonzero(policy)
        # Wider indices than those of `moves` would make SciPy copy all of it.
        bounds = np.searchsorted(taken, np.arange(rows + 1) * num_actions).astype(index)
        weights = sparse.csr_array(
            (policy.ravel()[taken], (taken % self.legal.size).astype(index), bounds),
            (rows, self.legal.size),
        )
        moves = weights @ self.moves
        if rows > num_states:
            firsts = np.arange(0, rows, num_states, dtype=index)
            columns = moves.indices + np.repeat(firsts, np.diff(moves.indptr[::num_states]))
            moves = sparse.csr_array((moves.data, columns, moves.indptr), (rows, rows))
        tables = (self.rewards, self.stakes, self.ends)
        return Chain(moves, *(weights @ table.ravel() for table in tables))


_MODELS: weakref.WeakKeyDictionary[MDP, Model] = weakref.WeakKeyDictionary()


def model_of(env: MDP) -> Model:
    """The model of `env`, built once and kept for as long as `env` lives."""
    if env in _MODELS:
        return _MODELS[env]
    legal = env.legal_actions
    used = legal & ~env.terminal_states[:, None]
    probs, rewards = np.asarray(env.probs, float), np.asarray(env.rewards, float)
    # Tables that came out of `jit` are float32, and their rows no longer sum to 1.
    probs = probs * (used / np.where(used, probs.sum(-1), 1))[..., None]
    terminated = np.asarray(env.terminated, bool)
    onward = (probs > 0) & ~terminated
    pairs = np.repeat(np.arange(legal.size, dtype=np.int32), onward.sum(-1).ravel())
    next_states = np.asarray(env.next_states)[onward].astype(np.int32)
    _MODELS[env] = Model(
        sparse.csr_array((probs[onward], (pairs, next_states)), (legal.size, len(legal))),
        np.einsum("sak,sak->sa", probs, rewards),
        np.einsum("sak,sak->sa", probs, np.abs(rewards)),
        np.where(used, probs.sum(-1, where=terminated), 1),
        legal | ~legal.any(-1, keepdims=True),
    )
    return _MODELS[env]
