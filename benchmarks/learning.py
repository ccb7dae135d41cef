"""How near the control algorithms come to the exact optimum: `python -m benchmarks.learning`.

`seeds` gives the final loss of ten seeds on each task, with the defaults. `time` gives the episodes
and seconds to a loss of 1%, default beside textbook.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

import mcjax as mc
from benchmarks import machine
from benchmarks.tasks import icu_sepsis
from mcjax.backend import threads

ALGORITHMS = (mc.ExploringStarts, mc.OnPolicyControl, mc.OffPolicyControl)
TEXTBOOK_LIMIT = 2**18


class Task(NamedTuple):
    build: Callable[[], mc.MDP]
    num_episodes: int = 2**21
    allowed_loss: float = 0.01


def gym(name, discount=0.99, **options):
    return Task(lambda: mc.from_gymnasium(name, discount=discount, **options))


STANDARD = {
    "FrozenLake 4x4": gym("FrozenLake-v1"),
    "FrozenLake 8x8": gym("FrozenLake8x8-v1"),
    "CliffWalking": gym("CliffWalking-v1"),
    "CliffWalking, discount 1": gym("CliffWalking-v1", 1.0),
    "Taxi": gym("Taxi-v4"),
    "Taxi, discount 1": gym("Taxi-v4", 1.0),
    "5x5 grid": Task(mc.envs.GridWorld),
    "Left racetrack": Task(mc.envs.Racetrack, 2**22, 0.02),
    "Right racetrack": Task(lambda: mc.envs.Racetrack("right"), 2**22, 0.02),
    "ICU-Sepsis": Task(lambda: icu_sepsis()[0], 2**24, 0.02),
}


def run(env, best, algorithm, num_episodes, seed):
    """The loss of the learned policy as a share of the optimum, and the seconds it took."""
    key = jax.random.key(seed)
    result = mc.train(key, env, algorithm, num_episodes=num_episodes, progress=False)
    try:
        value = mc.exact_values(env, result.policy).start_value
    except ValueError:  # the policy never ends
        value = -np.inf
    return max(best - value, 0) / abs(best), result.seconds


def final_losses(task, env, best, algorithm, num_seeds):
    one_seed = functools.partial(run, env, best, algorithm(), task.num_episodes)
    with ThreadPoolExecutor(threads.num_threads()) as pool:
        losses = np.array([loss for loss, _ in pool.map(one_seed, range(num_seeds))])
    return f"{(losses <= task.allowed_loss).sum()} ({losses.max():.2%})"


def time_to_one_percent(task, env, best, algorithm, num_seeds):
    def first_success(learner, limit):
        run(env, best, learner, 1, 0)
        for power in range(8, limit.bit_length()):
            runs = [run(env, best, learner, 2**power, seed) for seed in range(num_seeds)]
            loss, seconds = map(statistics.median, zip(*runs, strict=True))
            if loss <= 0.01:
                return f"2^{power}, {seconds:.2g} s"
            # A textbook run that loops for ever is slow as well as wrong.
            if learner.sequential and seconds > 1:
                break
        return f"not by 2^{power}"

    default = first_success(algorithm(), task.num_episodes)
    return f"{default} / {first_success(algorithm.textbook(), TEXTBOOK_LIMIT)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("seeds", "time"))
    parser.add_argument("words", nargs="*", help="only the tasks with one of these in their name")
    parser.add_argument("--seeds", type=int, help="by default 10, or 3 for time")
    args = parser.parse_args()
    measure = time_to_one_percent if args.table == "time" else final_losses
    num_seeds = args.seeds or (3 if args.table == "time" else 10)
    print(machine.describe())
    print("| Task |", " | ".join(algorithm.__name__ for algorithm in ALGORITHMS), "|")
    print("| --- | --- | --- | --- |")
    for name, task in STANDARD.items():
        if not args.words or any(word.lower() in name.lower() for word in args.words):
            env = task.build()
            best = mc.solve(env).start_value
            cells = [measure(task, env, best, algorithm, num_seeds) for algorithm in ALGORITHMS]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
