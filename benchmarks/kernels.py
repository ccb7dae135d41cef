"""What a program launches on an H100, counted on any Linux machine. Nothing runs.

It needs `pip install "jax[cuda13]"`, and without a GPU also `JAX_PLATFORMS=cpu`.
"""

import importlib.util
import mmap
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

CARD = b'device_description_str: "NVIDIA H100 80GB HBM3"'
LAUNCHES = {"fusion", "fusion-start", "copy", "copy-start", "sort", "scatter", "custom-call"}


def card_description():
    """XLA's own description of the card, which its CUDA plugin holds as text."""
    folder = Path(importlib.util.find_spec("jax_plugins.xla_cuda13").origin).parent
    with open(folder / "xla_cuda_plugin.so", "rb") as file:
        data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    place = data.find(CARD)
    return data[data.rfind(b"gpu_device_info {", 0, place) : data.find(b"\0", place)].decode()


def compile_for_h100(function, *arguments):
    card = topologies.get_topology_desc(
        "h100", "cuda", target_config=card_description(), topology="1x1x1"
    )
    place = jax.NamedSharding(jax.sharding.Mesh(card.devices, ("card",)), jax.P())

    def shape_of(leaf):
        return jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.asarray(leaf).dtype, sharding=place)

    with mock.patch("jax.default_backend", return_value="gpu"):
        return jax.jit(function).lower(*jax.tree.map(shape_of, arguments)).compile()


def outline(compiled):
    """A line for each loop and branch: the kernels of one turn, and whether the host waits."""
    text = compiled.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))

    def walk(name, label, depth):
        lines = [re.sub(r"/\*.*?\*/", "", line) for line in bodies[name].splitlines()]
        steps = [
            (kind[1], line) for line in lines if (kind := re.search(r"[\]})] ([a-z-]+)\(", line))
        ]
        yield f"{'  ' * depth}{label}: {sum(kind in LAUNCHES for kind, _ in steps)} kernels"
        for kind, line in steps:
            if kind == "while":
                turns = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                label = f"loop of {turns[1]} turns" if turns else "loop, the host waits each turn"
                yield from walk(re.search(r"body=%([\w.-]+)", line)[1], label, depth + 1)
            elif kind == "conditional":
                pattern = (
                    r"(?:branch_computations|true_computation)=(.*?)(?:, control|, metadata|$)"
                )
                for branch in re.findall(r"%([\w.-]+)", re.search(pattern, line)[1]):
                    yield from walk(branch, "branch, the host waits to choose", depth + 1)

    yield from walk(re.search(r"^ENTRY %(\S+)", text, re.M)[1], "program", 0)
    yield f"temporary memory {compiled.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB"
