"""All that users call, at one size and at ten times that: `python -m benchmarks.survey [WORD ...]`.

Times are the best of two calls after the first. Growth near 10, or below, is as it should be. The
last column is the time of `by_hand.py` at the larger size.
"""

import functools
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mcjax as mc
from benchmarks import by_hand, machine
from benchmarks.rows import lake
from benchmarks.tasks import Stepped, random_mdp

KEY = jax.random.key(0)


class Case(NamedTuple):
    call: Callable
    by_hand: Callable | None = None  # from what `call` returns to seconds


def uniform(env):
    return mc.uniform_policy(env.legal_actions)


def sampling(call, env):
    """A step function is set beside a loop over the lake's tables."""
    tables = env if isinstance(env, mc.MDP) else lake()
    return Case(call, lambda result: by_hand.monte_carlo(tables, int(result.num_steps.sum())))


def training(env, algorithm, num_episodes):
    options = {"num_episodes": num_episodes, "progress": False}
    return sampling(functools.partial(mc.train, KEY, env, algorithm, **options), env)


def predicting(env, num_episodes, **options):
    return training(env, mc.Prediction(uniform(env), **options), num_episodes)


def off_policy(estimator, num_episodes):
    env = lake()
    target = mc.epsilon_greedy(mc.solve(env).q, 0.5)
    return training(
        env, mc.OffPolicyPrediction(target, uniform(env), estimator=estimator), num_episodes
    )


def in_users_scan(updates):
    env, algorithm = lake(), mc.OnPolicyControl()

    def iterate(state, key):
        episodes = mc.rollout(key, env, algorithm.behavior(state), num_episodes=256)
        return algorithm.update(state, episodes)

    run = jax.jit(lambda keys: jax.lax.scan(iterate, algorithm.init(env), keys)[1])
    return sampling(functools.partial(run, jax.random.split(KEY, updates)), env)


def mapped(runs):
    env = lake()
    run = jax.jit(jax.vmap(lambda key: mc.train(key, env, mc.OnPolicyControl(), num_episodes=2000)))
    return sampling(functools.partial(run, jax.random.split(KEY, runs)), env)


def sweeping(num_seeds, saved=False):
    env = lake()

    def run():
        with tempfile.TemporaryDirectory() as folder:
            return mc.sweep(
                KEY,
                lambda epsilon: (env, mc.OnPolicyControl(epsilon)),
                {"epsilon": [0.1, 0.2]},
                num_seeds=num_seeds,
                num_episodes=2000,
                checkpoint=folder if saved else None,
            )

    return sampling(run, env)


def masked(num_episodes):
    mask = np.random.default_rng(0).random((200, 10)) < 0.5
    mask[:, 0] = True
    env = random_mdp(0, 200, 10, stop=0.05, action_mask=mask, max_steps=200)
    return training(env, mc.OnPolicyControl(), num_episodes)


@mc.struct
class Counter(mc.Env):
    max_steps: int
    num_states, num_actions = 100, 2

    def reset(self, key):
        return jnp.int32(0)

    def observe(self, state):
        return state % 100

    def step(self, key, state, action):
        return state + 1, action, state + 1 == self.max_steps


def building(states):
    env = random_mdp(0, states, 4)
    tables = env.probs, env.next_states, env.rewards, env.terminated, env.start_probs
    return Case(functools.partial(mc.MDP, *tables))


def racetrack(height):
    return Case(lambda: mc.envs.Racetrack(["." * 9 + "F", *["." * 10] * height, "S" * 10]))


def solving(opponent, states):
    env = random_mdp(0, states, 4, discount=0.99, stop=0.01)
    return Case(lambda: mc.solve(env).v, lambda _: opponent(env))


def saving(states):
    result = predicting(random_mdp(0, states, 4, max_steps=128), 1000).call()
    folder = tempfile.TemporaryDirectory()

    def save_and_load():
        mc.save(result, path := Path(folder.name) / "result.npz")
        return mc.load(path)

    path = Path(folder.name) / "plain.npz"
    return Case(save_and_load, lambda _: by_hand.savez_and_load(jax.tree.leaves(result), path))


def hands(num_episodes):
    env = mc.envs.Blackjack()
    log = mc.rollout(KEY, env, uniform(env), num_episodes=num_episodes)
    return log, np.asarray(mc.epsilon_greedy(mc.solve(env).q, 0.2))


def reading(num_episodes):
    folder = tempfile.TemporaryDirectory()
    mc.write_episodes(hands(num_episodes)[0], path := Path(folder.name) / "log.csv")
    return Case(lambda: folder and mc.read_episodes(path), lambda _: by_hand.read_and_sort(path))


def evaluating(num_episodes):
    log, target = hands(num_episodes)
    return Case(
        lambda: mc.evaluate(log, target), lambda _: by_hand.weighted_estimate(log.steps(), target)
    )


def plotting(side):
    from matplotlib import pyplot

    env = mc.envs.GridWorld(["." * side] * (side - 1) + ["." * (side - 1) + "T"])
    best = mc.solve(env)

    def draw():
        figure = mc.plot.policy(env, best).figure
        figure.savefig(io.BytesIO())
        pyplot.close(figure)

    actions = best.policy.argmax(1).reshape(side, side)
    return Case(draw, lambda _: by_hand.annotated_arrows(pyplot, actions))


# For each case: a function from a size to a `Case`, and the two sizes.
CASES = {
    "Prediction, episodes": (lambda n: predicting(lake(), n), 10**3, 10**4),
    "Up to a billion steps, episodes": (lambda n: predicting(lake(), n), 32 * 10**5, 32 * 10**6),
    "Every visit, episodes": (lambda n: predicting(lake(), n, visits="every"), 10**5, 10**6),
    "Constant step, episodes": (lambda n: predicting(lake(), n, step_size=0.01), 10**4, 10**5),
    "Ordinary off-policy, episodes": (functools.partial(off_policy, "ordinary"), 10**5, 10**6),
    "Per-decision, episodes": (functools.partial(off_policy, "per_decision"), 10**5, 10**6),
    "Discounting-aware, episodes": (
        functools.partial(off_policy, "discounting_aware"),
        10**5,
        10**6,
    ),
    "ExploringStarts, episodes": (
        lambda n: training(lake(), mc.ExploringStarts(), n),
        10**4,
        10**5,
    ),
    "MCBasic, episodes": (lambda n: training(lake(), mc.MCBasic(), n), 10**5, 10**6),
    "OffPolicyControl, episodes": (
        lambda n: training(lake(), mc.OffPolicyControl(), n),
        10**4,
        10**5,
    ),
    "Control with masks, episodes": (masked, 10**4, 10**5),
    "Pytree states, episodes": (
        lambda n: predicting(Stepped.like(random_mdp(0, max_steps=16)), n),
        10**5,
        10**6,
    ),
    "rollout and update in a scan, updates": (in_users_scan, 20, 200),
    "vmap over train, runs": (mapped, 4, 40),
    "sweep, seeds": (sweeping, 16, 160),
    "sweep with a checkpoint, seeds": (functools.partial(sweeping, saved=True), 16, 160),
    "Episodes of 1 step, episodes": (lambda n: predicting(Counter(1), n), 10**6, 10**7),
    "1,000 long episodes, steps each": (lambda n: predicting(Counter(n), 1000), 10**3, 10**4),
    "100,000 episodes, actions": (lambda n: predicting(random_mdp(0, 50, n), 10**5), 100, 1000),
    "100,000 episodes, states": (lambda n: predicting(random_mdp(0, n, 4), 10**5), 10**5, 10**6),
    "Control for 10,000 episodes, states": (
        lambda n: training(random_mdp(0, n, 4), mc.OnPolicyControl(), 10**4),
        10**4,
        10**5,
    ),
    "Building an MDP, states": (building, 10**4, 10**5),
    "Building a racetrack, rows": (racetrack, 20, 200),
    "solve, beside NumPy, states": (
        functools.partial(solving, by_hand.value_iteration),
        10**3,
        10**4,
    ),
    "solve, beside pymdptoolbox, states": (
        functools.partial(solving, by_hand.pymdptoolbox),
        200,
        2000,
    ),
    "save and load, states": (saving, 10**4, 10**5),
    "read_episodes, episodes": (reading, 10**5, 10**6),
    "evaluate, episodes": (evaluating, 10**5, 10**6),
    "plot.policy, cells a side": (plotting, 10, 32),
}
COMMANDS = {
    "import mcjax": ["-c", "import mcjax"],
    "mcjax train blackjack": ["-m", "mcjax", "train", "blackjack"],
}


def milliseconds(call, repeats=2):
    """The best time after the first call, and what the call returns."""
    result, times = jax.block_until_ready(call()), []
    for _ in range(repeats):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(1000 * (time.perf_counter() - began))
    return min(times), result


def main(words):
    def wanted(name):
        return not words or any(word.lower() in name.lower() for word in words)

    print(machine.describe())
    print("| Call, and what grows | Sizes | Milliseconds | Growth | By hand |")
    print("| --- " * 5 + "|")
    for name in filter(wanted, CASES):
        prepare, *sizes = CASES[name]
        small = milliseconds(prepare(sizes[0]).call)[0]
        large, result = milliseconds((case := prepare(sizes[1])).call)
        theirs = f"{1000 * case.by_hand(result):,.0f}" if case.by_hand else ""
        print(
            f"| {name} | {sizes[0]:,} / {sizes[1]:,} | {small:,.1f} / {large:,.0f} "
            f"| {large / small:.1f} | {theirs} |",
            flush=True,
        )
    for name in filter(wanted, COMMANDS):
        command = [sys.executable, *COMMANDS[name]]
        run = functools.partial(subprocess.run, command, capture_output=True, check=True)
        print(f"| `{name}`, in a new process | | {milliseconds(run, 1)[0]:,.0f} | | |")


if __name__ == "__main__":
    main(sys.argv[1:])
