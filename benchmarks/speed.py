"""Steps a second beside hand-written loops: `python -m benchmarks.speed [WORD ...]`.

Each row has a fresh process. Its contenders run five times, in turn, and the table gives medians.
mcjax also runs with a quarter and a sixteenth of the episodes, since a call has a fixed cost.
Only recorded steps inside episodes count. The answers are checked against the exact ones.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks import machine
from benchmarks.rows import ROWS, TASK_SEED, generated
from mcjax.backend import threads

REPEATS = 5


class Measured(NamedTuple):
    speeds: np.ndarray  # [contender, repeat], million steps a second
    first_calls: list[float]  # [contender], seconds
    peak_bytes: int  # of the process, before any opponent is loaded


def timed(run, *args):
    began = time.perf_counter()
    _, steps = run(*args)
    return steps, time.perf_counter() - began


def on_every_core(run, num_runs):
    def run_all(num_episodes, seed):
        seeds = range(seed * num_runs, (seed + 1) * num_runs)
        with ThreadPoolExecutor(threads.num_threads()) as pool:
            tables, steps = zip(*pool.map(run, [num_episodes] * num_runs, seeds), strict=True)
        return tables[0], sum(steps)

    return run_all if num_runs > 1 else run


def measure(name):
    row = ROWS[name]()
    first_calls = [timed(row.run, 100, 0)[1]]
    result, peak = row.run(row.num_episodes, 0)[0], machine.peak_bytes()
    row.check(result)

    from benchmarks import opponents, plain

    loops = [build(row.env, row.job) for build in (opponents.textbook, opponents.tuned)]
    # The loops have no cost a call, so a shorter run gives their speed as well.
    others = [(on_every_core(loop, row.num_runs), row.num_episodes // 4) for loop in loops]
    if name == next(iter(ROWS)):
        others += [
            (plain.padded_jax(row.env), 2**14),
            (plain.python_loop("FrozenLake8x8-v1", 0.99), 2**10),
        ]
    for run, size in others:
        first_calls.append(timed(run, 100, 0)[1])
        row.check_opponent(run(size, 0)[0])
    ours = [(row.run, row.num_episodes // share) for share in (1, 4, 16)]
    rounds = [
        [np.divide(*timed(run, size, seed)) / 1e6 for run, size in ours + others]
        for seed in range(1, REPEATS + 1)
    ]
    return Measured(np.transpose(rounds), first_calls, peak)


def main(words):
    print(machine.describe())
    print(f"With TASK_SEED={TASK_SEED}, the generated task is {generated()}.")
    columns = (
        "mcjax (range) | 1/4, 1/16 | textbook | tuned | x textbook | x tuned | first call | GB"
    )
    print(f"| Row | {columns} |\n" + "| --- " * 9 + "|")
    against_tuned, notes = [], []
    for name in ROWS:
        if words and not any(word.lower() in name.lower() for word in words):
            continue
        speeds, first_calls, peak = machine.in_fresh_process(measure, name)
        ours, quarter, sixteenth, textbook, tuned, *slower = map(statistics.median, speeds)
        against_tuned.append(ours / tuned)
        print(
            f"| {name} | {ours:.0f} ({speeds[0].min():.0f} to {speeds[0].max():.0f}) "
            f"| {quarter:.0f}, {sixteenth:.0f} "
            f"| {textbook:.1f} | {tuned:.1f} | {ours / textbook:.1f} | {ours / tuned:.2f} "
            f"| {first_calls[0]:.1f} s ({first_calls[1]:.1f}) | {peak / 1e9:.1f} |",
            flush=True,
        )
        if slower:
            notes.append(
                "In the first row, padded JAX makes {:.1f} and Python {:.2f}.".format(*slower)
            )
    mean = statistics.geometric_mean(against_tuned)
    print(f"\nMillion steps a second. The geometric mean of x tuned is {mean:.2f}.", *notes)


if __name__ == "__main__":
    main(sys.argv[1:])
