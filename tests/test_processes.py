"""Work that is killed, or spread over devices and processes, ends as it does in one piece."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import mcjax as mc
from mcjax.storage.checkpoint import locked
from tests import workloads
from tests.workloads import assert_identical

ROOT = Path(__file__).parent.parent


@pytest.fixture
def python():
    started = []

    def start(*words, **options):
        started.append(
            subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, **options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def launch(python, tmp_path):
    def start(kind, out, options, *more, **variables):
        words = ["-m", "tests.workloads", kind, out, json.dumps(options), *more]
        return python(*words, cwd=ROOT, env={**os.environ, **variables})

    return start


def device_count(process):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0
    return int(output.split()[-1])


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def stamp(path):
    return path.stat().st_mtime_ns if path.exists() else None


@pytest.mark.parametrize(("kind", "num_episodes"), [("train", 6_000_000), ("sweep", 500_000)])
def test_killed_work_ends_as_unbroken_work_does(kind, num_episodes, launch, tmp_path):
    path, rng, reached = tmp_path / "saved" / "work", np.random.default_rng(0), []
    options = {"num_episodes": num_episodes, "checkpoint": str(path)}
    work = getattr(workloads, kind)
    for attempt in range(3):
        process, before = launch(kind, tmp_path / "unused", options), stamp(path)
        while stamp(path) == before and process.poll() is None:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.08))
        if attempt == 0:
            process.send_signal(signal.SIGSTOP)  # so that it cannot finish meanwhile
            with pytest.raises(ValueError, match="is in use"):
                work(**options)
        process.kill()
        process.wait()
        reached.append(mc.load(path).num_episodes.min())
    assert reached == sorted(reached) and reached[0] < num_episodes
    assert_identical(work(**options), work(num_episodes=num_episodes))
    assert os.listdir(path.parent) == ["work"]


def test_four_devices_give_what_one_does(launch, tmp_path):
    options = {"num_seeds": 3, "checkpoint": str(tmp_path / "work")}
    workloads.sweep(**{**options, "num_seeds": 1})
    assert device_count(launch("sweep", tmp_path / "out", options, JAX_NUM_CPU_DEVICES="4")) == 4
    assert_identical(mc.load(tmp_path / "out"), workloads.sweep(num_seeds=3))


def test_two_processes_give_what_one_does(launch, tmp_path):
    address = free_address()
    size = {"grid": {"epsilon": [0.05, 0.1, 0.3]}, "num_seeds": 3}
    options = {**size, "checkpoint": str(tmp_path / "work")}
    processes = [launch("sweep", tmp_path / index, options, address, index) for index in "01"]
    assert list(map(device_count, processes)) == [2, 2]
    whole = workloads.sweep(**size)
    for index in "01":
        assert_identical(mc.load(tmp_path / index), whole)
    halves = [mc.load(tmp_path / name).num_episodes for name in ("work", "work.process1")]
    assert sorted(np.count_nonzero(half) for half in halves) == [4, 5]
    # One process can take over from two.
    assert_identical(workloads.sweep(**options), whole)


def test_if_one_process_is_refused_the_other_does_not_wait_for_it(launch, tmp_path, capfd):
    address, options = free_address(), {"checkpoint": str(tmp_path / "work")}
    with locked(tmp_path / "work"):
        processes = [launch("sweep", tmp_path / index, options, address, index) for index in "01"]
        assert [process.wait(240) for process in processes] == [1, 1]
    errors = capfd.readouterr().err
    assert "is in use" in errors and "Process 0 could not start" in errors


def test_the_launch_in_the_manual_runs(python, tmp_path):
    page, address = (ROOT / "docs/sweeps.md").read_text(encoding="utf-8"), free_address()
    (script,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    processes = [python("-c", script, address, index, cwd=tmp_path) for index in "01"]
    assert [process.wait(240) for process in processes] == [0, 0]
    assert (mc.load(tmp_path / "runs.npz").num_episodes == 10_000).all()
