"""The values of one policy with no time limit: the solution of `v = r + discount * P v`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import csgraph, linalg

from mcjax.exact.graphs import closed_loops, leading_to, row_numbers
from mcjax.exact.model import Chain

# Rounding error grows with the length of an episode: at this many steps, four digits are left.
LONGEST_EPISODE = 1e12
# The largest residual of an iterative solve, as a share of the largest value.
_RESIDUAL = 1e-14


class Evaluation(NamedTuple):
    """The values of a chain, and how far to trust them."""

    v: np.ndarray  # [S]
    noise: float  # the error that an iterative solve can leave even in the smallest entries
    too_long: np.ndarray  # [S], true where episodes are so long that `v` is only a rough guide
    looping: np.ndarray  # [S], true inside a closed loop that keeps paying


def evaluate_chain(chain: Chain, discount: float) -> Evaluation:
    """The expected return from each state.

    At discount 1, a state that can reach a loop that keeps paying is worth -inf or +inf, by the
    sign of the loop's mean reward; NaN if that is zero, or if it can reach both kinds.
    """
    if discount < 1:
        return _solve_chain(chain, discount)
    # Once no reward can follow, the episode is as good as over.
    chain = chain.only(leading_to(chain.stakes > 0, chain.moves))
    trapped = ~leading_to(chain.ends > 0, chain.moves)
    if not trapped.any():
        return _solve_chain(chain, 1)
    labels = closed_loops(chain.moves, trapped)
    looping, drift = labels >= 0, _drift(chain, labels)
    rises = leading_to(looping & (drift >= 0), chain.moves)
    falls = leading_to(looping & (drift <= 0), chain.moves)
    v, noise, too_long, _ = _solve_chain(chain.only(~rises & ~falls), 1)
    v = np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf], v)
    return Evaluation(v, noise, too_long, looping)


def occupancy(chain: Chain, starts: np.ndarray, discount: float) -> np.ndarray:
    """`[S]`: an episode's discounted visits. At discount 1 it stops where it could never end."""
    moves = chain.moves
    if discount == 1:
        moves = chain.only(leading_to(chain.ends > 0, moves)).moves
    matrix = (sparse.eye_array(len(starts)) - discount * moves.T).tocsr()
    return np.maximum(_solve(matrix, starts[None])[0][0], 0)


def _drift(chain: Chain, labels: np.ndarray) -> np.ndarray:
    """`[S]`: the sign of the long-run mean reward in each state's loop, given by `labels`."""
    looping = labels >= 0
    names, roots, loops = np.unique(labels, return_index=True, return_inverse=True)
    rewards, stakes = (np.bincount(loops, table) for table in (chain.rewards, chain.stakes))
    if np.any((np.abs(rewards) < stakes) & (names >= 0)):
        # With rewards of both signs, one lap from a state back to it has the sign of the mean.
        home = np.zeros(len(labels))
        home[roots] = 1
        onward = chain.moves @ sparse.diags_array(1 - home)
        lap = chain._replace(moves=onward.tocsr(), ends=chain.moves @ home).only(looping)
        rewards = _solve_chain(lap, 1).v[roots]
        stakes = _solve_chain(lap._replace(rewards=lap.stakes), 1).v[roots]
    return (np.sign(rewards) * (np.abs(rewards) > 1e-11 * stakes))[loops]


def _solve_chain(chain: Chain, discount: float) -> Evaluation:
    """Solve a chain that is discounted, or that ends from every state."""
    size, moves = len(chain.ends), chain.moves
    rows, states = row_numbers(moves), np.arange(size, dtype=np.int32)
    away = rows != moves.indices
    rows, columns, probs = rows[away], moves.indices[away], moves.data[away]
    # Summing the ways out, unlike 1 - P[s, s], keeps a tiny probability of leaving.
    leaving = 1 - discount + discount * (chain.ends + np.bincount(rows, probs, size))
    entries = -discount * probs / leaving[rows]
    places = np.append(rows, states), np.append(columns, states)
    sides = [chain.rewards / leaving]

    def solve_with(diagonal: float) -> tuple[np.ndarray, float]:
        data = np.append(entries, np.full(size, diagonal))
        return _solve(sparse.csr_array((data, places), (size, size)), np.array(sides))

    too_long, looping = np.zeros((2, size), bool)
    if (1 - discount) * LONGEST_EPISODE > 1:
        (v,), noise = solve_with(1)
        return Evaluation(v, noise, too_long, looping)
    sides.append(np.ones(size))
    (v, lengths), noise = solve_with(1)
    if not np.all((lengths > 0.5) & (lengths < LONGEST_EPISODE)):
        # A slight leak confines the damage to the states that cause it.
        (v, lengths), noise = solve_with(1 + 0.01 / LONGEST_EPISODE)
        too_long = leading_to(~(lengths < LONGEST_EPISODE / 2), moves)
    return Evaluation(v, noise, too_long, looping)


def _solve(matrix: sparse.csr_array, sides: np.ndarray) -> tuple[np.ndarray, float]:
    """Solutions for the rows of `sides`, NaN if `matrix` is singular, and the first one's noise."""
    try:
        if not _factors_stay_sparse(matrix):
            for preconditioner in _preconditioners(matrix):
                solutions = []
                for side in sides:
                    if (solution := _iterate(matrix, side, preconditioner)) is None:
                        break
                    solutions.append(solution)
                else:
                    return np.array(solutions), 10 * _RESIDUAL * np.abs(solutions[0]).max()
        return _factor(matrix).solve(sides.T).T, 0.0
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return np.full_like(sides, np.nan), 0.0


def _factor(matrix: sparse.csr_array) -> linalg.SuperLU:
    # The diagonal dominates, and pivoting on it keeps small values accurate beside large ones.
    return linalg.splu(matrix.tocsc(), diag_pivot_thresh=0, relax=1, panel_size=4)


def _factors_stay_sparse(matrix: sparse.csr_array) -> bool:
    """Whether the states link up no more densely than a plane, a few hubs aside."""
    size = matrix.shape[0]
    if size <= 256 or np.diff(matrix.indptr).max() <= 2:
        return True
    widest = 4 * size**0.5
    if matrix.nnz > 16 * size:
        return False
    hubs = np.bincount(matrix.indices, minlength=size) > widest
    rest = matrix[~hubs][:, ~hubs]
    rank = np.argsort(csgraph.reverse_cuthill_mckee(rest))
    return np.abs(rank[row_numbers(rest)] - rank[rest.indices]).max() <= widest


def _preconditioners(matrix: sparse.csr_array) -> Iterator[linalg.LinearOperator | None]:
    yield None
    # Nearly deterministic moves mix slowly, but one move for each state factors with no fill.
    rows = row_numbers(matrix)
    likeliest = np.lexsort((matrix.data, rows))[matrix.indptr[:-1]]
    kept = rows == matrix.indices
    kept[likeliest] = True
    places = rows[kept], matrix.indices[kept]
    backbone = sparse.csr_array((matrix.data[kept], places), matrix.shape)
    yield linalg.LinearOperator(matrix.shape, _factor(backbone).solve, dtype=float)


def _iterate(
    matrix: sparse.csr_array, side: np.ndarray, preconditioner: linalg.LinearOperator | None
) -> np.ndarray | None:
    """BiCGSTAB, restarted from the true residual until that is tiny. None if it stalls."""
    solution, residual, best, stalls = np.zeros_like(side), side, np.inf, 0
    # A fixed, patternless first guess avoids the breakdown that a sparse residual causes.
    jitter = np.sin(np.arange(len(side))) * 1e-3
    last_steps = np.diff(matrix.indptr) == 1
    while True:
        error = np.abs(residual).max()
        if error <= _RESIDUAL * np.abs(solution).max() < np.inf:
            # A state with nowhere to go is worth exactly its reward, which is often exactly 0.
            return np.where(last_steps, side, solution)
        stalls += not error < best / 2
        if stalls == 2:
            return None
        best = min(best, error)
        with np.errstate(all="ignore"):
            step, _ = linalg.bicgstab(
                matrix, residual / error, jitter, rtol=1e-8, maxiter=100, M=preconditioner
            )
            solution = solution + error * step
            residual = side - matrix @ solution
