"""Which states can lead where. `moves` is sparse, `[S, S]` or `[S * A, S]`."""

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

from mcjax.envs.tables import reachable
from mcjax.exact.model import Model


def row_numbers(matrix: sparse.csr_array) -> np.ndarray:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def leading_to(
    targets: np.ndarray, moves: sparse.csr_array, allowed: np.ndarray | None = None
) -> np.ndarray:
    """Booleans `[S]`: `targets`, and the states whose `allowed` `[S, A]` pairs can reach one."""
    if targets.all() or not targets.any():
        return targets
    pairs, next_states = row_numbers(moves), moves.indices
    if allowed is not None:
        kept = allowed.ravel()[pairs]
        pairs, next_states = pairs[kept], next_states[kept]
    return reachable(targets, next_states, pairs // (moves.shape[0] // moves.shape[1]))


def closed_loops(moves: sparse.csr_array, trapped: np.ndarray) -> np.ndarray:
    """`[S]`: a label for each recurrent class within the closed set `trapped`, else -1."""
    _, labels = csgraph.connected_components(moves, connection="strong")
    tails, heads = labels[row_numbers(moves)], labels[moves.indices]
    return np.where(trapped & ~np.isin(labels, tails[tails != heads]), labels, -1)


def lasting_pairs(moves: sparse.csr_array, allowed: np.ndarray) -> np.ndarray:
    """The `allowed` `[S, A]` pairs after which a policy can keep to allowed pairs for good."""
    num_actions, pairs = allowed.shape[1], np.flatnonzero(allowed)
    entering = moves[pairs].tocsc()
    bounds, sources = entering.indptr.tolist(), pairs[entering.indices]
    counts = allowed.sum(-1)
    lost = np.flatnonzero((counts == 0) & (np.diff(entering.indptr) > 0)).tolist()
    kept, remaining = allowed.ravel().tolist(), counts.tolist()
    # Whole-table passes would take one pass for each state of a chain.
    while lost:
        state = lost.pop()
        for pair in sources[bounds[state] : bounds[state + 1]].tolist():
            if kept[pair]:
                kept[pair], source = False, pair // num_actions
                remaining[source] -= 1
                if not remaining[source]:
                    lost.append(source)
    return np.reshape(kept, allowed.shape)


def finishing_pairs(
    moves: sparse.csr_array, legal: np.ndarray, ends: np.ndarray, resting: np.ndarray
) -> np.ndarray:
    """The `legal` pairs after which a policy can surely end, or reach a `resting` pair.

    All are booleans `[S, A]`; `ends` marks the pairs that may terminate.
    """
    pairs = row_numbers(moves)
    leaves = np.zeros(legal.size, bool)
    leaves[pairs[moves.indices != pairs // legal.shape[1]]] = True
    # Staying put never helps, and would slow the pruning to one state a pass.
    allowed = legal & (leaves.reshape(legal.shape) | ends | resting)
    while True:
        hopeful = leading_to((allowed & (ends | resting)).any(-1), moves, allowed)
        if not allowed[~hopeful].any():
            risky = (moves @ ~hopeful).reshape(legal.shape) > 0
            if not (allowed & risky).any():
                return legal & hopeful[:, None] & ~risky
        allowed = lasting_pairs(moves, allowed & hopeful[:, None])


def head_for(
    model: Model,
    targets: np.ndarray,
    costs: np.ndarray,
    actions: np.ndarray,
    *,
    or_end: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Change `actions` `[S]` to take short, likely paths to `targets` `[S]`, where paths exist.

    A move costs `costs` `[S, A]` of its pair, divided by its probability; a pair of cost 0 is
    not used. With `or_end`, termination is a target too, numbered S. Also returns the target
    `[S]` that each state heads for, negative if there is none.
    """
    num_states, num_actions = costs.shape
    pairs = np.flatnonzero(costs).astype(np.int32)
    # The search runs backwards over the states, the end, and then one node for each pair.
    outcomes = sparse.hstack(
        [model.moves[pairs], sparse.csr_array(model.ends.reshape(-1, 1)[pairs])], format="coo"
    )
    nodes = np.arange(len(pairs), dtype=np.int32) + num_states + 1
    lengths = costs.ravel()[pairs][outcomes.row] / np.maximum(outcomes.data, 1e-30)
    edges = np.append(outcomes.col, nodes), np.append(nodes[outcomes.row], pairs // num_actions)
    size = num_states + 1 + len(pairs)
    graph = sparse.csr_array((np.append(lengths, np.ones(len(pairs))), edges), (size, size))
    roots = np.flatnonzero(np.append(targets, or_end))
    _, previous, goals = csgraph.dijkstra(
        graph, indices=roots, min_only=True, return_predecessors=True
    )
    found = np.flatnonzero(previous[:num_states] >= 0)
    actions = actions.copy()
    actions[found] = pairs[previous[found] - num_states - 1] % num_actions
    return actions, goals[:num_states]
