"""Building every setting, and sorting those that can share compiled code into families."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mcjax.core.pytree import replace, signature, to_host
from mcjax.envs import Env, follows_tables
from mcjax.storage.identity import digest
from mcjax.sweeps.grid import Axes, setting_at, show
from mcjax.training.job import Job


class Family:
    """Settings whose jobs differ only in numbers. `settings` gives their places in the grid.

    A job is split in two, each with None where the other has the leaf: the arrays that the whole
    family shares, and the rest.
    """

    def __init__(self, settings: list[int], jobs: list[Job]) -> None:
        self.settings, self.jobs = settings, jobs
        bare = [replace(job, seed=None) for job in jobs]
        self._structure = jax.tree.structure(bare[0])
        columns = list(zip(*map(jax.tree.leaves, bare), strict=True))
        # Single numbers always count as varying, so that another grid compiles nothing.
        self._varying = [None if _all_one_array(column) else column for column in columns]
        shared = [
            None if own else both[0] for own, both in zip(self._varying, columns, strict=True)
        ]
        self.shared: Job = jax.tree.unflatten(self._structure, shared)

    def own(self, rows: np.ndarray, seeds: np.ndarray) -> Job:
        """What is not shared, for runs of the settings `rows` `[run]` with `seeds` `[run, 2]`."""
        leaves = [column and np.array([column[row] for row in rows]) for column in self._varying]
        return replace(jax.tree.unflatten(self._structure, leaves), seed=seeds)


def joined(shared: Job, own: Job) -> Job:
    return jax.tree.map(
        lambda ours, theirs: theirs if ours is None else ours,
        shared,
        own,
        is_leaf=lambda node: node is None,
    )


def build_families(
    axes: Axes, settings: list[dict[str, Any]], build: Callable[..., Any], make: Callable[..., Job]
) -> list[Family]:
    """Check every setting: `make(env, algorithm)` raises an error for a bad one."""
    copies, members = _Copies(), dict[Any, dict[int, Job]]()
    for index, setting in enumerate(settings):
        with blame(show(setting_at(axes, index))):
            built = build(**setting)
            if not (isinstance(built, tuple | list) and len(built) == 2):
                raise TypeError(f"build must return (env, algorithm), got {built!r}.")
            job = copies.of(make(*built))
            members.setdefault(signature(job), {})[index] = job
    return [Family(list(jobs), list(jobs.values())) for jobs in members.values()]


@contextlib.contextmanager
def blame(where: str) -> Iterator[None]:
    """Have an error say which setting caused it."""
    try:
        yield
    except Exception as error:
        if type(error) in (ValueError, TypeError):
            raise type(error)(f"With {where}: {error}") from error
        error.add_note(f"With {where}.")
        raise


class _Copies:
    """Keeps one copy of each array and task. `build` may make a large one anew for each setting,
    or change one in place for the next.
    """

    def __init__(self) -> None:
        self._by_contents: dict[Any, Any] = {}
        self._kept: set[int] = set()

    def of(self, job: Job) -> Job:
        return replace(job, env=self._env(job.env), algorithm=self._arrays(job.algorithm))

    def _env(self, env: Env) -> Env:
        if id(env) in self._kept:
            return env
        if (contents := _contents(env)) not in self._by_contents:
            # An `MDP` holds copies of its own.
            self._by_contents[contents] = env if follows_tables(env) else self._arrays(env)
            self._kept.add(id(self._by_contents[contents]))
        return self._by_contents[contents]

    def _arrays(self, tree: Any) -> Any:
        def keep(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            return self._by_contents.setdefault((leaf.dtype, *_contents(leaf)), leaf.copy())

        return jax.tree.map(keep, tree)


def _contents(tree: Any) -> Any:
    return signature(tree), *map(digest, jax.tree.leaves(tree))


def _all_one_array(column: tuple[Any, ...]) -> bool:
    first = column[0]
    if not hasattr(first, "dtype") or to_host(first).ndim == 0:
        return False
    return all(leaf is first or np.array_equal(to_host(leaf), to_host(first)) for leaf in column)
