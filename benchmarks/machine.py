"""Naming what a benchmark ran on."""

import platform
from pathlib import Path

import jax

from mcjax.core import backend


def describe():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    device = jax.devices()[0]
    where = f"{backend.num_threads()} cores" if device.platform == "cpu" else device.device_kind
    processor = names[0] if names else platform.processor()
    return f"{processor}, {where}; Python {platform.python_version()}, jax {jax.__version__}"
