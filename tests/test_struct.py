import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcjax as mc
from mcjax.core.pytree import assign, replace


@mc.struct
class Settings:
    rate: float = 0.5
    mode: str = "first"
    width: int = mc.static(3)
    max_steps: int = 10

    def __post_init__(self):
        if self.rate < 0:
            raise ValueError("rate is negative")


@mc.struct
class Doubled:
    value: float

    def __init__(self, half):
        assign(self, value=2 * half)


def test_numbers_are_leaves_and_modes_and_sizes_are_static():
    assert jax.tree.leaves(Settings()) == [0.5]
    structure = jax.tree.structure(Settings())
    assert jax.tree.structure(Settings(rate=0.1)) == structure
    for changed in (Settings(mode="every"), Settings(width=4), Settings(max_steps=5)):
        assert jax.tree.structure(changed) != structure


def test_any_kind_of_number_in_a_float_field_compiles_once():
    traces = []

    @jax.jit
    def rate(settings):
        traces.append(settings)
        return settings.rate

    given = (0, 0.25, np.float32(0.5), np.int64(1))
    assert [rate(Settings(value)) for value in given] == [0, 0.25, 0.5, 1]
    assert len(traces) == 1


def test_checks_run_for_the_user_but_not_when_jax_rebuilds():
    with pytest.raises(ValueError, match="negative"):
        Settings(-1.0)
    assert jax.jit(lambda settings: settings)(Settings()).rate == 0.5
    assert jax.tree.map(lambda rate: -rate, Settings()).rate == -0.5


def test_a_struct_is_frozen_and_replace_copies_it():
    settings = Settings()
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.rate = 1.0
    assert (replace(settings, rate=1.0).rate, settings.rate) == (1.0, 0.5)


def test_an_own_init_is_kept_and_inherited():
    @mc.struct
    class Child(Doubled):
        pass

    assert Doubled(2).value == Child(2).value == 4
    np.testing.assert_array_equal(jax.vmap(Child)(jnp.arange(3.0)).value, [0, 2, 4])


def test_repr_shows_shapes_in_place_of_arrays():
    assert repr(Doubled(np.zeros((2, 3)))) == "Doubled(value=float64[2, 3])"


def test_a_struct_survives_pickling():
    assert vars(pickle.loads(pickle.dumps(Settings(0.1, width=7)))) == vars(Settings(0.1, width=7))
