"""`mcjax evaluate`: a policy's value from a log."""

import argparse
import json
from typing import Any

import numpy as np

from mcjax.evaluation.estimators import REPORTED_ESTIMATORS
from mcjax.evaluation.evaluate import evaluate
from mcjax.logs.columns import LOG
from mcjax.logs.policies import read_policy
from mcjax.logs.reading import read_episodes
from mcjax.logs.sources import ENCODINGS


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "evaluate",
        help="estimate a policy's value from logged episodes",
        description="Estimate a policy's value from logged episodes, and say whether to trust it.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("log", metavar="LOG", help="a CSV or Parquet file with a row for each step")
    add(
        "--policy",
        required=True,
        metavar="FILE",
        help="a table of state, action and probability, or a .npy array [states, actions]",
    )
    add("--discount", type=float, default=1.0, help="default: 1")
    add("--json", action="store_true", help="print JSON, with null for what is undefined")
    add(
        "--estimator",
        choices=REPORTED_ESTIMATORS,
        metavar="NAME",
        help=f"one of {', '.join(REPORTED_ESTIMATORS)}",
    )
    add("--confidence", type=float, default=0.95, help="default: 0.95")
    add(
        "--return-range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the range of possible returns, for a finite-sample bound",
    )
    add(
        "--estimate-behavior",
        action="store_true",
        help="use each state's action frequencies as the behaviour probabilities",
    )
    add("--num-resamples", type=int, default=2000, metavar="N", help="default: 2000")
    add("--seed", type=int, default=0, help="default: 0")

    add = parser.add_argument_group("reading the files").add_argument
    pairs: Any = {"action": "append", "default": [], "metavar": "ROLE=COLUMN,..."}
    add(
        "--columns",
        help=f"names, or positions from 0, for {', '.join(LOG.synonyms)}. Repeat state for "
        "several columns; leave COLUMN empty for none",
        **pairs,
    )
    add("--policy-columns", help="likewise for state, action and probability", **pairs)
    add(
        "--as-labels",
        action="append",
        default=[],
        choices=("state", "action"),
        help="number these in sorted order, even if they are numbers",
    )
    add("--decimal", choices=(".", ","), default=".", metavar="MARK", help="the log's: . or ,")
    add("--policy-decimal", choices=(".", ","), metavar="MARK", help="default: as --decimal")
    add("--encoding", choices=ENCODINGS, default="utf-8", help="the log's")
    add("--policy-encoding", choices=ENCODINGS, help="default: as --encoding")


def run(args: argparse.Namespace) -> None:
    episodes = read_episodes(
        args.log,
        columns=_parse_roles(args.columns),
        as_labels=args.as_labels,
        decimal=args.decimal,
        encoding=args.encoding,
    )
    policy = read_policy(
        _load_array(args.policy) if args.policy.endswith(".npy") else args.policy,
        episodes,
        columns=_parse_roles(args.policy_columns),
        decimal=args.policy_decimal or args.decimal,
        encoding=args.policy_encoding or args.encoding,
    )
    names = "discount estimator confidence return_range estimate_behavior num_resamples seed"
    report = evaluate(episodes, policy, **{name: getattr(args, name) for name in names.split()})
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)


def _load_array(path: str) -> np.ndarray:
    try:
        return np.load(path, allow_pickle=False)
    except ValueError, EOFError:
        raise ValueError(f"{path} is not an array of numbers saved by numpy.save.") from None


def _parse_roles(options: list[str]) -> dict[str, list[str | int]]:
    columns: dict[str, list[str | int]] = {}
    for option in options:
        # One pair alone may have a comma in its name.
        for pair in option.split(",") if option.count("=") > 1 else [option]:
            role, equals, column = (part.strip() for part in pair.partition("="))
            if not equals:
                raise ValueError(f"{pair!r} must be ROLE=COLUMN, such as reward=click or state=2.")
            keys = columns.setdefault(role, [])
            if column:
                keys.append(int(column) if column.isdecimal() else column)
    return columns
