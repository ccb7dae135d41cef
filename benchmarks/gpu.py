"""A GPU beside a CUDA kernel and its own host: `python -m benchmarks.gpu [PART ...]`.

It needs CuPy. Without a GPU it counts the kernels and the host's waits that an H100 would have.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import mcjax as mc
from benchmarks import machine, meadow
from benchmarks.rows import control, gym, lake, off_policy, prediction
from benchmarks.speed import timed
from benchmarks.tasks import icu_sepsis, random_mdp
from mcjax.backend import sizes, threads

ROWS = {
    "Prediction, FrozenLake 8x8, uniform": lambda: prediction(lake(), 2**27),
    "Prediction, Taxi, epsilon 0.1": lambda: prediction(gym("Taxi-v4"), 2**27, 0.1),
    "Prediction, ICU-Sepsis, uniform": lambda: prediction(icu_sepsis()[0], 2**26),
    "Prediction, 100,000 states": lambda: prediction(
        random_mdp(0, 100_000, 8, 8, stop=0.02, discount=0.99, max_steps=200), 2**25
    ),
    "Weighted off-policy, Blackjack": lambda: off_policy(mc.envs.Blackjack(), 2**30),
    "Prediction, a step function": lambda: prediction(meadow.tables(), 2**26, in_meadow=True),
    "4,096 control runs, FrozenLake 8x8": lambda: control(
        lake(), 2**16, num_runs=4096, allowed_loss=0.2
    ),
}


def speed(run, num_episodes, repeats=3):
    """Billion steps a second, of a `run` that is compiled already."""
    return statistics.median(np.divide(*timed(run, num_episodes, n)) for n in range(repeats)) / 1e9


def speed_on(platform, row, repeats=3):
    with jax.default_device(jax.devices(platform)[0]):
        row.run(row.num_episodes if row.num_runs == 1 else row.num_episodes // 4, 0)
        return speed(row.run, row.num_episodes, repeats)


def time_rows():
    from benchmarks.cuda_opponent import opponent

    print(
        "| Row | GPU | host | CUDA | x host | x CUDA | first call | repeats |\n"
        + "| --- " * 8
        + "|"
    )
    for name, build in ROWS.items():
        row, cuda = build(), np.nan
        is_sweep = row.num_runs > 1
        first_call = timed(row.run, 100 if is_sweep else sizes.ACCELERATED_EPISODES, 0)[1]
        result = row.run(row.num_episodes, 0)[0]
        row.check(result)
        repeats = np.array_equal(result.q, row.run(row.num_episodes, 0)[0].q, equal_nan=True)
        ours = speed(row.run, row.num_episodes, 1 if is_sweep else 3)
        less = {"num_runs": 256} if is_sweep else {"num_episodes": row.num_episodes // 8}
        host = speed_on("cpu", row._replace(**less), 1 if is_sweep else 3)
        if not (is_sweep or row.job.off_policy or row.job.in_meadow):
            kernel = opponent(row.env, row.job)
            row.check_opponent(kernel(row.num_episodes, 0)[0])
            cuda = speed(kernel, row.num_episodes)
        figures = " | ".join(f"{x:.2f}" for x in (ours, host, cuda, ours / host, ours / cuda))
        print(f"| {name} | {figures.replace('nan', '')} | {first_call:.0f} s | {repeats} |")


def check_resuming():
    row = prediction(lake(), 2**24)
    job = jax.random.key(0), row.env, row.algorithm
    with tempfile.TemporaryDirectory() as folder:
        for count in (row.num_episodes // 3, row.num_episodes):
            resumed = mc.train(*job, num_episodes=count, checkpoint=Path(folder, "run.npz"))
    whole = mc.train(*job, num_episodes=row.num_episodes)
    np.testing.assert_array_equal(resumed.q, whole.q)
    print("A resumed run equals an unbroken one.")


def try_sizes():
    row, chosen = prediction(lake(), 2**26), sizes.WIDE
    for lanes, chunk_rows in ((2**17, 1600), (chosen.lanes, chosen.chunk_rows), (2**19, 232)):
        with mock.patch.object(sizes, "WIDE", chosen._replace(lanes=lanes, chunk_rows=chunk_rows)):
            print(f"{lanes:,} lanes of {chunk_rows} rows: {speed_on('gpu', row):.2f}")


def find_least_work():
    """Where the GPU overtakes its host, on each side of the sizes at which mcjax moves to it."""
    episodes, runs = sizes.ACCELERATED_EPISODES, sizes.ACCELERATED_RUNS
    rows = {}
    for count in (episodes // 4, episodes, episodes * 4):
        rows[f"{count:,} episodes of FrozenLake 8x8"] = prediction(lake(), count)
        rows[f"{count:,} episodes of Blackjack"] = off_policy(mc.envs.Blackjack(), count)
    for count in (runs // 4, runs):
        rows[f"{count:,} control runs"] = control(lake(), 2**14, num_runs=count)
    for name, row in rows.items():
        gpu, host = (speed_on(where, row, 1 if row.num_runs > 1 else 3) for where in ("gpu", "cpu"))
        print(f"{name}: GPU {gpu:.2f}, host {host:.2f}")


def count_kernels():
    from benchmarks import kernels

    def learn(keys, env, algorithm):
        def one(key):
            return mc.train(key, env, algorithm, num_episodes=2**26).q

        if len(keys) == 1:
            return one(keys[0])
        with mock.patch.object(sizes, "for_one_run", return_value=sizes.NARROW):  # as in a sweep
            return jax.vmap(one)(keys)

    for env, tables in ((lake(),) * 2, (meadow.Meadow(), meadow.tables())):
        uniform = mc.Prediction(mc.uniform_policy(tables.legal_actions))
        for algorithm, runs in ((uniform, 1), (mc.OnPolicyControl(), sizes.ACCELERATOR_GROUP_RUNS)):
            print(f"\n{type(algorithm).__name__} on {type(env).__name__}, {runs:,} at once")
            keys = jax.random.split(jax.random.key(0), runs)
            print(*kernels.outline(kernels.compile_for_h100(learn, keys, env, algorithm)), sep="\n")


PARTS = {"rows": time_rows, "resume": check_resuming, "sizes": try_sizes, "least": find_least_work}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parts = parser.parse_args().parts or PARTS
    if jax.default_backend() == "cpu":
        return count_kernels()
    with jax.default_device("cpu"):
        print(f"{machine.describe()}; the host has {threads.num_threads()} cores")
    print("Speeds are billion steps a second.")
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
