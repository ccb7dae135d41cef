"""Whole episodes, packed into lanes."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcjax.core import backend, checks
from mcjax.core.faults import Fault
from mcjax.core.pytree import static, struct
from mcjax.core.returns import returns
from mcjax.core.rows import BLOCK_ROWS

# The bits of `Episodes.flags`.
ACTIVE, FIRST, TERMINATED, CUT = 1, 2, 4, 8


@struct
class Metrics:
    """What a batch of episodes holds. All fields are scalars."""

    num_episodes: Array
    num_steps: Array  # recorded steps
    num_cut: Array  # episodes that reached max_steps
    mean_return: Array  # discounted, from the episodes' first steps
    unrecorded_steps: Array  # steps after a cut, as a float


class Episode(NamedTuple):
    """One episode of T steps, as NumPy arrays."""

    states: np.ndarray  # [T]
    actions: np.ndarray  # [T]
    rewards: np.ndarray  # [T]
    behavior_probs: np.ndarray  # [T], the probability that each action had
    last_state: int  # where the last step led
    terminated: bool  # false if the episode was cut
    tail_return: float  # the return from `last_state`, if the episode went on unrecorded


@struct
class Episodes:
    """Episodes that follow each other in the lanes of `[time, lane]` arrays.

    `episodes[i]`, `lengths` and `returns()` count lane by lane. Entries outside `mask` are padding.
    """

    states: Array  # [time, lane]
    actions: Array  # [time, lane]
    rewards: Array  # [time, lane]
    next_states: Array  # [time, lane]
    behavior_probs: Array  # [time, lane]
    flags: Array  # [time, lane]; read them through mask, starts, ends, terminated and cut
    tail_returns: Array | None  # [time, lane]; at a cut, the return of the unrecorded rest
    tail_log_weights: Array | None  # [time, lane]; at a cut, its log importance ratio
    num_rows: Array  # [], all later rows are padding
    may_revisit: Array  # [], false if the task never comes back to a state
    discount: Array  # []
    metrics: Metrics
    fault: Fault = dataclasses.field(repr=False)
    size: int | None = static()  # the number of episodes, if it is known before tracing

    @property
    def mask(self) -> Array:
        """Booleans `[time, lane]`: the steps inside episodes."""
        return self.flags & ACTIVE != 0

    @property
    def starts(self) -> Array:
        """Booleans `[time, lane]`: each episode's first step."""
        return self.flags & FIRST != 0

    @property
    def ends(self) -> Array:
        """Booleans `[time, lane]`: each episode's last recorded step."""
        return self.flags & (TERMINATED | CUT) != 0

    @property
    def terminated(self) -> Array:
        """Booleans `[time, lane]`: the steps that ended the task."""
        return self.flags & TERMINATED != 0

    @property
    def cut(self) -> Array:
        """Booleans `[time, lane]`: the last steps of episodes that had not ended."""
        return self.flags & CUT != 0

    @property
    def lengths(self) -> Array:
        """`[episodes]`: the number of recorded steps in each episode."""
        return self._places(self.ends)[0] - self._places(self.starts)[0] + 1

    def returns(self, discount: Any = None) -> Array:
        """`[episodes]`: each episode's return, its unrecorded tail included.

        With a `discount` of its own, it is the return of the recorded steps alone.
        """
        if discount is None:
            return self.step_returns(self.discount, self.tail_returns)[self._places(self.starts)]
        return self.step_returns(discount, None)[self._places(self.starts)]

    def step_returns(self, discount: Any, at_cut: Array | None) -> Array:
        """`[time, lane]`: each step's return, where `at_cut` `[time, lane]` follows a cut."""
        rewards = self.rewards
        if at_cut is not None:
            rewards += discount * jnp.where(self.cut, at_cut, 0)
        return returns(rewards, discount, ends=self.ends, num_rows=self.num_rows)

    def _places(self, marked: Array) -> tuple[Array, Array]:
        xp: Any = jnp if checks.is_traced(marked) else np
        lanes, rows = xp.nonzero(xp.asarray(marked).T, **({"size": len(self)} if xp is jnp else {}))
        return jnp.asarray(rows), jnp.asarray(lanes)

    @functools.cached_property
    def _spans(self) -> np.ndarray:
        return np.stack([*self._places(self.starts), self._places(self.ends)[0]], 1)

    def __len__(self) -> int:
        return int(self.metrics.num_episodes) if self.size is None else self.size

    def __getitem__(self, index: int) -> Episode:
        first, lane, last = self._spans[operator.index(index)]
        columns = (self.states, self.actions, self.rewards, self.behavior_probs)
        states, actions, rewards, probs = (np.asarray(c)[first : last + 1, lane] for c in columns)
        terminated = bool(np.asarray(self.flags)[last, lane] & TERMINATED)
        tails = None if terminated else self.tail_returns
        tail = 0.0 if tails is None else float(np.asarray(tails)[last, lane])
        last_state = int(np.asarray(self.next_states)[last, lane])
        return Episode(states, actions, rewards, probs, last_state, terminated, tail)

    def __iter__(self) -> Iterator[Episode]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        if checks.is_traced(self) or np.ndim(self.flags) != 2:
            return f"Episodes(shape={np.shape(self.flags)})"
        counts = self.metrics
        return (
            f"Episodes({int(counts.num_episodes):,} episodes, {int(counts.num_steps):,} steps, "
            f"{int(counts.num_cut):,} cut, mean return {counts.mean_return:.4g})"
        )

    @staticmethod
    def from_lists(episodes: Sequence[Sequence[Sequence[float]]]) -> "Episodes":
        """Pack finished episodes, each a list of `(state, action, reward[, behavior_prob])`."""
        steps = checks.as_array("episodes", [step for episode in episodes for step in episode])
        if steps.ndim != 2 or steps.shape[1] not in (3, 4):
            raise ValueError(
                "episodes must be a list of episodes, each a list of steps (state, action, reward) "
                "or (state, action, reward, behavior_prob)."
            )
        return Episodes.from_arrays([len(episode) for episode in episodes], *steps.T)

    @staticmethod
    def from_arrays(
        lengths: Any, states: Any, actions: Any, rewards: Any, behavior_probs: Any = None
    ) -> "Episodes":
        """Pack finished episodes of `lengths` `[episodes]` from arrays `[steps]`, in order."""
        lengths = _whole_numbers("lengths", lengths, least=1)
        total = int(lengths.sum(dtype=np.int64))
        states, actions = _whole_numbers("states", states), _whole_numbers("actions", actions)
        rewards = checks.as_array("rewards", rewards)
        checks.check_entries("rewards", rewards, ~np.isfinite(rewards), "rewards must be finite")
        probs = np.full(total, np.nan)
        if behavior_probs is not None:
            probs = checks.as_array("behavior_probs", behavior_probs)
            remedy = "an action that was taken has a probability in (0, 1]"
            checks.check_entries("behavior_probs", probs, ~((probs > 0) & (probs <= 1)), remedy)
        named = {"states": states, "actions": actions, "rewards": rewards, "behavior_probs": probs}
        for name, column in named.items():
            checks.check_shape(name, column, (total,), "[sum of lengths]")
        return _pack(lengths, states, actions, rewards, probs)


def _whole_numbers(name: str, values: Any, least: int = 0) -> np.ndarray:
    array = checks.as_array(name, values)
    if array.ndim != 1 or not len(array):
        raise ValueError(f"{name} has shape {array.shape}; it must be a list that is not empty.")
    wrong = ~((array >= least) & (array < 2**31) & (array % 1 == 0))
    checks.check_entries(name, array, wrong, f"give a whole number from {least} to 2^31 - 1")
    return array.astype(np.int32)


def _pack(
    lengths: np.ndarray,
    states: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    probs: np.ndarray,
) -> Episodes:
    """Give each lane a run of whole episodes. Padding at most doubles the memory."""
    total = len(states)
    firsts = np.cumsum(lengths) - lengths
    lasts = firsts + lengths - 1
    num_lanes = min(backend.sizes().lanes, max(total // max(lengths.max(), BLOCK_ROWS), 1))
    lanes = np.repeat(firsts * num_lanes // total, lengths)
    rows = np.arange(total) - np.searchsorted(lanes, np.arange(num_lanes))[lanes]
    num_rows = rows.max() + 1
    backend.check_buffer_size(int(num_rows) * num_lanes, "Pass the episodes in several batches")

    def place(column: np.ndarray, dtype: Any, padding: int = 0) -> Array:
        packed = np.full(
            (num_rows + -num_rows % BLOCK_ROWS, num_lanes), padding, jnp.result_type(dtype)
        )
        packed[rows, lanes] = column
        return jax.device_put(packed)

    flags, next_states = np.full(total, ACTIVE, np.int8), np.roll(states, -1)
    flags[firsts] |= FIRST
    flags[lasts] |= TERMINATED
    next_states[lasts] = states[lasts]
    mean_return = jnp.asarray(rewards.sum(dtype=float) / len(lengths), float)
    return Episodes(
        states=place(states, np.int32),
        actions=place(actions, np.int32),
        rewards=place(rewards, float),
        next_states=place(next_states, np.int32),
        behavior_probs=place(probs, float, padding=1),
        flags=place(flags, np.int8),
        tail_returns=None,
        tail_log_weights=None,
        num_rows=jnp.int32(num_rows),
        may_revisit=jnp.bool(True),
        discount=jnp.ones(()),
        metrics=Metrics(
            jnp.int32(len(lengths)), jnp.int32(total), jnp.int32(0), mean_return, jnp.zeros(())
        ),
        fault=Fault.of(),
        size=len(lengths),
    )
