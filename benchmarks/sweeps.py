"""The time and memory of whole sweeps: `python -m benchmarks.sweeps [WORD ...]`.

Each has a fresh process, so its time includes compilation.
"""

import sys
import time

import jax

import mcjax as mc
from benchmarks import machine
from benchmarks.rows import gym, lake
from benchmarks.tasks import icu_sepsis

FIVE_BY_FIVE = {
    "epsilon": [0.01, 0.03, 0.1, 0.2, 0.4],
    "step_size": [0.001, 0.003, 0.01, 0.03, 0.1],
}
ONE = {"epsilon": [0.1], "step_size": [None]}

SWEEPS = {
    "FrozenLake 8x8, 5 x 5 x 100 seeds": (lake, FIVE_BY_FIVE, 100, 10_000),
    "Taxi, 5 x 5 x 100 seeds": (lambda: gym("Taxi-v4"), FIVE_BY_FIVE, 100, 10_000),
    "ICU-Sepsis, 5 x 5 x 10 seeds": (lambda: icu_sepsis()[0], FIVE_BY_FIVE, 10, 10_000),
    "FrozenLake 8x8, 1,000 seeds": (lake, ONE, 1000, 1000),
    "FrozenLake 8x8, 10,000 seeds": (lake, ONE, 10_000, 1000),
}


def measure(name):
    make_env, grid, num_seeds, num_episodes = SWEEPS[name]
    env = make_env()

    def build(epsilon, step_size):
        return env, mc.OnPolicyControl(epsilon, step_size=step_size)

    def run(**options):
        began = time.perf_counter()
        runs = mc.sweep(
            jax.random.key(0), build, grid, num_episodes=num_episodes, progress=False, **options
        )
        return runs, time.perf_counter() - began

    runs, seconds = run(num_seeds=num_seeds)
    assert (runs.num_episodes == num_episodes).all()
    assert (runs.curve().runs <= runs.optimum[..., None, None] + 1e-4).all()
    peak, fewer = machine.peak_bytes(), max(num_seeds // 10, 2)
    scored, unscored = (
        run(num_seeds=fewer, exact=exact, points=runs.episodes)[1] for exact in (True, False)
    )
    return (
        f"{num_episodes:,} | {runs.num_steps.sum() / 1e6:,.0f} | {seconds:.1f} "
        f"| {1 - unscored / scored:.0%} | {peak / 1e9:.1f}"
    )


def main(words):
    print(machine.describe())
    print("| Sweep | Episodes a run | Million steps | Seconds | Exact scoring | Peak GB |")
    print("| --- " * 6 + "|")
    for name in SWEEPS:
        if not words or any(word.lower() in name.lower() for word in words):
            print(f"| {name} | {machine.in_fresh_process(measure, name)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
