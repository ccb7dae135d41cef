"""`mcjax train`: learn a policy, and set it beside the optimum."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax

import mcjax as mc
from mcjax.core import checks
from mcjax.training.job import MAX_EPISODES

TASKS: dict[str, Callable[..., mc.MDP]] = {
    "blackjack": mc.envs.Blackjack,
    "blackjack-totals": functools.partial(mc.envs.Blackjack, "totals"),
    "grid": mc.envs.GridWorld,
    "grid-3x3": functools.partial(mc.envs.GridWorld, "3x3"),
    "racetrack": mc.envs.Racetrack,
    "racetrack-right": functools.partial(mc.envs.Racetrack, "right"),
    "infinite-variance": mc.envs.InfiniteVariance,
}
ALGORITHMS: dict[str, Any] = {
    "exploring-starts": mc.ExploringStarts,
    "on-policy": mc.OnPolicyControl,
    "off-policy": mc.OffPolicyControl,
    "mc-basic": mc.MCBasic,
}
GYMNASIUM_DISCOUNT = 0.99
MAX_SEED = 2**32 - 1  # jax.random.key drops the higher bits


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("train", help="learn a policy, and compare it with the optimum")
    parser.add_argument("task", metavar="TASK", help=f"{', '.join(TASKS)}, or a Gymnasium id")
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="exploring-starts")
    parser.add_argument(
        "--episodes",
        type=float,
        help="such as 1e6; by default 2^21, or 2^25 for Blackjack's short games",
    )
    parser.add_argument(
        "--discount",
        type=float,
        help=f"by default the task's own, or {GYMNASIUM_DISCOUNT} for a Gymnasium id",
    )
    parser.add_argument("--epsilon", type=float, help="for on-policy and off-policy")
    parser.add_argument("--textbook", action="store_true", help="the pseudocode, without aids")
    parser.add_argument("--seed", type=int, default=0, help="from 0 to 2^32 - 1")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    env, algorithm = _make_task(args.task, args.discount), _make_algorithm(args)
    checks.check_count("--seed", args.seed, least=0, most=MAX_SEED)
    episodes = args.episodes
    if episodes is None:
        episodes = 2**25 if isinstance(env, mc.envs.Blackjack) else 2**21
    checks.check_count("num_episodes", episodes, most=MAX_EPISODES)
    best = mc.solve(env).start_value
    train = functools.partial(mc.train, jax.random.key(args.seed), env, algorithm)
    compiling = train(num_episodes=1, progress=False).seconds
    result = train(num_episodes=episodes)

    print(result, env.format_policy(result.policy), sep="\n\n", end="\n\n")
    print(f"exact value of this policy  {_exact_value(env, result.policy)}")
    print(f"exact optimum               {best:.6g}  (discount {env.discount:g})")
    speed = result.num_steps / result.seconds / 1e6
    print(f"speed                       {speed:.3g} million steps/s ({compiling:.1f} s to compile)")


def _make_task(name: str, discount: float | None) -> mc.MDP:
    if build := TASKS.get(name.lower()):
        return build() if discount is None else build(discount=discount)
    if "-v" not in name:
        raise ValueError(
            f"There is no task {name!r}: choose from {', '.join(TASKS)}, or give a Gymnasium id "
            "such as FrozenLake-v1."
        )
    return mc.from_gymnasium(name, discount=GYMNASIUM_DISCOUNT if discount is None else discount)


def _make_algorithm(args: argparse.Namespace) -> mc.Algorithm:
    build = ALGORITHMS[args.algorithm].textbook if args.textbook else ALGORITHMS[args.algorithm]
    if args.epsilon is None:
        return build()
    if not args.algorithm.endswith("policy"):
        raise ValueError("--epsilon needs --algorithm on-policy or off-policy.")
    return build(epsilon=args.epsilon)


def _exact_value(env: mc.MDP, policy: Any) -> str:
    try:
        return f"{mc.exact_values(env, policy).start_value:.6g}"
    except ValueError as error:
        return f"none. {error}"
