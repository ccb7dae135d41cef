"""Whole episodes, packed into lanes."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcjax.backend import threads
from mcjax.core import checks
from mcjax.core.draws import lookup
from mcjax.core.faults import Fault
from mcjax.core.guards import unguarded
from mcjax.core.labels import Labels, Origin, Part
from mcjax.core.packing import Packing, Steps, check_steps
from mcjax.core.pytree import assign, replace, static, struct
from mcjax.core.returns import returns
from mcjax.core.rows import Column, Lazy

# The bits of `Episodes.flags`.
ACTIVE, FIRST, TERMINATED, CUT = 1, 2, 4, 8
LAST = TERMINATED | CUT
# A log does not say where this last step led; `next_states` repeats its own state.
UNOBSERVED = 16
# After a cut, control lets an episode run on in rows that are not ACTIVE. Each step that another
# such row follows GOES_ON, and the last is OPEN if it did not end the task.
GOES_ON, OPEN = 32, 64


@struct
class Metrics:
    """What a batch of episodes holds. All fields are scalars."""

    num_episodes: Array
    num_steps: Array  # recorded steps
    num_cut: Array  # episodes that reached max_steps
    mean_return: Array  # discounted, from the episodes' first steps
    unrecorded_steps: Array  # steps after a cut, as a float


class Sightings(NamedTuple):
    """Some of the environment's own states that a batch came by."""

    numbers: Array  # [sighting], -1 for none
    leaves: list[Array]  # [sighting, ...], those of the states' pytree


class Episode(NamedTuple):
    """One episode of T steps, as NumPy arrays.

    Attributes:
        states: `[T]`.
        actions: `[T]`.
        rewards: `[T]`.
        behavior_probs: `[T]`, the probability that each action had.
        last_state: where the last step led, if that was recorded.
        terminated: false if the episode was cut.
        tail_return: the return from `last_state`, if the episode went on unrecorded.
    """

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    behavior_probs: np.ndarray
    last_state: int | None
    terminated: bool
    tail_return: float


@struct
class Episodes:
    """Episodes that follow each other in the lanes of `[time, lane]` arrays.

    `episodes[i]`, `lengths` and `returns()` count lane by lane. Entries outside `mask` are padding.
    A slice, a list of numbers or booleans `[episodes]` in place of `i` selects new `Episodes`.

    Attributes:
        states: `[time, lane]`.
        actions: `[time, lane]`.
        rewards: `[time, lane]`.
        next_states: `[time, lane]`.
        behavior_probs: `[time, lane]`.
        flags: `[time, lane]`; read them through mask, starts, ends, terminated and cut.
        tail_returns: `[time, lane]`; at a cut, the return of the unrecorded rest.
        tail_log_weights: `[time, lane]`; at a cut, its log importance ratio.
        num_rows: all later rows are padding.
        may_revisit: false if the task never comes back to a state.
        discount: one number.
        size: the number of episodes, if it is known before tracing.
        sightings: states for later episodes to start from, if the behaviour asked for them.
    """

    states: Array
    actions: Array
    rewards: Array
    next_states: Array
    behavior_probs: Array
    flags: Array
    tail_returns: Array | None
    tail_log_weights: Array | None
    num_rows: Array
    may_revisit: Array
    discount: Array
    metrics: Metrics
    fault: Fault = dataclasses.field(repr=False)
    size: int | None = static()
    labels: Labels | None = static(None)
    sightings: Sightings | None = dataclasses.field(default=None, repr=False)
    # Not fields, or each log would compile again. Episodes that JAX rebuilds have neither.
    origin: ClassVar[Origin | None] = None
    part: ClassVar[Part | None] = None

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
        return self.flags & LAST != 0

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
        return self.step_returns(discount)[self._places(self.starts)]

    def step_returns(
        self, discount: ArrayLike, tails: Column | None = None, *, v: Array | None = None
    ) -> Array:
        """`[time, lane]`: each step's return.

        After a cut comes `tails` `[time, lane]`, such as `tail_returns`. Or, with `v` `[S]`, come
        the unrecorded rows, and then the value of the state where the episode stops.
        """
        rewards: Column = self.rewards
        if v is not None or tails is not None:
            rest = self.if_cut(tails) if v is None else self.where_left_open(v)
            rewards = Lazy(lambda now, later: now + discount * later, rewards, rest)
        ends = self.flagged(LAST) if v is None else self.stops()
        return returns(rewards, discount, ends=ends, num_rows=self.num_rows)

    def flagged(self, bits: int) -> Lazy:
        """Booleans `[time, lane]`: the steps that have one of these `bits`."""
        return Lazy(lambda flags: flags & bits != 0, self.flags)

    def stops(self) -> Lazy:
        """Booleans `[time, lane]`: no later row belongs to this episode, recorded or not."""
        return Lazy(
            lambda flags: (flags & GOES_ON == 0) & (flags & (ACTIVE | LAST) != ACTIVE), self.flags
        )

    def left_open(self) -> Lazy:
        """Booleans `[time, lane]`: the episode stops here, although the task has not ended."""
        return Lazy(lambda flags: (flags & (CUT | OPEN) != 0) & (flags & GOES_ON == 0), self.flags)

    def where_left_open(self, table: Array) -> Lazy:
        """`[time, lane]`: `table` `[S]` at the state where such an episode stops, and else 0."""

        def read(is_open: Array, states: Array) -> Array:
            return jnp.where(
                is_open, lookup(table, states, mode="clip"), jnp.zeros((), table.dtype)
            )

        return Lazy(read, self.left_open(), self.next_states)

    def pairs(self, num_actions: int) -> Lazy:
        """`[time, lane]`: each step's flat index in a table `[S, A]`."""
        return Lazy(lambda state, action: state * num_actions + action, self.states, self.actions)

    def if_cut(self, values: Column | None) -> Lazy:
        """`values` `[time, lane]` at the cuts, and 0 elsewhere. None stands for NaN."""
        return Lazy(
            lambda cut, value: jnp.where(cut, jnp.nan if value is None else value, 0).astype(float),
            self.flagged(CUT),
            values,
        )

    def steps(self) -> Steps:
        """The recorded steps as flat NumPy arrays, in the order of `episodes[i]`."""
        flags = np.asarray(self.flags)[: int(self.num_rows)]
        active = flags & ACTIVE != 0
        # A lane of the sampler can have gaps, so each is taken up to its last step.
        heights = np.where(active.any(0), len(flags) - active[::-1].argmax(0), 0)
        lanes = Packing(np.append(0, np.cumsum(heights)), len(flags))
        flags = lanes.unpack(flags)
        kept: Any = slice(None) if active.sum() == len(flags) else flags & ACTIVE != 0
        ends = np.flatnonzero(flags & LAST != 0)
        columns = self.states, self.actions, self.rewards, self.behavior_probs
        states, actions, rewards, probs = (lanes.unpack(column)[kept] for column in columns)
        lengths = np.diff(np.flatnonzero(flags[kept] & FIRST != 0), append=len(states))
        last_states = np.asarray(self.next_states)[lanes.places(ends)]
        last_states[flags[ends] & UNOBSERVED != 0] = -1
        terminated = flags[ends] & TERMINATED != 0
        return Steps(lengths, states, actions, rewards, probs, terminated, last_states)

    def _places(self, marked: Array) -> tuple[Array, Array]:
        xp: Any = jnp if checks.is_traced(marked) else np
        lanes, rows = xp.nonzero(xp.asarray(marked).T, **({"size": len(self)} if xp is jnp else {}))
        return jnp.asarray(rows), jnp.asarray(lanes)

    @functools.cached_property
    def _spans(self) -> np.ndarray:
        return np.stack([*self._places(self.starts), self._places(self.ends)[0]], 1)

    def __len__(self) -> int:
        if self.size is None and checks.is_traced(self.metrics):
            raise TypeError(
                "Inside train the number of episodes is traced: use metrics.num_episodes, and "
                "step_returns where starts is true."
            )
        return int(self.metrics.num_episodes) if self.size is None else self.size

    def split(self, share: float = 0.5, *, seed: int = 0) -> tuple[Episodes, Episodes]:
        """A random `share` of the episodes, and the others. Each part keeps the log's order."""
        checks.check_fraction("share", share)
        if not 0 < (count := round(share * len(self))) < len(self):
            raise ValueError(f"share is {share}, which leaves no episode in one of the two parts.")
        random = np.random.default_rng(checks.check_count("seed", seed, least=0))
        chosen = random.permutation(len(self)) < count
        return self[chosen], self[~chosen]

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray | Sequence[int]) -> Episodes: ...
    def __getitem__(self, index: Any) -> Episode | Episodes:
        if isinstance(index, slice) or np.ndim(index):
            return _select(self, np.arange(len(self))[index])
        first, lane, last = self._spans[operator.index(index)]
        columns = (self.states, self.actions, self.rewards, self.behavior_probs)
        states, actions, rewards, probs = (np.asarray(c)[first : last + 1, lane] for c in columns)
        flags = np.asarray(self.flags)[last, lane]
        terminated = bool(flags & TERMINATED)
        tails = None if terminated else self.tail_returns
        tail = 0.0 if tails is None else float(np.asarray(tails)[last, lane])
        last_state = None if flags & UNOBSERVED else int(np.asarray(self.next_states)[last, lane])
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
    def from_lists(episodes: Sequence[Sequence[Sequence[float]]]) -> Episodes:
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
        lengths: Any,
        states: Any,
        actions: Any,
        rewards: Any,
        behavior_probs: Any = None,
        terminated: Any = None,
        last_states: Any = None,
        *,
        labels: Labels | None = None,
    ) -> Episodes:
        """Pack episodes from flat arrays, in order. It undoes `episodes.steps()`.

        Args:
            lengths: `[episodes]`.
            states: `[steps]`, as are `actions`, `rewards` and `behavior_probs`.
            terminated: booleans `[episodes]`, false for an unfinished one. By default all true.
            last_states: `[episodes]`, where each last step led; -1 where that is not known.
            labels: what the state and action numbers stand for.
        """
        if behavior_probs is not None:
            behavior_probs = checks.as_array("behavior_probs", behavior_probs)
            behavior_probs = None if np.isnan(behavior_probs).all() else behavior_probs
        steps = check_steps(
            Steps(lengths, states, actions, rewards, behavior_probs, terminated, last_states)
        )
        if labels is not None:
            _check_labels(steps, labels)
        return pack(steps, labels)


def host_steps(episodes: Episodes, caller: str) -> Steps:
    """`episodes.steps()`, for a `caller` that runs on the host and got them from a user."""
    if not isinstance(episodes, Episodes):
        raise TypeError(
            f"{caller} takes Episodes, got {type(episodes).__name__}: use read_episodes, collect, "
            "rollout or Episodes.from_arrays."
        )
    if checks.is_tracing(episodes) or np.ndim(episodes.flags) != 2:
        raise TypeError(
            f"{caller} runs on the host, on one batch of episodes: call it outside jit and vmap."
        )
    episodes.fault.raise_if_any()
    return episodes.steps()


def part_of(episodes: Episodes, steps: Steps) -> Part:
    return episodes.part or Part(steps.digest, np.arange(len(steps.lengths), dtype=np.int32))


@unguarded
def _select(episodes: Episodes, numbers: np.ndarray) -> Episodes:
    whole = host_steps(episodes, "Selecting episodes")
    if numbers.ndim != 1 or not len(numbers):
        raise ValueError("Select at least one episode, by a slice or by a flat list.")
    steps, places = whole.take(numbers)

    def at_cuts(column: Array) -> Array:
        _, lanes, rows = episodes._spans[numbers].T
        each = np.repeat(np.asarray(column)[rows, lanes], steps.lengths)
        return jnp.asarray(Packing.holding(steps.lengths).pack(each, column.dtype))

    tails = {name: getattr(episodes, name) for name in ("tail_returns", "tail_log_weights")}
    chosen = pack(steps, episodes.labels)
    chosen = replace(chosen, **jax.tree.map(at_cuts, tails), discount=episodes.discount)
    if episodes.tail_returns is not None or episodes.discount != 1:
        discount = episodes.discount if episodes.tail_returns is None else None
        mean_return = chosen.returns(discount).mean()
        chosen = replace(chosen, metrics=replace(chosen.metrics, mean_return=mean_return))
    if origin := episodes.origin:
        place = origin.place
        origin = origin._replace(place=lambda step, role: place(int(places[step]), role))
    log, known = part_of(episodes, whole)
    assign(chosen, origin=origin, part=Part(log, known[numbers]))
    return chosen


def _check_labels(steps: Steps, labels: Labels) -> None:
    if not isinstance(labels, Labels):
        raise TypeError(f"labels must be mcjax.Labels, got {type(labels).__name__}.")
    named = {"states": labels.states, "last_states": labels.states, "actions": labels.actions}
    for name, known in named.items():
        if known is not None:
            numbers, remedy = getattr(steps, name), f"there are only {len(known)} labels"
            checks.check_entries(name, numbers, numbers >= len(known), remedy)


@unguarded
def pack(steps: Steps, labels: Labels | None = None) -> Episodes:
    """Give each lane a run of whole episodes. The steps must have been checked."""
    lanes, lasts, count = Packing.holding(steps.lengths), steps.lasts, len(steps.lengths)

    whole, real = np.int32, jnp.result_type(float)

    flags, next_states = np.full(len(steps.states), ACTIVE, np.int8), np.roll(steps.states, -1)
    unobserved = steps.last_states < 0
    flags[steps.firsts] |= FIRST
    flags[lasts] |= np.where(steps.terminated, TERMINATED, CUT) | UNOBSERVED * unobserved
    next_states[lasts] = np.where(unobserved, steps.states[lasts], steps.last_states)
    counts = count, len(flags), count - steps.terminated.sum()
    num_episodes, num_steps, num_cut = map(jnp.int32, counts)
    mean_return = jnp.asarray(steps.rewards.sum(dtype=float) / count, float)
    ours, theirs = threads.in_parallel(
        lambda: {
            "states": lanes.pack(steps.states, whole),
            "rewards": lanes.pack(steps.rewards, real),
            "next_states": lanes.pack(next_states, whole),
        },
        lambda: {
            "actions": lanes.pack(steps.actions, whole),
            "behavior_probs": lanes.pack(steps.behavior_probs, real, padding=1),
            "flags": lanes.pack(flags, np.int8),
        },
    )
    return Episodes(
        **jax.device_put(ours | theirs),
        tail_returns=None,
        tail_log_weights=None,
        num_rows=jnp.int32(lanes.num_rows),
        may_revisit=jnp.bool(True),
        discount=jnp.ones(()),
        metrics=Metrics(num_episodes, num_steps, num_cut, mean_return, jnp.zeros(())),
        fault=Fault.of(),
        size=count,
        labels=labels,
    )
