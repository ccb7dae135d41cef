import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcjax as mc
from mcjax.envs import Blackjack, GridWorld, Racetrack, check_env
from mcjax.envs.check import check_signatures


@mc.struct
class Walk(mc.Env):
    cost: float = 1.0
    length: int = 4
    num_states, num_actions, max_steps = 4, 2, 16

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        state = state + action
        return state, -self.cost, state == 3


@mc.struct
class Wanderer(mc.Env):
    """A state of many types, and a reward and a flag that are Python values."""

    num_states, num_actions, max_steps = 3, 2, 4

    def reset(self, key):
        return self.reset_to(key, 0)

    def reset_to(self, key, index):
        return {"place": jnp.int8(index), "fuel": 1.0, "key": key}

    def observe(self, state):
        return state["place"]

    def step(self, key, state, action):
        place = jax.random.randint(state["key"], (), 0, 3)
        return {"place": place, "fuel": state["fuel"] / 2, "key": key}, 1, False


def walk_with(**changes):
    return mc.struct(type("Walk", (Walk,), changes))()


def stepping(step):
    """A walk whose step is `step(self, state, action)`."""
    return walk_with(step=lambda self, key, state, action: step(self, state, action))


@pytest.mark.parametrize("build", [Walk, Wanderer, Blackjack, GridWorld, Racetrack])
def test_sound_environments_pass(build):
    check_env(build(), key=jax.random.key(1))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda _, s, a: (s, 0.0, False, False, {}), "without truncated or info"),
        (lambda _, s, a: None, "Walk.step returns None"),
        (lambda _, s, a: ((s, a), 0.0, False), "same structure"),
        (lambda _, s, a: (s[None], 0.0, False), r"int\d+\[1\] as state, .* one shape"),
        (lambda _, s, a: (s / 2, 0.0, False), r"float\d+\[\] as state, .* one type"),
        (lambda _, s, a: ("end", 0.0, False), "end as state: use arrays"),
        (lambda _, s, a: (s, jnp.zeros(1), False), "as reward: return one number"),
        (lambda _, s, a: (s, s == 3, -1.0), "as terminated: return one boolean"),
        (lambda _, s, a: (s if a else 0, 0.0, False), r"test_check_env.py, line \d+\).*jnp.where"),
        (lambda _, s, a: (s, [0.0, 1.0][a], False), "jax.numpy arrays for lists"),
        (lambda env, s, a: (s, jnp.ones(env.length)[s], False), "value of length .*mcjax.static"),
        (lambda env, s, a: (s, 1 if env.length else 0, False), "value of length .*mcjax.static"),
        (lambda env, s, a: setattr(env, "cost", s), "changes the environment"),
    ],
)
def test_a_wrong_step_is_found_by_tracing(step, message):
    with pytest.raises(TypeError, match=message):
        check_signatures(stepping(step))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Walk, "must be an instance"),
        (type("Plain", (Walk,), {})(), "decorate the class"),
        (Walk(cost=len), "Walk.cost is .*mcjax.static"),
        (walk_with(action_mask=lambda self: None), "make the method a property"),
        (walk_with(reset=lambda self, key: (0, 0)), "define observe"),
        (walk_with(reset=lambda self, key: 0.0), r"Walk.observe gives float\d+\[\]"),
        (walk_with(reset_to=lambda self, key, index: (index,)), "Walk.reset_to returns the state"),
    ],
)
def test_a_wrong_definition_is_named(env, message):
    with pytest.raises(TypeError, match=message):
        check_env(env)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (stepping(lambda _, s, a: (s + a, 0, s + a == 4)), "state 3 with action 1, gives state 4"),
        (stepping(lambda _, s, a: (s - a, 0, False)), "gives state -1, but .* 0 to 3"),
        (walk_with(reset=lambda self, key: 4), "Walk.reset gives state 4"),
        (stepping(lambda _, s, a: (s, a / a, False)), "with action 0, gives the reward nan"),
        (walk_with(action_mask=np.arange(8).reshape(4, 2) < 4), "state 2, .* no legal action"),
        (walk_with(terminal_states=[0, 1, 0, 0]), "state 1, which is in terminal_states"),
        (walk_with(terminal_states=[1, 1, 1, 1]), "no state to act in"),
        (walk_with(reset_to=lambda self, key, index: index // 2), r"reset_to\(key, 1\) gives"),
        (stepping(lambda _, s, a: (s, np.random.random() < 0, False)), "uses random or numpy"),
        (stepping(lambda _, s, a: (s, random.random() < 0, False)), "uses random or numpy"),
    ],
)
def test_a_wrong_value_is_found_by_playing(env, message):
    with pytest.raises(ValueError, match=message):
        check_env(env)


def test_a_hidden_counter_is_impure():
    counter = itertools.count()
    with pytest.raises(ValueError, match=r"Walk\.step gives different results"):
        check_env(stepping(lambda _, s, a: (s, next(counter), False)))


def test_illegal_actions_are_not_tried():
    def step(self, key, state, action):
        return state, action / action, False

    check_env(walk_with(step=step, action_mask=[[False, True]] * 4))


def test_a_users_own_error_comes_through():
    with pytest.raises(ValueError, match="invalid literal"):
        check_env(stepping(lambda _, s, a: int("one")))


def test_signatures_can_be_checked_while_tracing():
    assert jax.jit(lambda env: check_signatures(env).shape)(Walk()) == ()
    jax.vmap(lambda slip: check_signatures(GridWorld(slip=slip)).shape)(jnp.zeros(2))
    with pytest.raises(TypeError, match=r"mcjax\.static"):
        jax.jit(check_signatures)(stepping(lambda env, s, a: jnp.ones(env.length)))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(check_env)(Walk())
