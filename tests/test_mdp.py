import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcjax as mc
from benchmarks.tasks import random_mdp
from mcjax.core.draws import below, second_coordinate
from mcjax.envs.alias import build_alias, draw_alias, pack_alias
from tests.sampling_error import assert_frequencies


def small_tables(**changes):
    """State 0 leads to state 1, which ends in state 2. Nothing leads to state 3."""
    tables = {
        "probs": np.full((4, 2, 2), 0.5),
        "next_states": np.broadcast_to(np.array([1, 2, 2, 0])[:, None, None], (4, 2, 2)),
        "rewards": np.arange(16.0).reshape(4, 2, 2),
        "terminated": np.broadcast_to(np.array([0, 1, 1, 0], bool)[:, None, None], (4, 2, 2)),
        "start_probs": np.array([1.0, 0, 0, 0]),
    }
    return tables | changes


def with_entry(name, place, value):
    table = small_tables()[name].astype(float)
    table[place] = value
    return {name: table}


def chain(length, reward=-1.0):
    """Action a moves on by a states, or slips and stays."""
    moves = np.arange(4)[:, None] * [1, 0]
    next_states = np.minimum(np.arange(length)[:, None, None] + moves, length - 1)
    probs, rewards = (np.broadcast_to(row, next_states.shape) for row in ([0.9, 0.1], reward))
    return mc.MDP(probs, next_states, rewards, next_states == length - 1, np.arange(length) == 0)


def sample_steps(env, state, action, count=20_000):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.tree.map(np.asarray, jax.vmap(lambda key: env.step(key, state, action))(keys))


@pytest.mark.parametrize("bound", [1, 2, 3, 10, 65_535, 65_536, 65_537, 1_000_003, 2**31 - 1])
def test_below_is_the_high_half_of_the_product(bound):
    bits = np.random.default_rng(bound).integers(2**32, size=1000, dtype=np.uint64)
    bits[:4] = 0, 0xFFFF, 0xFFFF0000, 2**32 - 1
    expected = bits * np.uint64(bound) >> np.uint64(32)
    np.testing.assert_array_equal(below(jnp.asarray(bits, jnp.uint32), bound), expected)


@pytest.mark.parametrize("first", [0, 2**31, 2**32 - 2**16, 123_456_789])
def test_the_second_coordinate_is_uniform_even_after_a_rare_first_choice(first):
    bits = np.arange(first, first + 2**16).astype(np.uint32)
    counts = np.bincount(second_coordinate(bits) >> 28)
    # Independent draws would be off by 62 in a typical bin.
    assert np.abs(counts - 2**12).max() <= 8


@pytest.mark.parametrize("seed", range(20))
def test_alias_tables_hold_each_probability_to_32_bits(seed):
    rng = np.random.default_rng(seed)
    rows, width = 50, int(rng.integers(1, 40))
    weights = [
        rng.random((rows, width)) ** 30,
        rng.integers(0, 3, (rows, width)).astype(float),
        np.ones((rows, width)),
        rng.random((rows, width)) * (rng.random((rows, width)) < 0.2),
    ][seed % 4]
    weights[weights.sum(1) == 0, -1] = 1
    probs = weights / weights.sum(1, keepdims=True)

    thresholds, outcomes = build_alias(probs)
    own = thresholds / 2**32
    held = np.bincount(outcomes, np.stack([own, 1 - own], -1).ravel(), probs.size) / width
    np.testing.assert_allclose(held, probs.ravel(), rtol=0, atol=2**-31)
    assert not held[probs.ravel() == 0].any()
    np.testing.assert_array_equal(outcomes // width, np.repeat(np.arange(rows), 2 * width))


def test_an_impossible_outcome_is_not_drawn_at_the_edge_of_any_slot():
    probs = np.array([[0, 0.3, 0, 0.7, 0]])
    thresholds, outcomes = build_alias(probs)
    edges = np.arange(6)[:, None] * 2**32 // 5 + np.arange(-2, 3)
    drawn = draw_alias(
        pack_alias(thresholds, outcomes), 0, 5, jnp.asarray(edges.astype(np.uint32))
    )[0]
    assert set(drawn.ravel().tolist()) == {1, 3}


@pytest.mark.parametrize(("built_wide", "used_wide"), [(True, True), (True, False), (False, True)])
def test_a_reward_keeps_all_the_digits_that_both_modes_have(built_wide, used_wide):
    reward = -1 / 3
    with jax.enable_x64(built_wide):
        env = mc.MDP([[[0.0, 1.0]]], [[[0, 0]]], [[[5, reward]]], [[[False, True]]], [1.0])
    with jax.enable_x64(used_wide):
        _, paid, ended = env.step(jax.random.key(0), 0, 0)
    assert ended
    assert float(paid) == (reward if built_wide and used_wide else float(np.float32(reward)))


def test_too_many_outcomes_are_refused_before_they_are_read():
    huge = np.broadcast_to(np.float64(0), (2**20, 2**5, 2**5))
    with pytest.raises(ValueError, match="1,073,741,824 outcomes, above the limit"):
        mc.MDP(huge, huge, huge, huge, np.ones(2**20))


def test_step_and_reset_follow_the_tables():
    env = random_mdp(0)
    next_states, rewards, terminated = sample_steps(env, 4, 2)
    outcome = np.abs(rewards[:, None] - env.rewards[4, 2]).argmin(1)
    assert_frequencies(np.bincount(outcome), env.probs[4, 2])
    np.testing.assert_array_equal(next_states, env.next_states[4, 2, outcome])
    np.testing.assert_array_equal(terminated, env.terminated[4, 2, outcome])

    env = mc.MDP(**small_tables(start_probs=[0.2, 0.7, 0, 0.1]))
    starts = jax.vmap(env.reset)(jax.random.split(jax.random.key(1), 20_000))
    assert_frequencies(np.bincount(starts), env.start_probs)


def test_a_next_state_listed_twice_keeps_both_rewards():
    env = mc.MDP([[[1 / 3] * 3]], [[[0, 0, 0]]], [[[-1, -100, -1]]], [[[False] * 3]], [1])
    values, counts = np.unique(sample_steps(env, 0, 0)[1], return_counts=True)
    np.testing.assert_array_equal(values, [-100, -1])
    assert_frequencies(counts, [1 / 3, 2 / 3])


def test_float32_rows_are_accepted_and_kept_in_float64():
    probs = np.full((1, 1, 12), 1 / 12, np.float32)
    env = mc.MDP(probs, 0 * probs, probs, probs > 0, [1], discount=1)
    assert env.probs.dtype == env.rewards.dtype == np.float64
    assert env.probs.sum() == pytest.approx(1, abs=1e-15)
    assert isinstance(env.discount, float)


def test_states_are_live_terminal_or_neither():
    env = mc.MDP(**small_tables())
    assert env.live_states.tolist() == [True, True, False, False]
    assert env.terminal_states.tolist() == [False, False, True, False]


def test_an_illegal_action_needs_no_outcomes_and_leads_nowhere():
    changes = with_entry("probs", (1, 0), 0) | with_entry("next_states", (0, 0), 3)
    env = mc.MDP(**small_tables(**changes), action_mask=[[False, True]] * 4)
    assert env.live_states.tolist() == [True, True, False, False]


def test_the_tables_are_copies():
    tables = small_tables()
    env = mc.MDP(**tables)
    tables["rewards"][:] = 0
    assert env.rewards.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_entry("probs", (1, 0, 1), 0.4), r"probs\[1, 0\] sums to 0.9"),
        (with_entry("probs", (1, 0), (1.5, -0.5)), r"probs\[1, 0, 1\] is -0.5"),
        (with_entry("probs", (1, 0, 1), np.nan), r"probs\[1, 0, 1\] is nan"),
        (with_entry("next_states", (2, 1, 0), 4), r"next_states\[2, 1, 0\] is 4.*0 to 3"),
        (with_entry("next_states", (2, 1, 0), -1), r"next_states\[2, 1, 0\] is -1"),
        (with_entry("next_states", (2, 1, 0), 1.5), r"next_states\[2, 1, 0\] is 1.5"),
        (with_entry("rewards", (0, 1, 1), np.nan), r"rewards\[0, 1, 1\] is nan"),
        (with_entry("rewards", (0, 1, 1), 1e39), "finite in float32"),
        (with_entry("terminated", (0, 0, 0), 2), "True or False"),
        (with_entry("start_probs", 1, 1), "start_probs sums to 2"),
        ({"probs": np.ones((4, 2))}, r"\[states, actions, outcomes\]"),
        ({"rewards": np.ones((4, 2))}, r"rewards has shape \(4, 2\)"),
        ({"start_probs": [[1], [0, 0]]}, "ragged"),
        ({"action_mask": [[1, 1], [0, 0], [1, 1], [1, 1]]}, "no legal action in state 1"),
        ({"discount": 1.1}, "discount is 1.1"),
        ({"max_steps": 0}, "max_steps must be a whole number"),
    ],
)
def test_bad_tables_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        mc.MDP(**small_tables(**changes))


@pytest.mark.parametrize(("state", "action", "name"), [(4, 0, "state"), (0, -1, "action")])
def test_a_step_out_of_range_is_an_error(state, action, name):
    with pytest.raises(ValueError, match=f"{name} is"):
        mc.MDP(**small_tables()).step(jax.random.key(0), state, action)


@pytest.mark.parametrize("reward_shape", [(5, 2), (5, 2, 5)])
def test_from_dense_keeps_only_possible_outcomes_and_skips_terminal_rows(reward_shape):
    rng = np.random.default_rng(0)
    transitions = rng.permuted(np.tile([0.25, 0.75, 0, 0, 0], (5, 2, 1)), axis=-1)
    rewards = rng.normal(size=reward_shape)
    transitions[4] = rewards[4] = np.nan
    env = mc.MDP.from_dense(transitions, rewards, [0.25] * 4 + [0], terminal=np.arange(5) == 4)

    assert env.num_outcomes == 2
    dense = (env.probs[..., None] * np.eye(5)[env.next_states]).sum(2)
    np.testing.assert_allclose(dense[:4], transitions[:4])
    expected = (transitions * rewards.reshape(5, 2, -1)).sum(-1)
    np.testing.assert_allclose((env.probs * env.rewards).sum(-1), [*expected[:4], [0, 0]])
    np.testing.assert_array_equal(env.terminated, env.next_states == 4)
    assert (dense[4, :, 4] == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": np.full((2, 3, 3), 1 / 3)}, "swapaxes"),
        ({"transitions": np.full((3, 2, 3), 0.33)}, r"transitions\[0, 0\] sums to 0.99"),
        ({"transitions": np.zeros((3, 2, 3))}, r"transitions\[0, 0\] sums to 0"),
        ({"transitions": np.tile([0, 2, -1], (3, 2, 1))}, r"transitions\[0, 0, 2\] is -1"),
        ({"rewards": np.zeros(3)}, "rewards has shape"),
        ({"rewards": np.full((3, 2), np.inf)}, r"rewards\[0, 0\] is inf"),
        ({"terminal": [2]}, "terminal has shape"),
        ({"terminal": [0, 1, 2]}, r"terminal\[2\] is 2"),
    ],
)
def test_bad_dense_tables_are_named(changes, message):
    tables = {"transitions": np.full((3, 2, 3), 1 / 3), "rewards": np.zeros((3, 2))}
    with pytest.raises(ValueError, match=message):
        mc.MDP.from_dense(**(tables | changes), start_probs=[1, 0, 0])


@pytest.mark.parametrize("dense", [False, True])
def test_traced_tables_are_mapped_and_bad_ones_give_nan(dense):
    def build(heads):
        probs, rewards = jnp.tile(jnp.array([1 - heads, heads]), (2, 1, 1)), [[[0, 1]]] * 2
        if dense:
            return mc.MDP.from_dense(probs, rewards, [1, 0], terminal=[False, True])
        return mc.MDP(probs, rewards, rewards, rewards, [1, 0])

    def play(heads):
        env, keys = build(heads), jax.random.split(jax.random.key(0), 4000)
        return jax.vmap(lambda key: env.step(key, 0, 0)[1])(keys).sum()

    wins = np.asarray(jax.jit(jax.vmap(play))(jnp.array([0, 0.3, 1, 1.5])))
    assert_frequencies(np.stack([wins, 4000 - wins], -1)[:3], [[0, 1], [0.3, 0.7], [1, 0]])
    assert np.isnan(wins[3])


def test_a_model_of_the_same_shape_does_not_compile_again():
    traces = []

    @jax.jit
    def reward(env):
        traces.append(env)
        return env.step(jax.random.key(0), 0, 1)[1]

    assert [reward(chain(10, -1.0)), reward(chain(10, 2))] == [-1, 2]
    assert len(traces) == 1


def test_a_long_chain_needs_memory_by_outcomes():
    chain(2)
    tracemalloc.start()
    try:
        env = chain(100_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert env.live_states.sum() == 99_999
    assert peak < 100e6


def test_the_general_chart_lists_live_states():
    env = mc.MDP(**small_tables())
    chart = env.format_policy([[0, 1], [0.25, 0.75], [0, 0], [0, 0]])
    assert chart == "state 0: action 1\nstate 1: action 0 (0.25), action 1 (0.75)"
    assert chain(101).format_policy(np.ones(101)).endswith("state 39: action 1\n... and 60 more")
