"""Naming what a benchmark ran on, and measuring in a process of its own."""

import multiprocessing
import platform
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from mcjax.backend import threads


def describe():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    device = jax.devices()[0]
    where = f"{threads.num_threads()} cores" if device.platform == "cpu" else device.device_kind
    processor = names[0] if names else platform.processor()
    return f"{processor}, {where}; Python {platform.python_version()}, jax {jax.__version__}"


def peak_bytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
