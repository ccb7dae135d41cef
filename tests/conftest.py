"""The tests compile as users' programs do. That is most of their time, so all share one cache."""

import gc
import os
from pathlib import Path

# Workers, child processes and notebook kernels inherit these.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache/jax")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

import jax
import pytest

from mcjax.backend import compiler

gc.set_threshold(100_000, 50, 100)


@pytest.fixture(scope="module", autouse=True)
def room_for_compiled_code():
    """Each program takes memory maps, and a process that needs over 65,530 crashes on Linux."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        compiler._COMPILED.clear()
        gc.collect()
