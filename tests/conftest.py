"""Most of the suite's time goes to compiling, so these settings make that cheaper."""

import gc
import os
from pathlib import Path

os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

import jax
import pytest

from mcjax.training import drivers

# This spares LLVM's work on small programs. The training loops ask for their own level, and the
# notebooks and other child processes run with the default one.
jax.config.update("jax_disable_most_optimizations", True)
gc.set_threshold(100_000, 50, 100)


@pytest.fixture(scope="module", autouse=True)
def room_for_compiled_code():
    """Each program takes memory maps, and a process that needs over 65,530 crashes on Linux."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        drivers._compiled.clear()
        gc.collect()
