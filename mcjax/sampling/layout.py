"""The shapes of the buffers that episodes are sampled into."""

from typing import Any, NamedTuple

from mcjax.backend import limits
from mcjax.backend.sizes import Sizes
from mcjax.core.rows import BLOCK_ROWS, largest_block
from mcjax.envs import Env
from mcjax.sampling.behavior import Behavior


class Layout(NamedTuple):
    lanes: int
    rows: int
    window: int  # no episode starts after this row, so that all of them finish

    @property
    def is_whole(self) -> bool:
        """Whether every episode of the batch fits, so that one chunk is enough."""
        return self.window == self.rows

    @property
    def block(self) -> int:
        """Rows that share one draw of random bits. A lone episode should not wait for many."""
        return 32 if self.lanes > 1 else 16


class Needs(NamedTuple):
    """What the episodes of a task and a behaviour ask of a layout."""

    longest: int  # the most rows of an episode
    states_that_fit: int  # of the environment's own, in one buffer
    rows_a_cut: int | None  # a lane keeps a state for each cut, if tails are followed
    sizes: Sizes

    @staticmethod
    def of(env: Env, behavior: Behavior, one_state: Any, sizes: Sizes) -> Needs:
        rows_a_cut = env.max_steps if behavior.follow_tails else None
        longest = behavior.longest_episode(env.max_steps)
        return Needs(
            longest, sizes.state_room * limits.states_that_fit(one_state), rows_a_cut, sizes
        )


def whole_layout(num_episodes: int, needs: Needs) -> Layout:
    """Room for `num_episodes` episodes at their longest."""
    lanes = _lanes(num_episodes, needs)
    rows = _round_up(-(-num_episodes // lanes) * needs.longest, lanes)
    return Layout(lanes, rows, rows)


def chunk_layout(num_pairs: int, needs: Needs, batch_size: int, *, exact: bool) -> Layout:
    """Room for a cache-sized share of a batch, yet enough to pay for a pass over the tables.

    `batch_size` is that of every batch if `exact`, and otherwise a typical one.
    """
    chosen, lanes, longest = needs.sizes, _lanes(batch_size, needs), needs.longest
    steps = max(chosen.chunk_rows * lanes, min(2 * num_pairs, 2**22))
    if needs.rows_a_cut:
        steps = min(steps, needs.states_that_fit * needs.rows_a_cut)
    rows = _round_up(max(steps // lanes, longest) + longest, lanes, largest_block())
    limits.check_buffer_size(rows * lanes, "Lower max_steps")
    chunk = Layout(lanes, rows, rows - longest)
    return min(chunk, whole_layout(batch_size, needs)) if exact else chunk


def check_room(layout: Layout, needs: Needs, remedy: str) -> None:
    limits.check_buffer_size(slots := layout.rows * layout.lanes, remedy)
    if needs.rows_a_cut:
        limits.check_room_for_states(slots / needs.rows_a_cut / needs.states_that_fit, remedy)


def _lanes(num_episodes: int, needs: Needs) -> int:
    chosen, longest = needs.sizes, needs.longest
    useful = max(num_episodes // chosen.episodes_a_lane, min(num_episodes, 16))
    # Each lane needs room for the longest episode, so a generous max_steps means fewer lanes.
    rows = _round_up(max(chosen.chunk_rows, longest) + longest, chosen.lanes, largest_block())
    affordable = min(2 * chosen.chunk_rows * chosen.lanes // longest, chosen.slots // rows)
    # So does a large state, since a lane draws a start for each row of a block.
    affordable = max(min(affordable, needs.states_that_fit // BLOCK_ROWS), 1)
    return 2 ** (min(chosen.lanes, useful, affordable).bit_length() - 1)


def _round_up(rows: int, lanes: int, block: int = BLOCK_ROWS) -> int:
    # A single episode gets small blocks, so that its few steps do not pay for a large one.
    if lanes == 1 and rows < 2**12:
        return rows + (16 - rows) % 32
    return rows + -rows % block
