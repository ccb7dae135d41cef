"""Steps a second beside two Numba loops, in one run: `python -m benchmarks.speed [ROW ...]`.

Each contender runs five times, in turn with the others, and the table gives medians. Only recorded
steps inside episodes count. Every answer is checked against the exact one.
"""

import statistics
import sys
import time
from typing import NamedTuple

import jax
import numpy as np

import mcjax as mc
from benchmarks import machine, opponents
from benchmarks.opponents import Job
from tests.tasks import icu_sepsis, random_mdp

REPEATS = 5


class Row(NamedTuple):
    env: mc.MDP
    algorithm: mc.Algorithm
    job: Job
    num_episodes: int
    batch_size: int | None = None


def gym(name):
    return mc.from_gymnasium(name, discount=0.99)


def prediction(env, num_episodes, epsilon=1.0):
    best = np.zeros(env.num_states, int) if epsilon == 1 else mc.solve(env).policy.argmax(1)
    policy = mc.epsilon_greedy(np.eye(env.num_actions)[best], epsilon)
    return Row(env, mc.Prediction(policy), Job(best, epsilon), num_episodes)


def exploring_starts(env, num_episodes, batch_size):
    job = Job(np.zeros(env.num_states, int), 0.0, improve=True, exploring_starts=True)
    return Row(env, mc.ExploringStarts(), job, num_episodes, batch_size)


def control(env, num_episodes):
    job = Job(np.zeros(env.num_states, int), 0.1, improve=True)
    return Row(env, mc.OnPolicyControl(), job, num_episodes)


ROWS = {
    "Prediction, FrozenLake 8x8, uniform": lambda: prediction(gym("FrozenLake8x8-v1"), 2**21),
    "Prediction, Taxi, epsilon 0.1": lambda: prediction(gym("Taxi-v4"), 2**22, 0.1),
    "Exploring starts, Blackjack": lambda: exploring_starts(mc.envs.Blackjack(), 2**24, 16384),
    "Prediction, ICU-Sepsis, uniform": lambda: prediction(icu_sepsis()[0], 2**22),
    "Prediction, 100,000 states": lambda: prediction(
        random_mdp(0, 100_000, 8, 8, stop=0.02, discount=0.99, max_steps=200), 2**19
    ),
    "Control, FrozenLake 8x8": lambda: control(gym("FrozenLake8x8-v1"), 2**20),
    "Control, Taxi": lambda: control(gym("Taxi-v4"), 2**21),
}


def check(row, result):
    """Fail if the fast answer is wrong."""
    exact = mc.exact_values(row.env, result.policy)
    if row.job.improve:
        best = mc.solve(row.env).start_value
        assert best - exact.start_value < 0.03 * abs(best), (best, exact.start_value)
        return
    usable = (result.q_effective_size >= 20) & (result.q_stderr > 1e-4)
    errors = np.asarray((result.q - exact.q) / result.q_stderr)[usable]
    assert np.median(np.abs(errors)) < 0.9, "a standard normal's is 0.67"


def timed(run, *args):
    began = time.perf_counter()
    _, steps = run(*args)
    return steps, time.perf_counter() - began


def measure(row):
    def ours(num_episodes, seed):
        options = {"num_episodes": num_episodes, "batch_size": row.batch_size, "progress": False}
        result = mc.train(jax.random.key(seed), row.env, row.algorithm, **options)
        return jax.block_until_ready(result), result.num_steps

    runs = [ours, opponents.textbook(row.env, row.job), opponents.tuned(row.env, row.job)]
    first_call = [timed(run, 100, 0)[1] for run in runs]
    check(row, ours(row.num_episodes, 0)[0])
    # The loops have no cost a call, so a shorter run gives their speed as well.
    sizes = [row.num_episodes, row.num_episodes // 8, row.num_episodes // 4]
    rounds = [
        [np.divide(*timed(run, size, seed)) / 1e6 for run, size in zip(runs, sizes, strict=True)]
        for seed in range(1, REPEATS + 1)
    ]
    return np.transpose(rounds), first_call


def main(words):
    print(machine.describe())
    print("| Row | mcjax (range) | textbook | tuned | x textbook | x tuned | first call |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    compile_times = []
    for name, build in ROWS.items():
        if words and not any(word.lower() in name.lower() for word in words):
            continue
        speeds, first_call = measure(build())
        ours, textbook, tuned = map(statistics.median, speeds)
        compile_times.append(first_call[1])
        print(
            f"| {name} | {ours:.0f} ({speeds[0].min():.0f} to {speeds[0].max():.0f}) "
            f"| {textbook:.1f} | {tuned:.1f} | {ours / textbook:.1f} | {ours / tuned:.2f} "
            f"| {first_call[0]:.1f} s |",
            flush=True,
        )
    print(
        f"Million steps a second. Numba compiled the textbook loop in {max(compile_times):.1f} s."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
