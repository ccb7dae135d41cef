"""How much more memory this process may take."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")

# A sweep checks each of its settings, and small needs are not worth reading files for.
_NEGLIGIBLE_BYTES = 2**24


def check_room(needed: float, subject: str, remedy: str) -> None:
    """Refuse work whose `subject`, a plural, needs more bytes than the process has left."""
    if needed > _NEGLIGIBLE_BYTES and needed > (left := bytes_left()):
        raise ValueError(
            f"{subject} need about {needed / 1e9:,.1f} GB of memory, and this process has "
            f"{max(left, 0) / 1e9:,.1f} GB left. {remedy}."
        )


def bytes_left() -> float:
    """The least that the machine, a container or `ulimit` allows, less what the process holds."""
    status, limits = _read(_PROCESS / "status"), _read(_PROCESS / "limits")

    def used(field: str) -> float:
        return 1024 * _number_after(f"{field}:", status, otherwise=0)

    return min(
        min([_machine_bytes(), *_group_limits()]) - used("RssAnon"),
        _number_after("Max address space", limits) - used("VmSize"),
        _number_after("Max data size", limits) - used("VmData"),
    )


def _machine_bytes() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _group_limits() -> Iterator[float]:
    """Those of Linux's control groups, of version 1 or 2. Every group above ours binds us too."""
    groups = re.findall(r"^\d+:(memory|):/(.*)", _read(_PROCESS / "cgroup"), re.MULTILINE)
    for controller, group in groups:
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            yield _number_after("", _read(_GROUPS / controller / folder / name))


def _number_after(label: str, text: str, otherwise: float = math.inf) -> float:
    found = re.search(rf"^{label}[ \t]*(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else otherwise


def _read(path: Path) -> str:
    """Nothing, on a system that has no such file."""
    return os.fsdecode(path.read_bytes()) if os.access(path, os.R_OK) else ""
