"""Work that tests also run in other processes: `python -m tests.workloads KIND OUT [...]`."""

import json
import sys

import jax
import numpy as np

import mcjax as mc
from benchmarks.tasks import random_mdp
from mcjax.storage import checkpoint
from mcjax.training import scheduler

GRID = {"discount": [0.5, 0.9], "epsilon": [0.05, 0.1, 0.3]}


def build(discount=0.9, epsilon=0.1):
    return random_mdp(0, discount=discount, max_steps=16), mc.OnPolicyControl(epsilon)


def sweep(grid=GRID, **options):
    options = {"num_seeds": 3, "num_episodes": 3000, **options}
    return mc.sweep(jax.random.key(0), build, grid, **options)


def train(**options):
    return mc.train(jax.random.key(0), *build(), **{"num_episodes": 3000, **options})


def assert_identical(first, second):
    """Bit for bit, but for the time taken."""
    names = ("q", "v", "policy", "visits", "q_stderr", "num_episodes", "num_steps", "history")
    for name in (*names, "state"):
        pair = (jax.tree.leaves(getattr(result, name)) for result in (first, second))
        for ours, theirs in zip(*pair, strict=True):
            np.testing.assert_array_equal(ours, theirs, name, strict=True)
    for metric in first.metrics if isinstance(first, mc.Sweep) else ():
        np.testing.assert_array_equal(first.curve(metric).runs, second.curve(metric).runs, metric)


def main(kind, out, options="{}", address=None, process=None):
    if address:
        jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    # Saving all the time makes a kill likely to land in a write.
    checkpoint.INTERVAL_SECONDS, checkpoint.LARGEST_SHARE, scheduler.SLICE_SECONDS = 0, 1, 0.02
    mc.save(globals()[kind](**json.loads(options)), out)
    print(jax.device_count())


if __name__ == "__main__":
    main(*sys.argv[1:])
