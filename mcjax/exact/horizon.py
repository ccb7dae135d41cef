"""Tasks limited to H rewards, by backward induction."""

import numpy as np

from mcjax.exact.improvement import improve, look_ahead, taken
from mcjax.exact.model import Chain, Model
from mcjax.exact.solution import Plan


def limited_values(chain: Chain, discount: float, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Values `[S]` with `horizon` and `horizon - 1` steps left: `v_h = r + discount P v_{h-1}`."""
    v = np.zeros(len(chain.rewards))
    for _ in range(horizon):
        v, later = chain.rewards + discount * (chain.moves @ v), v
        size = chain.stakes + discount * (chain.moves @ np.abs(later))
        if _settled(v, later, size):
            break
    return v, later


def best_plan(
    model: Model, discount: float, epsilon: float, horizon: int
) -> tuple[np.ndarray, np.ndarray, Plan]:
    """The best values `[S]` with `horizon` and `horizon - 1` steps left, and their plan."""
    v, actions = np.zeros(len(model.legal)), model.legal.argmax(-1)
    rows, compact = {}, np.min_scalar_type(model.legal.shape[1] - 1)
    for steps_left in range(1, horizon + 1):
        ahead = look_ahead(model, v, discount, epsilon)
        best, gain = improve(ahead, model.legal, taken(ahead.worth, actions))
        if steps_left == 1 or gain.any():
            actions = np.where(gain > 0, best, actions)
            rows[steps_left] = actions.astype(compact)
        v, later = taken(ahead.worth, actions), v
        if _settled(v, later, taken(ahead.size, actions)):
            break
    return v, later, Plan(horizon, rows)


def _settled(v: np.ndarray, later: np.ndarray, size: np.ndarray) -> bool:
    # Waiting for equality could take for ever: the last bit can cycle.
    return bool(np.all(np.abs(v - later) <= 2 * np.finfo(float).eps * size))
