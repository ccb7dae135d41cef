"""How much work goes together, on each kind of device. docs/performance.md has the measurements."""

from typing import NamedTuple

from mcjax.backend import placement

MAX_STEP_SLOTS = 2**28

# Larger batches gain no speed, and would delay progress reports.
LARGEST_BATCH = 2**16

# The least and the most steps in a share of a stage. Longer shares are a little faster, but seem
# to learn less on noisy tasks. Stages copy the tables, so very large ones have none.
STAGE_SHARE_STEPS, MOST_STAGED_PAIRS = (2**17, 2**20), 2**20

# Estimates of the least work that an accelerator does faster than its host: the episodes of a run
# whose order is free, those of one batch, and the runs of a sweep.
ACCELERATED_EPISODES, ACCELERATED_BATCH, ACCELERATED_RUNS = 2**22, 2**17, 2**9

_BYTES_A_SLOT = 128  # at most, which is for every-visit sums


class Sizes(NamedTuple):
    """Those of one run."""

    lanes: int  # the most episodes that run at once
    episodes_a_lane: int  # with fewer, lanes would mostly wait for the longest episode
    chunk_rows: int  # steps that each lane samples before they reach the tables
    share_steps: int  # the most steps in a share that starts from nothing
    first_batch: int  # the episodes that such a run begins with
    slots: int = MAX_STEP_SLOTS  # the most steps that memory holds
    state_room: int = 1  # in units of `limits.states_that_fit`


# For a core, and for a run that shares an accelerator with thousands of others.
NARROW = Sizes(128, 8, 1280, 2**22, 256)
WIDE = Sizes(2**18, 1, 768, 2**29, 2**16, state_room=8)

GROUP_RUNS, GROUP_PAIRS = 32, 2**16
ACCELERATOR_GROUP_RUNS = 2**12


def for_one_run(num_episodes: int | None = None) -> Sizes:
    """For a run that has the device to itself. Compiled code that knows its length says so."""
    if placement.on_cpu():
        return NARROW
    lanes = WIDE.lanes if num_episodes is None else min(max(num_episodes // 16, 128), WIDE.lanes)
    return WIDE._replace(lanes=lanes, slots=min(_accelerator_slots(), MAX_STEP_SLOTS))


def runs_at_once(num_pairs: int, slots_a_run: int) -> int:
    """How many runs one call takes on one device."""
    if placement.on_cpu():
        return min(max(GROUP_PAIRS // num_pairs, 1), GROUP_RUNS)
    # Two groups are under way, and a pair with its working copies takes as much as eight steps.
    fitting = _accelerator_slots() // (slots_a_run + 16 * num_pairs)
    return min(max(fitting, 1), ACCELERATOR_GROUP_RUNS)


def _accelerator_slots() -> int:
    memory = placement.devices()[0].memory_stats() or {}
    return memory.get("bytes_limit", MAX_STEP_SLOTS * _BYTES_A_SLOT) // _BYTES_A_SLOT
