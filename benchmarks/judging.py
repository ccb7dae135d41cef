"""The control defaults on a collection of tasks: `python -m benchmarks.judging`.

It prints each run's loss, as a share of the optimum's size or, if that is smaller, of its lead over
random play. A mark `!` says that the run had a diagnosis. `--without` leaves out each aid in turn.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

import mcjax as mc
from benchmarks import machine
from benchmarks.collection import JUDGING, TUNING, as_step_function
from mcjax.backend import threads

HALVES = {"judging": JUDGING, "tuning": TUNING}
ALGORITHMS = (mc.ExploringStarts, mc.OnPolicyControl, mc.OffPolicyControl, mc.MCBasic)

# What takes the place of each aid.
WITHOUT = {
    "nothing": {},
    "forgetting": {"forgetting": 0},
    "ties": {"ties": "keep"},
    "smoothing": {"smoothing": None},
    "batch_growth": {"batch_growth": 0},
    "lag": {"lag": 0},
    "sequential": {"sequential": True},
    "at_cut": {"at_cut": "keep"},
    "epsilon": {"epsilon": mc.schedules.Power(start=0.1, floor=0.1)},
    "warm_up": {"warm_up": 0.0},
}


class Outcome(NamedTuple):
    loss: float
    diagnosed: bool
    seconds: float

    def __str__(self):
        return f"{100 * self.loss:.1f}{'!' * self.diagnosed}"


def value_of(env, policy):
    try:
        return mc.exact_values(env, policy).start_value
    except ValueError:  # it never ends, and keeps paying
        return -np.inf


def loss_of(env, policy):
    best = mc.solve(env).start_value
    lead = best - value_of(env, mc.uniform_policy(env.legal_actions))
    return max(best - value_of(env, policy), 0) / min(abs(best), lead)


def run(build, algorithm, args):
    """An `Outcome` for each seed."""
    task = env = build()
    if args.step_functions:
        task = as_step_function(env, reset_to=not hasattr(algorithm, "epsilon"))
    options = {"num_episodes": args.episodes, "progress": False}
    results = [mc.train(jax.random.key(n), task, algorithm, **options) for n in range(args.seeds)]
    return [Outcome(loss_of(env, r.policy), bool(r.diagnosis), r.seconds) for r in results]


def summary(outcomes):
    loss, diagnosed, _ = map(np.array, zip(*outcomes, strict=True))
    near, far = loss <= 0.02, loss > 0.1
    return (
        f"of {len(loss)} runs, {(loss <= 0.01).sum()} within 1%, {near.sum()} within 2% "
        f"({diagnosed[near].sum()} diagnosed), {far.sum()} over 10% off "
        f"({diagnosed[far].sum()} diagnosed)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=HALVES)
    parser.add_argument("words", nargs="*", help="only the tasks with one of these in their name")
    parser.add_argument("--step-functions", action="store_true", help="in place of tables")
    parser.add_argument("--without", nargs="*", choices=WITHOUT, help="for OnPolicyControl")
    parser.add_argument("--episodes", type=int, default=2**21)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    columns = {kind.__name__: kind() for kind in ALGORITHMS}
    if args.without is not None:
        columns = {aid: mc.OnPolicyControl(**WITHOUT[aid]) for aid in args.without or WITHOUT}
    tasks = {
        name: build
        for name, build in HALVES[args.half].items()
        if not args.words or any(word.lower() in name.lower() for word in args.words)
    }
    print(machine.describe())
    print("| Task |", " | ".join(columns), "|\n|" + " --- |" * (len(columns) + 1))
    found = {column: [] for column in columns}
    with ThreadPoolExecutor(threads.num_threads()) as pool:
        rows = {
            name: [pool.submit(run, build, algorithm, args) for algorithm in columns.values()]
            for name, build in tasks.items()
        }
        for name, futures in rows.items():
            cells = [future.result() for future in futures]
            print(f"| {name} |", " | ".join(" ".join(map(str, c)) for c in cells), "|", flush=True)
            for outcomes, cell in zip(found.values(), cells, strict=True):
                outcomes += cell
    for column, outcomes in found.items():
        print(f"{column}: {summary(outcomes)}")


if __name__ == "__main__":
    main()
