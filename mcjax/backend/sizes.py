"""How much work goes together, on each kind of device."""

from typing import NamedTuple

import jax

# Larger batches gain no speed, and would delay progress reports.
LARGEST_BATCH = 2**16

# The least and the most steps in a share of a stage. Stages hold several copies of the tables, so
# very large ones have none.
STAGE_SHARE_STEPS, MOST_STAGED_PAIRS = (2**17, 2**20), 2**20


class Sizes(NamedTuple):
    lanes: int  # the most episodes that run at once
    episodes_a_lane: int  # with fewer, lanes would mostly wait for the longest episode
    chunk_rows: int  # steps that each lane samples before they reach the tables
    share_steps: int  # the most steps in a share that starts from nothing
    group_runs: int  # the most runs of a sweep that one call takes on one device
    group_pairs: int  # and the most table entries that they may have between them


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def for_device() -> Sizes:
    # The accelerator sizes are a guess that no measurement backs yet.
    if on_cpu():
        return Sizes(128, 8, 1280, 2**22, 32, 2**16)
    return Sizes(2**13, 1, 512, 2**25, 32, 2**22)
