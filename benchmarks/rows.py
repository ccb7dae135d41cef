"""The rows of the speed benchmark: a job for mcjax, the same for the loops, and its check."""

import os
import random
from typing import NamedTuple

import jax
import numpy as np

import mcjax as mc
from benchmarks import meadow
from benchmarks.own_prediction import OwnPrediction
from benchmarks.tasks import icu_sepsis, random_mdp

# Child processes inherit it, and setting it repeats a run.
TASK_SEED = int(os.environ.setdefault("TASK_SEED", str(random.randrange(10**6))))


class Job(NamedTuple):
    """The loops act epsilon-greedily about `greedy` `[S]`, which changes if `improve` holds."""

    greedy: np.ndarray
    epsilon: float
    improve: bool = False
    exploring_starts: bool = False
    off_policy: bool = False  # estimate the values of `greedy`, from uniform actions
    in_meadow: bool = False  # call the meadow's step function in place of the tables


class Row(NamedTuple):
    env: mc.MDP
    algorithm: mc.Algorithm
    job: Job
    num_episodes: int
    batch_size: int | None = None
    num_runs: int = 1
    allowed_loss: float = 0.03

    def run(self, num_episodes, seed):
        """The result of one call, and its recorded steps."""
        key, env = jax.random.key(seed), meadow.Meadow() if self.job.in_meadow else self.env
        options = {"num_episodes": num_episodes, "batch_size": self.batch_size, "progress": False}
        if self.num_runs == 1:
            result = jax.block_until_ready(mc.train(key, env, self.algorithm, **options))
        else:
            grid = {"algorithm": [self.algorithm]}
            result = mc.sweep(
                key, lambda algorithm: (env, algorithm), grid, num_seeds=self.num_runs, **options
            )
        return result, result.num_steps.sum()

    def check(self, result):
        """Fail if the fast answer is wrong."""
        if self.job.improve:
            policies = np.reshape(result.policy, (-1, *self.env.legal_actions.shape))
            value = np.median(
                [mc.exact_values(self.env, policy).start_value for policy in policies]
            )
            best = mc.solve(self.env).start_value
            assert best - value < self.allowed_loss * abs(best), (best, value)
            return
        exact = mc.exact_values(self.env, result.policy)
        usable = (result.q_effective_size >= 20) & (result.q_stderr > 1e-4)
        errors = np.asarray((result.q - exact.q) / result.q_stderr)[usable]
        assert np.median(np.abs(errors)) < 1.1, "a standard normal's is 0.67"

    def check_opponent(self, q):
        """The loops keep cut returns and have no standard errors, so this check is a rough one."""
        if not self.job.improve and self.env.num_states < 1000:
            exact = mc.exact_values(
                self.env, self.algorithm.estimates(self.algorithm.init(self.env)).policy
            ).q
            errors = np.abs(q - exact)[q != 0]
            assert np.median(errors) < 0.1 * np.abs(exact).max()


def gym(name):
    return mc.from_gymnasium(name, discount=0.99)


def lake():
    return gym("FrozenLake8x8-v1")


def generated():
    """A task that is new at each run of the benchmark, so that nothing can be tuned to it."""
    rng = np.random.default_rng(TASK_SEED)
    states, actions = int(2 ** rng.uniform(4, 10)), int(rng.integers(2, 9))
    shape = states, actions, int(rng.integers(2, 9))
    return random_mdp(TASK_SEED, *shape, stop=2 ** -rng.uniform(3, 6), discount=0.99, max_steps=500)


def first_actions(env):
    return np.zeros(env.num_states, int)


def prediction(env, num_episodes, epsilon=1.0, kind=mc.Prediction, **options):
    best = first_actions(env) if epsilon == 1 else mc.solve(env).policy.argmax(1)
    policy = mc.epsilon_greedy(np.eye(env.num_actions)[best], epsilon)
    return Row(env, kind(policy), Job(best, epsilon, **options), num_episodes)


def off_policy(env, num_episodes):
    target, behavior = mc.solve(env).policy.argmax(1), mc.uniform_policy(env.legal_actions)
    job = Job(target, 1.0, off_policy=True)
    return Row(env, mc.OffPolicyPrediction(target, behavior), job, num_episodes)


def exploring_starts(env, num_episodes, batch_size):
    job = Job(first_actions(env), 0.0, improve=True, exploring_starts=True)
    return Row(env, mc.ExploringStarts(), job, num_episodes, batch_size)


def control(env, num_episodes, algorithm=mc.OnPolicyControl, **options):
    job = Job(first_actions(env), 0.1, improve=True)
    return Row(env, algorithm(), job, num_episodes, **options)


ROWS = {
    "Prediction, FrozenLake 8x8, uniform": lambda: prediction(lake(), 2**21),
    "The same, written by a user": lambda: prediction(lake(), 2**21, kind=OwnPrediction),
    "Prediction, Taxi, epsilon 0.1": lambda: prediction(gym("Taxi-v4"), 2**22, 0.1),
    "Exploring starts, Blackjack": lambda: exploring_starts(mc.envs.Blackjack(), 2**24, 16384),
    "Prediction, ICU-Sepsis, uniform": lambda: prediction(icu_sepsis()[0], 2**21),
    "Prediction, 100,000 states": lambda: prediction(
        random_mdp(0, 100_000, 8, 8, stop=0.02, discount=0.99, max_steps=200), 2**19
    ),
    "Weighted off-policy, Blackjack": lambda: off_policy(mc.envs.Blackjack(), 2**24),
    "Prediction, a step function": lambda: prediction(meadow.tables(), 2**20, in_meadow=True),
    "Control, FrozenLake 8x8": lambda: control(lake(), 2**20),
    "Control, Taxi": lambda: control(gym("Taxi-v4"), 2**21),
    "Prediction, a generated task": lambda: prediction(generated(), 2**21, 0.3),
    "Control, a generated task": lambda: control(generated(), 2**21, allowed_loss=0.1),
    "64 control runs, FrozenLake 8x8": lambda: control(
        lake(), 2**17, num_runs=64, allowed_loss=0.1
    ),
    # The textbook's settings settle on poor policies, so only their worth is checked to be finite.
    "Textbook control, FrozenLake 8x8": lambda: control(
        lake(), 2**17, mc.OnPolicyControl.textbook, allowed_loss=1.01
    ),
    "100 textbook runs, FrozenLake 8x8": lambda: control(
        lake(), 2**12, mc.OnPolicyControl.textbook, num_runs=100, allowed_loss=1.01
    ),
}
