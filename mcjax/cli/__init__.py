"""The `mcjax` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from mcjax.cli import evaluate, train


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mcjax", description="Tabular Monte Carlo RL in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train.add_parser(commands)
    evaluate.add_parser(commands)
    args = parser.parse_args(argv)
    _keep_compiled_code()
    try:
        args.run(args)
    except (ValueError, TypeError, OSError, ImportError) as error:
        hint = " Here that is --columns (or --policy-columns) ROLE=COLUMN."
        print(f"mcjax: {error}" + (hint if "columns={" in str(error) else ""), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _keep_compiled_code() -> None:
    """Turn on JAX's persistent cache, so that only the first use of a command compiles."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    with contextlib.suppress(OSError, RuntimeError):  # without a home it compiles each time
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mcjax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", 2**28)
