"""Spreading runs over this process's devices, and collecting them from other processes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mcjax.backend import batching, compiler, placement, threads
from mcjax.storage.identity import digest
from mcjax.sweeps.families import joined
from mcjax.training.job import Job

_BY_RUN, _EVERYWHERE = PartitionSpec("runs"), PartitionSpec()


def _mesh() -> Mesh:
    return Mesh(np.array(placement.devices()), ("runs",))


def by_run(tree: Any) -> Any:
    """Put each device's share of the leading axis on it."""
    return jax.device_put(tree, NamedSharding(_mesh(), _BY_RUN))


def everywhere(tree: Any) -> Any:
    return jax.device_put(tree, NamedSharding(_mesh(), _EVERYWHERE))


def for_each_run(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(job, *args)` as `(shared, own, *args)`, where all but `shared` are `[run, ...]`."""

    def on_one_device(shared: Job, cases: tuple[Any, ...]) -> Any:
        return batching.map_runs(lambda case: function(joined(shared, case[0]), *case[1:]), cases)

    @functools.wraps(function)
    def on_all(shared: Job, *cases: Any) -> Any:
        specs: dict[str, Any] = {"in_specs": (_EVERYWHERE, _BY_RUN), "out_specs": _BY_RUN}
        return jax.shard_map(on_one_device, mesh=_mesh(), check_vma=False, **specs)(shared, cases)

    return compiler.tuned_jit(on_all)


def num_workers() -> int:
    """How many groups of runs are under way at once."""
    # With a second thread, the host measures one group while the devices run another.
    return max(threads.num_threads() // len(placement.devices()), 2)


def owners(num_settings: int, num_seeds: int) -> np.ndarray:
    """`[setting, seed]`: the process that does each run. Added seeds change none."""
    return np.indices((num_settings, num_seeds)).sum(0) % jax.process_count()


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails in one process, stop the others too, which would wait for it."""
    try:
        yield
    except Exception:
        _failures(True)
        raise
    if failed := _failures(False):
        raise ValueError(f"Process {failed[0]} could not start the sweep: its error says why.")


def _failures(ours: bool) -> list[int]:
    if jax.process_count() == 1:
        return []
    return np.flatnonzero(multihost_utils.process_allgather(np.array(ours))).tolist()


def check_all_agree(plan: str) -> None:
    """Meeting at the start also opens the connections, which would time out at uneven ends."""
    if jax.process_count() > 1:
        ours = np.frombuffer(digest(plan).encode(), np.uint8)
        if (multihost_utils.process_allgather(ours) != ours).any():
            raise ValueError(
                "The processes were given different sweeps, or checkpoints of different lengths: "
                "call sweep with the same arguments in each."
            )


def share(tree: Any, owner: np.ndarray) -> None:
    """Fill in, in place, the runs that other processes did. Leaves are `[setting, seed, ...]`."""
    if (count := jax.process_count()) == 1:
        return
    places = [np.nonzero(owner == process) for process in range(count)]
    most = max(len(rows) for rows, _ in places)
    for leaf in filter(np.size, jax.tree.leaves(tree)):
        # As bytes, or JAX would cut 64-bit numbers short.
        ours = np.resize(leaf[places[jax.process_index()]], (most, *leaf.shape[2:]))
        gathered = multihost_utils.process_allgather(ours.ravel().view(np.uint8))
        for place, theirs in zip(places, np.asarray(gathered), strict=True):
            leaf[place] = theirs.view(leaf.dtype).reshape(ours.shape)[: len(place[0])]
