"""Step functions that strain the compiler. Run as a program, since XLA aborts on what it lacks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

import mcjax as mc
from tests.sampling_error import assert_within_error


@mc.struct
class Custom(mc.Env):
    """Three steps, each paying what `draw` gives. The last is past the cut."""

    first: Callable[..., Any] = mc.static()  # key -> memory
    draw: Callable[..., Any] = mc.static()  # key, memory -> reward, memory
    unused: Any = (0.5, np.zeros(0))
    num_states, num_actions, max_steps = 4, 2, 2

    def reset(self, key):
        return jnp.int8(0), self.first(key)

    def observe(self, state):
        return state[0]

    def step(self, key, state, action):
        reward, memory = self.draw(key, state[1])
        return (state[0] + 1, memory), reward, state[0] == 2


def common_samplers(key, memory):
    keys = random.split(random.fold_in(random.split(key)[1], 7), 4)
    parts = (
        random.categorical(keys[0], jnp.zeros(3)),
        random.normal(keys[1]) + 1,
        random.randint(keys[2], (), 0, 3),
        random.choice(keys[3], jnp.array([0, 4]), p=jnp.array([0.75, 0.25])),
    )
    return sum(parts) / 4, memory


def control_flow(key, memory):
    heads = lax.while_loop(lambda n: random.bernoulli(random.fold_in(key, n)), lambda n: n + 1, 0)
    one = lax.switch(
        heads % 2, [lambda: 1.0, lambda: lax.cond(heads > 0, lambda: 1.0, lambda: 9.0)]
    )
    return heads * one, memory


def array_operations(key, memory):
    shuffled = random.permutation(key, 3)
    marks = jnp.zeros(3).at[shuffled[0]].set(1)
    return marks @ jnp.sort(shuffled), memory


def small_types(key, memory):
    half, flags, empty = memory
    return 1, (half + jnp.float16(0.5), ~flags, empty)


def own_key(key, memory):
    memory, key = random.split(memory)
    return random.poisson(key, 1.0), memory


def nothing(key):
    return None


# Every reward has mean 1.
ENVIRONMENTS = {
    "common samplers": Custom(nothing, common_samplers),
    "control flow": Custom(nothing, control_flow),
    "array operations": Custom(nothing, array_operations),
    "small types, constant reward": Custom(
        lambda key: (jnp.float16(0), jnp.zeros(2, bool), jnp.zeros((0, 3))), small_types
    ),
    "key in the state": Custom(lambda key: key, own_key),
    "key from the step": Custom(
        lambda key: random.key(0), lambda key, memory: (random.exponential(key), key)
    ),
    "sum in reset": Custom(
        lambda key: random.uniform(key, (2,)).sum(), lambda key, memory: (memory, memory)
    ),
    "wide softmax": Custom(
        nothing, lambda key, memory: (64 * jax.nn.softmax(random.normal(key, (64,)))[0], memory)
    ),
}

if __name__ == "__main__":
    for name, env in ENVIRONMENTS.items():
        print(name, flush=True)
        episodes = mc.rollout(random.key(0), env, np.full((4, 2), 0.5), num_episodes=2**12)
        returns = np.asarray(episodes.returns())
        assert_within_error(returns.mean(), returns.std() / 2**6, 3)
