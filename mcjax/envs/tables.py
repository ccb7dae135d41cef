"""Checking outcome tables on the host."""

from typing import NamedTuple

import chex
import numpy as np

from mcjax.core import checks


class Outcomes(NamedTuple):
    """A task as the user gives it."""

    probs: chex.Array  # [S, A, K]
    next_states: chex.Array  # [S, A, K]
    rewards: chex.Array  # [S, A, K]
    terminated: chex.Array  # [S, A, K]
    start_probs: chex.Array  # [S]
    legal: chex.Array  # [S, A]


def check_shapes(outcomes: Outcomes) -> None:
    shape = outcomes.probs.shape
    if len(shape) != 3 or 0 in shape:
        raise ValueError(f"probs has shape {shape}; it must be [states, actions, outcomes].")
    for name in ("next_states", "rewards", "terminated"):
        checks.check_shape(name, getattr(outcomes, name), shape, "[states, actions, outcomes]")
    checks.check_shape("start_probs", outcomes.start_probs, shape[:1], "[states]")
    checks.check_shape("action_mask", outcomes.legal, shape[:2], "[states, actions]")


def clean(outcomes: Outcomes) -> Outcomes:
    """Check the values, and return float64 copies whose rows sum to 1.

    The outcomes of an illegal action may be all zero; it then ends the episode with no reward.
    """
    probs, next_states, rewards, terminated, start_probs, legal = outcomes
    for name, flags in (("terminated", terminated), ("action_mask", legal)):
        checks.check_entries(name, flags, (flags != 0) & (flags != 1), "give True or False")
    legal, num_states = legal.astype(bool), len(probs)
    checks.check_distributions("probs", probs, required=legal)
    checks.check_distributions("start_probs", start_probs)
    checks.check_entries(
        "rewards",
        rewards,
        ~(np.abs(rewards) <= np.finfo(np.float32).max),
        "rewards must be finite in float32; rule an action out with action_mask",
    )
    possible = probs > 0
    in_range = (next_states >= 0) & (next_states < num_states) & (next_states % 1 == 0)
    remedy = f"state numbers are whole numbers from 0 to {num_states - 1}"
    checks.check_entries("next_states", next_states, possible & ~in_range, remedy)

    empty = ~possible.any(-1)
    probs, rewards, terminated = probs.astype(float), rewards.astype(float), terminated.astype(bool)
    probs[empty, 0], rewards[empty, 0], terminated[empty, 0] = 1, 0, True
    probs /= probs.sum(-1, keepdims=True)
    next_states = np.where(in_range, next_states, 0).astype(np.int32)
    start_probs = start_probs / start_probs.sum(dtype=float)
    return Outcomes(probs, next_states, rewards, terminated, start_probs, legal)
