"""Saved files and checkpoints."""

import _thread
import errno
import json
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from mcjax.core.pytree import replace
from mcjax.storage import checkpoint
from mcjax.storage.checkpoint import locked
from mcjax.storage.identity import describe, describe_env
from mcjax.training import scheduler
from tests.small_tasks import KEY, UNIFORM, Corridor, random_task
from tests.workloads import assert_identical, build, sweep, train

FORMAT_1 = Path(__file__).parent / "format_1"
both = pytest.mark.parametrize("work", [train, sweep])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "work"


def rewrite(path, change):
    arrays = dict(np.load(path))
    contents = json.loads(arrays["contents"].tobytes())
    change(contents, arrays)
    arrays["contents"] = np.frombuffer(json.dumps(contents).encode(), np.uint8)
    with open(path, "wb") as file:
        np.savez(file, **arrays)


def assert_refused(path, message, call):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message) as error:
        call()
    assert str(path) in str(error.value) and path.read_bytes() == before


@both
def test_what_is_saved_comes_back_whole(work, path):
    mc.save(result := work(), path)
    assert_identical(loaded := mc.load(path), result)
    assert repr(loaded) == repr(result) and type(loaded.state) is type(result.state)
    assert os.listdir(path.parent) == ["work"]


class Pair(NamedTuple):
    first: Any
    second: Any


def test_labels_and_a_users_own_state_are_saved(path):
    log = mc.Episodes.from_arrays(
        [2], [0, 1], [1, 0], [0, 1], [0.5, 0.5], labels=mc.Labels([("a", 1), ("b", 2)], ["x", "y"])
    )
    fitted = mc.fit(log, mc.OffPolicyControl())
    state = {"env": Corridor(0.3), 7: [Pair(KEY, jnp.ones(2, jnp.bfloat16)), None]}
    mc.save(path, replace(fitted, state=state))
    loaded = mc.load(path)
    assert loaded.to_frame().equals(fitted.to_frame()) and loaded.labels == fitted.labels
    assert loaded.state["env"].slip == 0.3 and loaded.state[7][1] is None
    assert loaded.state[7][0]["first"] == KEY and loaded.state[7][0]["second"].dtype == jnp.bfloat16
    with pytest.raises(TypeError, match=r"result\.state is a function"):
        mc.save(replace(fitted, state=build), path)
    with pytest.raises(TypeError, match="save takes a Result or a Sweep"):
        mc.save(fitted.q, path)


def test_files_of_format_1_open_and_resume(tmp_path):
    result, runs = (mc.load(FORMAT_1 / name) for name in ("train.npz", "sweep.npz"))
    assert result.num_episodes == 300 and result.title == "OnPolicyControl on MDP"
    assert_array_equal(result.state.q.visits.exact(), result.visits)
    assert runs.axes == {"epsilon": (0.1, 0.3)} and runs.shape == (2, 2)
    assert_allclose(
        runs.curve().runs[0, 0, -1],
        mc.exact_values(build()[0], runs.policy[0, 0]).start_value,
        1e-6,
    )
    if jax.config.jax_enable_x64:
        return
    for name in ("train.npz", "sweep.npz"):
        (tmp_path / name).write_bytes((FORMAT_1 / name).read_bytes())
    assert train(num_episodes=400, checkpoint=tmp_path / "train.npz").num_episodes == 400
    longer = sweep({"epsilon": [0.1, 0.3]}, num_episodes=400, checkpoint=tmp_path / "sweep.npz")
    assert_array_equal(longer.curve().runs[:, :2, :3], runs.curve().runs)


def test_loading_runs_no_code(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    mc.save(train(), path)
    rewrite(path, lambda _, arrays: arrays.update({"result.q": np.array([Trap()])}))
    assert_refused(path, "is damaged", lambda: mc.load(path))
    assert not (tmp_path / "sprung").exists()


def test_any_damage_is_refused_or_harmless(path):
    result = train(checkpoint=path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for size in (0, 3, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert_refused(path, "is damaged", lambda: train(checkpoint=path))
    refused = 0
    for place in rng.integers(len(whole), size=60):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            assert_identical(mc.load(path), result)
        except ValueError as error:
            refused += "is damaged" in str(error)
    assert refused > 40
    with zipfile.ZipFile(path, "w") as other:
        other.writestr("notes.txt", "not ours")
    assert_refused(path, "not written by mcjax", lambda: mc.load(path))


@both
def test_a_newer_format_is_refused(work, path):
    work(checkpoint=path)
    rewrite(path, lambda contents, _: contents.update(version=4))
    for call in (lambda: mc.load(path), lambda: work(checkpoint=path)):
        assert_refused(path, "format version 4.*upgrade mcjax", call)


@pytest.mark.parametrize("algorithm", [mc.OnPolicyControl(0.1), mc.Prediction(UNIFORM)])
def test_more_episodes_extend_a_run_to_the_unbroken_one(algorithm, path):
    for count in (10, 777, 777, 1024, 20_001):
        resumed = mc.train(KEY, random_task(), algorithm, num_episodes=count, checkpoint=path)
        assert_identical(resumed, mc.train(KEY, random_task(), algorithm, num_episodes=count))
        assert_identical(mc.load(path), resumed)


def test_more_seeds_and_episodes_extend_a_sweep_to_the_unbroken_one(path):
    first = sweep(num_seeds=2, num_episodes=777, points=3, checkpoint=path)
    longer = sweep(num_seeds=5, points=4, spacing="even", checkpoint=path)
    assert_array_equal(longer.episodes, [*first.episodes, 1500, 2250, 3000])
    assert_identical(longer, sweep(num_seeds=5, points=longer.episodes))
    assert_identical(mc.load(path), longer)


@both
def test_saved_work_is_not_done_again(work, path):
    def mark(_, arrays):
        (name,) = (name for name in arrays if name.endswith("totals.cuts.high"))
        arrays[name] = arrays[name] + 1

    work(checkpoint=path)
    rewrite(path, mark)
    assert (work(num_episodes=4000, checkpoint=path).num_cut > 2**32).all()


def test_the_checkpoint_of_other_work_is_refused_by_name(path):
    def call(key=KEY, env=None, algorithm=None, num_episodes=3000):
        env, algorithm = env or random_task(), algorithm or mc.OnPolicyControl(0.1)
        return lambda: mc.train(key, env, algorithm, num_episodes=num_episodes, checkpoint=path)

    call()()
    for message, other in {
        "epsilon is 0.1 there, 0.2 here": call(algorithm=mc.OnPolicyControl(0.2)),
        "algorithm is OnPolicyControl there, Prediction": call(algorithm=mc.Prediction(UNIFORM)),
        "env.probs is an array": call(env=random_task(1)),
        "env.discount is 0.9 there": call(env=random_task(discount=0.5)),
        "key is": call(key=jax.random.key(1)),
        "already holds 3,000 episodes": call(num_episodes=2999),
        "the call is train there, sweep here": lambda: sweep(checkpoint=path),
    }.items():
        assert_refused(path, message, other)
    path.unlink()
    mc.save(train(), path)
    assert_refused(path, "a saved result, not a checkpoint", call())

    path.unlink()
    sweep(checkpoint=path)
    assert_refused(path, "the grid is", lambda: sweep({"epsilon": [0.1]}, checkpoint=path))
    for fewer in ({"num_seeds": 2}, {"num_episodes": 2999}):
        assert_refused(
            path, "can only grow", lambda options=fewer: sweep(checkpoint=path, **options)
        )


@both
def test_a_checkpoint_in_use_is_refused_under_any_name(work, path, tmp_path):
    earlier = work(checkpoint=path)
    (link := tmp_path / "link").symlink_to(path)
    with locked(path):
        for name in (path, link):
            assert_refused(name, "is in use", lambda name=name: work(checkpoint=name))
        assert_identical(mc.load(path), earlier)
    assert_identical(work(checkpoint=link), earlier)
    assert os.listdir(path.parent) == ["work"]


def test_save_does_not_replace_a_checkpoint_and_a_final_slash_makes_a_folder(tmp_path):
    result = train(checkpoint=f"{tmp_path}/new/")
    with pytest.raises(ValueError, match="is a checkpoint"):
        mc.save(result, tmp_path / "new/checkpoint.npz")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        mc.save(result, f"{tmp_path}/other/")
    assert_identical(
        train(num_episodes=3500, checkpoint=tmp_path / "new"), train(num_episodes=3500)
    )


def test_a_change_hidden_in_a_function_is_noticed():
    def corridor(cost):
        @mc.struct
        class Costly(Corridor):
            def step(self, key, state, action):
                state, reward, terminated = super().step(key, state, action)
                return state, cost * reward, terminated

        return describe_env(Costly())

    def schedule(steps):
        return describe("algorithm", mc.OnPolicyControl(optax.linear_schedule(1, 0, steps)))

    def distant_goal(prize):
        @mc.struct
        class Distant(Corridor):
            def step(self, key, state, action):
                state, reward, terminated = super().step(key, state, action)
                is_lucky = jax.random.uniform(key) < 1e-7
                return state, reward + is_lucky * jnp.asarray(np.full(8, prize))[state], terminated

        return describe_env(Distant())

    for lines in (corridor, schedule, distant_goal):
        assert lines(100) == lines(100) != lines(110)


READERS = {
    "directly": lambda table, index: jnp.asarray(table)[index],
    "in jit": lambda table, index: jax.jit(lambda i: jnp.asarray(table)[i])(index),
    "in jit in cond": lambda table, index: jax.lax.cond(
        index > 0, jax.jit(lambda: jnp.asarray(table)[index]), lambda: jnp.zeros(())
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_change_in_a_large_array_that_a_step_function_reads_is_noticed(reader, monkeypatch):
    def lines(last_prize):
        prizes = np.append(np.zeros(999), last_prize)

        @mc.struct
        class Paying(Corridor):
            def step(self, key, state, action):
                state, _, terminated = super().step(key, state, action)
                return state, READERS[reader](prizes, state), terminated

        return describe_env(Paying())

    # The walks never reach the last prize, and take a while to compile.
    monkeypatch.setattr("mcjax.storage.identity._random_walks", lambda env: 0)
    assert lines(1) == lines(1) != lines(100)


@both
def test_a_full_disk_leaves_the_last_checkpoint_and_loses_no_work(work, path, monkeypatch):
    def fill_up(file, **arrays):
        file.write(b"PK half a file")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    earlier = work(checkpoint=path)
    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space left") as error:
        patched.setattr(np, "savez", fill_up)
        work(num_episodes=4000, checkpoint=path)
    assert os.listdir(path.parent) == ["work"] and (error.value.result.num_episodes == 4000).all()
    assert_identical(mc.load(path), earlier)


@both
@pytest.mark.parametrize("saving", [False, True])
def test_ctrl_c_keeps_the_work_so_far(work, saving, path, monkeypatch):
    def adjust(pace, seconds, used_up):
        if (calls := next(counter)) == 12:
            _thread.interrupt_main()
        pace._steps = 2.0**12 if calls < 99 else 2.0**20

    options = {"num_episodes": 300_000, **({"points": 3} if work is sweep else {})}
    whole, counter = work(**options), iter(range(10**9))
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt) as stopped:
        patched.setattr(scheduler, "SLICE_SECONDS", 0.002)
        patched.setattr(scheduler.Scheduler, "_adjust", adjust)
        work(**options, checkpoint=path if saving else None)
    partial = stopped.value.result
    assert 0 < partial.num_episodes.max() < 300_000 and repr(partial)
    if saving:
        assert_identical(mc.load(path), partial)
        assert_identical(work(**options, checkpoint=path), whole)


def test_slow_saves_are_made_less_often(path, monkeypatch):
    clock = iter([0, 4.9, 5, 5, 6, 25.9, 26])
    result = train()
    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    file = checkpoint.Checkpoint(path, {})
    assert [file.due, file.due, file.write(result, {}), file.due, file.due] == [0, 1, None, 0, 1]


def test_a_folder_holds_its_checkpoint_and_a_bad_path_fails_at_once(tmp_path):
    assert_identical(train(checkpoint=tmp_path), mc.load(tmp_path))
    with pytest.raises(OSError):
        train(num_episodes=10**15, checkpoint=tmp_path / "checkpoint.npz" / "inside")
    with pytest.raises(ValueError, match="checkpoint does not work inside jit"):
        jax.jit(lambda: train(checkpoint=tmp_path))()
