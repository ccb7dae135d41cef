"""Work that would not fit in the memory left to the process is refused before it starts."""

import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcjax as mc
from mcjax.backend import memory, placement
from tests.small_tasks import KEY, UNIFORM, Corridor, random_task


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}),
        ("4:memory:/job\n3:cpu:/\n0::/", {"memory/job/memory.limit_in_bytes": 5000}),
        ("4:memory:/docker/name", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_the_limit_of_a_container_counts(groups, limits, tmp_path, monkeypatch):
    for name, text in {"cgroup": groups, "status": "RssAnon:\t  2 kB", **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.bytes_left() == 5000 - 2048


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's limits")
@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_ulimit_counts(kind, monkeypatch):
    monkeypatch.setattr(memory, "_machine_bytes", lambda: 2**50)
    monkeypatch.setattr(memory, "_group_limits", list)
    before = resource.getrlimit(kind)
    limit = 2**42 if before[0] == resource.RLIM_INFINITY else before[0]
    resource.setrlimit(kind, (limit, before[1]))
    try:
        assert 0 < memory.bytes_left() < limit
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.skipif(not placement.on_cpu(), reason="an accelerator has memory of its own")
def test_work_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "bytes_left", lambda: 1e8)
    large = mc.struct(type("Large", (Corridor,), {"num_states": 10**6}))()
    for subject, work in {
        "Tables of 2,000,000": lambda: mc.train(KEY, large, mc.OnPolicyControl(), num_episodes=1),
        "These episodes": lambda: mc.rollout(KEY, random_task(), UNIFORM, num_episodes=10**7),
    }.items():
        with pytest.raises(ValueError, match=f"{subject}.* GB of memory.* has 0.1 GB left"):
            work()


@mc.struct
class Bulky(mc.Env):
    num_states, num_actions, max_steps = 1, 2, 1

    def reset(self, key):
        return jax.random.uniform(key, (10_000,))

    def observe(self, state):
        return 0

    def step(self, key, state, action):
        return jnp.roll(state, 1), state[0], jax.random.bernoulli(key)


@pytest.mark.parametrize("algorithm", [mc.Prediction([0]), mc.OnPolicyControl()])
def test_large_states_take_little_memory(algorithm):
    learn = jax.jit(lambda key: mc.train(key, Bulky(), algorithm, num_episodes=2000))
    compiled = learn.lower(KEY).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6e8
    result = compiled(KEY)
    assert np.abs(result.v - 1) < 5 * result.v_stderr


@pytest.mark.skipif(not placement.on_cpu(), reason="an accelerator has memory of its own")
def test_a_rollout_whose_cut_states_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "bytes_left", lambda: 1e9)
    with pytest.raises(ValueError, match="The states at the cuts need"):
        mc.rollout(KEY, Bulky(), [0], num_episodes=100_000)
