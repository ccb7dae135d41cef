"""The linear system of a chain: `v = r + discount * P v`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from mcjax.exact.graphs import leading_to, row_numbers
from mcjax.exact.model import Chain

# Rounding error grows with the length of an episode: at this many steps, four digits are left.
LONGEST_EPISODE = 1e12
# The largest residual of an iterative solve, as a share of the largest value.
_RESIDUAL = 1e-14


class Values(NamedTuple):
    """The values of a chain, and how far to trust them."""

    v: np.ndarray  # [S]
    noise: float  # the error that an iterative solve can leave even in the smallest entries
    too_long: np.ndarray  # [S], true where episodes are so long that `v` is only a rough guide


def solve_chain(chain: Chain, discount: float) -> Values:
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

    too_long = np.zeros(size, bool)
    if (1 - discount) * LONGEST_EPISODE > 1:
        (v,), noise = solve_with(1)
        return Values(v, noise, too_long)
    sides.append(np.ones(size))
    (v, lengths), noise = solve_with(1)
    if not np.all((lengths > 0.5) & (lengths < LONGEST_EPISODE)):
        # A slight leak confines the damage to the states that cause it.
        (v, lengths), noise = solve_with(1 + 0.01 / LONGEST_EPISODE)
        too_long = leading_to(~(lengths < LONGEST_EPISODE / 2), moves)
    return Values(v, noise, too_long)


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
    backbone = sparse.csr_array(
        (matrix.data[kept], (rows[kept], matrix.indices[kept])), matrix.shape
    )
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
