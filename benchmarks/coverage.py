"""How often intervals hold the exact value: `python -m benchmarks.coverage [SEED]`.

Each target mixes the optimal policy into the logging policy. The thresholds of the verdict and the
recommended estimator were chosen on other seeds than the default one.
"""

import sys
from typing import NamedTuple

import jax
import numpy as np

import mcjax as mc
from benchmarks.tasks import icu_sepsis, random_mdp

MIXES = (0.0, 0.1, 0.5, 1.0)
LOGS = {1_000: 200, 10_000: 100}  # episodes in a log: how many logs
HEADINGS = {
    "ordinary": "IS",
    "weighted": "WIS",
    "per_decision": "PD",
    "weighted_per_decision": "WPD",
    "discounting_aware": "DA",
    "weighted_discounting_aware": "WDA",
    "doubly_robust": "DR",
    "weighted_doubly_robust": "WDR",
    "model": "Model",
}


class Case(NamedTuple):
    task: str
    num_episodes: int
    mix: float
    exact: float
    reports: list[mc.Report]

    @property
    def reliable(self):
        return np.array([report.reliable for report in self.reports])

    @property
    def covered(self):
        low, high = np.transpose([report.interval for report in self.reports])
        return (low <= self.exact) & (self.exact <= high)


def tasks():
    env, clinicians = icu_sepsis()
    yield "ICU-Sepsis", env, mc.exact_values(env, clinicians).policy
    dense = random_mdp(0, states=20, stop=0.1, discount=0.95, max_steps=400)
    for name, env in (("Blackjack", mc.envs.Blackjack()), ("Random MDP", dense)):
        yield name, env, np.full((env.num_states, env.num_actions), 1 / env.num_actions)


def optimal_policy(env, behavior):
    """Among tied actions, it takes the one that `behavior` uses most."""
    q = mc.solve(env).q
    tied = q >= q.max(-1, keepdims=True) - 1e-9
    return np.eye(env.num_actions)[np.where(tied, behavior, -1).argmax(-1)]


def cases(seed, mixes=MIXES):
    for task, env, behavior in tasks():
        best = optimal_policy(env, behavior)
        for size, count in LOGS.items():
            keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), size), count)
            targets = {mix: (1 - mix) * behavior + mix * best for mix in mixes}
            reports = {mix: [] for mix in mixes}
            for index, key in enumerate(keys):
                log = mc.rollout(key, env, behavior, num_episodes=size)
                for mix, target in targets.items():
                    reports[mix].append(mc.evaluate(log, target, discount=env.discount, seed=index))
            for mix, target in targets.items():
                yield Case(task, size, mix, mc.exact_values(env, target).start_value, reports[mix])


def row(case):
    def error(name):
        values = np.array([report.estimates[name].value for report in case.reports])
        return np.sqrt(np.nanmean((values - case.exact) ** 2))

    def cell(name):
        shown = f"{error(name):.3f}" if error(name) < 10 else f"{error(name):.0f}"
        return f"**{shown}**" if name == case.reports[0].estimator else shown

    reliable, covered = case.reliable, case.covered
    shares = [f"{case.mix:.0%}", f"{covered.mean():.0%}", f"{reliable.mean():.0%}"]
    both = f"{covered[reliable].sum()}/{reliable.sum()}"
    return [case.task, f"{case.num_episodes:,}", *shares, both, *map(cell, HEADINGS)]


def main(seed=0):
    titles = ["Task", "Episodes", "Mix", "Cover", "Reliable", "Cover if reliable"]
    titles += HEADINGS.values()
    print(f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")
    done = []
    for case in cases(int(seed)):
        done.append(case)
        print(f"| {' | '.join(row(case))} |", flush=True)
    trusted = np.concatenate([case.covered[case.reliable] for case in done])
    doubted = np.concatenate([case.covered[~case.reliable] for case in done])
    easy = np.concatenate([case.reliable for case in done if case.mix <= 0.1])
    print(f"\nOf {len(trusted):,} reliable reports, {trusted.mean():.1%} cover (goal: 93%).")
    print(f"Of the {len(doubted):,} others, {doubted.mean():.1%} do.")
    print(f"Of {len(easy):,} easy cases, {easy.mean():.1%} are reliable (goal: 90%).")
    return int(trusted.mean() < 0.93 or easy.mean() < 0.9)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
