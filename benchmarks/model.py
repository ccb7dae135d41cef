"""The log's model and `Planning`, against exact values: `python -m benchmarks.model [SEED]`.

The logs have no behaviour probabilities. The verdict's thresholds were chosen on other seeds, and
without the tasks that have a star.
"""

import sys
from typing import NamedTuple

import jax
import numpy as np

import mcjax as mc
from benchmarks.coverage import optimal_policy
from benchmarks.rows import gym
from benchmarks.tasks import icu_sepsis, merged, random_mdp

LOGS = 40


class Case(NamedTuple):
    name: str
    env: mc.MDP
    behavior: np.ndarray
    target: np.ndarray
    sizes: tuple[int, ...]
    merge: int = 1  # how many states the log shows as one


def mixed(env, share, behavior=None):
    behavior = np.asarray(mc.uniform_policy(env.legal_actions)) if behavior is None else behavior
    return (1 - share) * behavior + share * optimal_policy(env, behavior)


def cases():
    def optimal(name, env, share, *sizes):
        return Case(name, env, mixed(env, share), mixed(env, 1), sizes)

    yield optimal("FrozenLake, uniform", gym("FrozenLake-v1"), 0, 500, 5000)
    yield optimal("FrozenLake, 70% optimal", gym("FrozenLake-v1"), 0.7, 200, 2000)
    yield optimal("Taxi, 70% optimal", gym("Taxi-v4"), 0.7, 100, 2000)
    yield optimal("Blackjack, uniform", mc.envs.Blackjack(), 0, 500, 5000)
    yield optimal("FrozenLake 8x8, 50% optimal *", gym("FrozenLake8x8-v1"), 0.5, 300, 3000)
    wide = random_mdp(7, 100, 6, stop=0.03, discount=0.97, max_steps=100)
    yield optimal("Random MDP, uniform *", wide, 0, 100, 1000)
    env, clinicians = icu_sepsis()
    usual = np.asarray(mc.exact_values(env, clinicians).policy)
    yield Case("ICU-Sepsis, 50% optimal target", env, usual, mixed(env, 0.5, usual), (1000, 5000))
    yield Case("ICU-Sepsis", env, usual, mixed(env, 1, usual), (5000, 20_000))
    env = random_mdp(3, 20, stop=0.1, discount=0.95, max_steps=200)
    target = np.repeat(np.eye(3)[[0, 1, 2, 1, 0]], 4, 0)
    yield Case("Random MDP, states merged *", env, mixed(env, 0), target, (2000,), merge=4)


def logs(env, behavior, size, count, seed):
    for key in jax.random.split(jax.random.fold_in(jax.random.key(seed), size), count):
        yield mc.rollout(key, env, mc.Behavior(behavior, follow_tails=False), num_episodes=size)


def coverage(seed):
    print(
        "| Log | Episodes | Error | Cover | Reliable | Cover if reliable |\n" + "| --- " * 6 + "|"
    )
    trusted = []
    for name, env, behavior, target, sizes, merge in cases():
        exact, options = mc.exact_values(env, target).start_value, {"discount": env.discount}
        for size in sizes:
            found = []
            for log in logs(env, behavior, size, LOGS, seed):
                report = mc.evaluate(
                    merged(log, merge), target[::merge], estimator="model", **options
                )
                low, high = report.interval
                found.append((report.value - exact, low <= exact <= high, report.reliable))
            errors, covered, reliable = np.transpose(found)
            trusted += list(covered[reliable > 0])
            print(
                f"| {name} | {size:,} | {np.sqrt(np.nanmean(errors**2)):.3f} "
                f"| {covered.mean():.0%} | {reliable.mean():.0%} "
                f"| {covered @ reliable:.0f}/{reliable.sum():.0f} |",
                flush=True,
            )
    print(f"\nOf {len(trusted):,} reliable reports, {np.mean(trusted):.1%} cover (goal: 93%).\n")
    return np.mean(trusted) >= 0.93


def planning(seed):
    for name, size in (("FrozenLake-v1", 5000), ("Taxi-v4", 500)):
        env = gym(name)
        fits = (
            mc.fit(x, mc.Planning(), discount=0.99)
            for x in logs(env, mixed(env, 0), size, LOGS, seed)
        )
        values = np.array([mc.exact_values(env, fit.policy).start_value for fit in fits])
        losses = 1 - values / mc.solve(env).start_value
        print(f"{name}: {(losses < 0.01).sum()} of {LOGS} within 1%, worst {losses.max():.1%}.")
    env, clinicians = icu_sepsis()
    usual, values, shown = np.asarray(mc.exact_values(env, clinicians).policy), [], []
    for log in logs(env, usual, 40_000, 10, seed):
        first, second = log.split()
        fitted = mc.fit(first, mc.Planning(), action_mask=env.legal_actions)
        both = mc.compare(second, {"old": usual, "new": fitted}, estimator="model")
        values.append(mc.exact_values(env, fitted.policy).start_value)
        shown.append((both.difference("new", "old").interval[0] > 0, both.reliable))
    above, reliable = np.transpose(shown)
    print(
        f"ICU-Sepsis: {min(values):.3f} to {max(values):.3f}, where the clinicians earn "
        f"{mc.exact_values(env, usual).start_value:.3f}. The interval of the gain is above 0 in "
        f"{above.sum()} of 10 logs, and {(above & reliable).sum()} of those are reliable."
    )


def main(seed=100):
    covers = coverage(int(seed))
    planning(int(seed))
    return int(not covers)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
