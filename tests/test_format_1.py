"""The files that format 1 wrote open whole, and its checkpoints resume."""

import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mcjax as mc
from tests.format_1 import calls
from tests.format_1.calls import FOLDER, SAVED_EPISODES

in_32_bits = pytest.mark.skipif(jax.config.jax_enable_x64, reason="they were saved in 32 bits")


def assert_holds(value, node, arrays):
    """Everything that the file's JSON `node` describes is in `value`, under the same name."""
    if isinstance(node, list):
        for part, inner in zip(value, node, strict=True):
            assert_holds(part, inner, arrays)
    elif not isinstance(node, dict):
        assert value == node
    elif "array" in node:
        array = jax.random.key_data(value) if "key" in node else value
        assert_array_equal(array, arrays[node["array"]], node["array"])
    elif "tuple" in node:
        assert_holds(value, node["tuple"], arrays)
    elif "keys" in node:
        assert_holds([list(value), list(value.values())], [node["keys"], node["values"]], arrays)
    else:
        assert f"mcjax.{type(value).__name__}" == node["class"]
        for name, inner in node["fields"].items():
            assert_holds(getattr(value, name), inner, arrays)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.npz")), ids=lambda path: path.stem)
def test_every_file_opens_whole_and_can_be_saved_again(path, tmp_path):
    arrays = np.load(path)
    contents = json.loads(arrays["contents"].tobytes())
    assert contents["version"] == 1
    mc.save(loaded := mc.load(path), tmp_path / "again.npz")
    for result in (loaded, mc.load(tmp_path / "again.npz")):
        assert_holds(result, contents["result"], arrays)
        assert repr(result)


def test_a_fit_keeps_its_labels():
    frame = mc.load(FOLDER / "fit_result.npz").to_frame()
    assert frame["state"][0] == "room 0" and list(frame["action"][:3]) == ["left", "stay", "right"]


def copy_of(name, tmp_path):
    return shutil.copy(FOLDER / f"{name}_checkpoint.npz", tmp_path)


@in_32_bits
@pytest.mark.parametrize("name", calls.RUNS)
def test_the_same_call_resumes_a_checkpoint(name, tmp_path):
    saved = mc.load(path := copy_of(name, tmp_path))
    for num_episodes in (SAVED_EPISODES, 2000, 3000):
        result = calls.train(name, num_episodes, checkpoint=path)
        assert result.num_episodes == num_episodes
        # A run that began afresh would have drawn other episodes.
        assert result.history.mean_return[0] == saved.history.mean_return[0]
    assert not np.isnan(result.q[saved.visits > 0]).any()


@in_32_bits
def test_the_same_call_resumes_a_run_that_has_a_stopping_rule(tmp_path):
    saved = mc.load(path := copy_of("stopped", tmp_path))
    result = calls.stopped(2000, checkpoint=path)
    assert result.num_episodes == 2000 and (result.visits >= saved.visits).all()


@in_32_bits
def test_the_same_call_resumes_a_sweep(tmp_path):
    saved = mc.load(path := copy_of("algorithms", tmp_path))
    longer = calls.sweep(2000, num_seeds=3, checkpoint=path)
    assert (longer.num_episodes == 2000).all()
    assert_array_equal(longer.curve().runs[:, :2, :3], saved.curve().runs)


@in_32_bits
def test_another_call_is_still_refused(tmp_path):
    path, env = copy_of("on_policy", tmp_path), calls.random_task()
    for algorithm, name in (
        (mc.OnPolicyControl(0.3), "epsilon"),
        (mc.OnPolicyControl(forgetting=1.5), "forgetting"),
        (mc.OnPolicyControl(at_cut="keep"), "at_cut"),
    ):
        with pytest.raises(ValueError, match=f"other work: algorithm.{name}"):
            mc.train(calls.KEY, env, algorithm, num_episodes=1000, checkpoint=path)
