"""Discounted returns."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.core import checks
from mcjax.core.columns import as_column, for_any_length
from mcjax.core.guards import unguarded
from mcjax.core.rows import Column, scan_back


@unguarded
def returns(rewards: Any, discount: ArrayLike, *, ends: Any = None, num_rows: Any = None) -> Array:
    """`G[t] = R[t+1] + discount * G[t+1]`, by a reversed scan (Sutton and Barto, eq. 3.9).

    Args:
        rewards: `[time, ...]`, where `rewards[t]` follows the action at time t.
        discount: in [0, 1].
        ends: booleans `[time, ...]`, true at each episode's last step. By default the rewards
            are those of one episode.
        num_rows: look at only the first rows, for a buffer that is not full. The others give 0.

    Returns:
        `[time, ...]`.
    """
    checks.check_fraction("discount", discount)
    rewards = as_column("rewards", rewards, float)
    return _returns((rewards, as_ends(ends, rewards)), discount, num_rows)


def scan_returns(rows: tuple[Column, Column], discount: ArrayLike, num_rows: Any) -> Array:
    """`returns` of the `rows` (rewards, ends), without its checks."""

    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, end = row
        total = reward + discount * jnp.where(end, 0, later)
        return total, total

    return scan_back(step, jnp.zeros(rows[0].shape[1:]), rows, num_rows)


_returns = for_any_length(scan_returns)


def as_ends(ends: Any, rewards: Column) -> Any:
    if ends is None:
        return (jnp if checks.is_traced(rewards) else np).zeros(rewards.shape, bool)
    checks.check_shape("ends", ends, rewards.shape, "the shape of rewards")
    return as_column("ends", ends, bool)
