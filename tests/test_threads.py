"""mcjax's threads work under the JAX settings of their caller."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mcjax.backend.threads import Threads

SETTINGS = {
    "nans": lambda: jax.debug_nans(True),
    "ranks": lambda: jax.numpy_rank_promotion("raise"),
    "types": lambda: jax.numpy_dtype_promotion("strict"),
    "transfers": lambda: jax.transfer_guard("disallow"),
    "x64": lambda: jax.enable_x64(not jax.config.jax_enable_x64),
    "device": lambda: jax.default_device(jax.devices()[0]),
    "no jit": jax.disable_jit,
    "keys": lambda: jax.default_prng_impl("rbg"),
    "precision": lambda: jax.default_matmul_precision("highest"),
    "mesh": lambda: jax.set_mesh(jax.make_mesh((1,), ("x",))),
}


def settings():
    return jax.config.values, jax.sharding.get_mesh(), jax.sharding.get_abstract_mesh()


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_reaches_a_task_and_not_the_next_one(name):
    with Threads(1) as pool:
        with SETTINGS[name]():
            inside, first = settings(), pool.submit(settings)
        assert first.result() == inside != settings() == pool.submit(settings).result()


@pytest.mark.parametrize(
    ("name", "message", "mistake"),
    [
        ("nans", "invalid value", lambda: jnp.log(-1.0)),
        ("transfers", "Disallowed host-to-device", lambda: jnp.sin(np.ones(3))),
    ],
)
def test_a_guard_fires_in_a_thread(name, message, mistake):
    with Threads(1) as pool, SETTINGS[name](), pytest.raises(Exception, match=message):
        pool.submit(mistake).result()
