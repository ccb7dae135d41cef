"""Files follow the schema, so that classes can change."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mcjax as mc
from mcjax.core.pytree import STRUCTS, replace
from mcjax.storage import schema
from tests.format_1 import calls
from tests.test_format_1 import in_32_bits

FORMAT_2 = Path(__file__).parent / "format_2"


@pytest.mark.parametrize("name", schema.FIELDS)
def test_the_schema_has_every_field_of_its_classes(name):
    kind = {**STRUCTS, "mcjax.Labels": mc.Labels}[name]
    assert schema.FIELDS[name] == [field.name for field in dataclasses.fields(kind)]


def test_the_schema_has_every_class_in_a_built_in_state():
    def classes(node):
        if dataclasses.is_dataclass(node):
            yield f"mcjax.{type(node).__name__}"
            for part in vars(node).values():
                yield from classes(part)

    for build in calls.RUNS.values():
        env, algorithm = build()
        assert set(classes(jax.eval_shape(algorithm.init, env))) <= set(schema.FIELDS)


def define(**fields):
    members = {"__annotations__": dict.fromkeys(["count", *fields], int), **fields}
    return mc.struct(type("Tally", (), members | {"__module__": __name__}))


def test_a_class_that_gained_a_field_still_loads_as_itself(tmp_path, monkeypatch):
    result = mc.load(calls.FOLDER / "prediction_result.npz")
    mc.save(replace(result, state=define()(3)), tmp_path / "run.npz")
    grown, name = define(spare=7), "mcjax.History"
    history = mc.struct(
        type("Longer", (STRUCTS[name],), {"__annotations__": {"new": int}, "new": 1})
    )
    monkeypatch.setitem(STRUCTS, name, history)
    loaded = mc.load(tmp_path / "run.npz")
    assert isinstance(loaded.state, grown) and (loaded.state.count, loaded.state.spare) == (3, 7)
    assert isinstance(loaded.history, history) and loaded.history.new == 1


@in_32_bits
def test_a_checkpoint_of_format_2_opens_and_resumes(tmp_path):
    """Commit f37821a wrote it, with `calls.train("on_policy", checkpoint=...)`."""
    saved = mc.load(path := shutil.copy(FORMAT_2 / "on_policy_checkpoint.npz", tmp_path))
    assert saved.history.metrics == {} and saved.state.reached.count > 0
    result = calls.train("on_policy", 2000, checkpoint=path)
    assert result.num_episodes == 2000 and not np.isnan(result.q).any()
    assert_array_equal(result.history.mean_return[:3], saved.history.mean_return[:3])
