"""The `mcjax` command."""

import argparse
import sys
from collections.abc import Sequence

from mcjax.cli import evaluate, train


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mcjax", description="Tabular Monte Carlo RL in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train.add_parser(commands)
    evaluate.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"mcjax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
