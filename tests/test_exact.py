"""The exact solvers, against slow dense loops and values worked out by hand."""

import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from benchmarks.tasks import random_mdp
from mcjax.core.pytree import replace
from mcjax.exact import exact_values, solve

END = None


def task(rows, start=0, **options):
    """`rows[s][a]` is `(next_state, reward)`, or a list of `(probability, next_state, reward)`."""
    rows = [[pair if isinstance(pair, list) else [(1, *pair)] for pair in row] for row in rows]
    shape = (len(rows), max(map(len, rows)), max(len(pair) for row in rows for pair in row))
    tables = np.zeros((4, *shape))
    for state, row in enumerate(rows):
        for action, pair in enumerate(row):
            for outcome, (prob, to, reward) in enumerate(pair):
                tables[:, state, action, outcome] = prob, to or 0, reward, to is END
    return mc.MDP(*tables, np.eye(len(rows))[start], action_mask=tables[0].any(-1), **options)


def masked_mdp(seed, **options):
    legal = np.random.default_rng(seed).random((6, 3)) < 0.6
    legal[np.arange(6), np.arange(6) % 3] = True
    return random_mdp(seed, action_mask=legal, **options)


def loopy_mdp(seed, rewards):
    """Four states at discount 1, with traps, free loops and exact ties."""
    rng, shape = np.random.default_rng(seed), (4, 2, 2)
    first = rng.choice([1, 1, 0.3], shape[:2])
    probs, paid = np.stack([first, 1 - first], -1), rng.choice(rewards, shape)
    return mc.MDP(probs, rng.integers(0, 4, shape), paid, rng.random(shape) < 0.2, np.eye(4)[0])


def corridor(size, *, slip=0.0, cost=0.0, prize=1.0, discount=1.0):
    """Left, right, stay and give up. Going right from the last state wins `prize`."""
    moves = np.array([[-1, 1], [1, -1], [0, 0], [0, 0]]) + np.arange(size)[:, None, None]
    wins, gives_up = moves == size, (np.arange(4) == 3)[:, None]
    probs = np.broadcast_to([1 - slip, slip], moves.shape)
    rewards, start = prize * wins - cost, np.arange(size) == 0
    return mc.MDP(
        probs, moves.clip(0, size - 1), rewards, wins | gives_up, start, discount=discount
    )


def backup(env, v):
    later = np.where(env.terminated, 0, v[env.next_states])
    q = (env.probs * (env.rewards + env.discount * later)).sum(-1)
    return np.where(env.legal_actions, q, np.nan)


def value_iteration(env, steps, *, epsilon=0.0, policy=None):
    v = np.zeros(env.num_states)
    for _ in range(steps):
        q = backup(env, v)
        if policy is None:
            v = (1 - epsilon) * np.nanmax(q, -1) + epsilon * np.nanmean(q, -1)
        else:
            v = np.nansum(policy * q, -1)
    return v, q


def soft(env, actions, epsilon):
    uniform = env.legal_actions / env.legal_actions.sum(-1, keepdims=True)
    return (1 - epsilon) * np.eye(env.num_actions)[np.asarray(actions)] + epsilon * uniform


@pytest.mark.parametrize("horizon", [None, 1, 7])
@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
@pytest.mark.parametrize("discount", [0, 0.9, 1])
def test_solve_matches_value_iteration(discount, epsilon, horizon):
    for seed in range(3):
        env = masked_mdp(seed, discount=discount)
        best = solve(env, epsilon=epsilon, horizon=horizon)
        v, q = value_iteration(env, horizon or 160, epsilon=epsilon)
        assert_allclose(best.v, v, atol=1e-12)
        assert_allclose(best.q, q, atol=1e-12)
        assert_allclose(np.nansum(best.policy * q, -1), v, atol=1e-12)
        assert best.start_value == pytest.approx(v.mean(), abs=1e-12)
        assert_allclose(best.policy.sum(-1), 1)
        assert np.all(best.policy >= soft(env, [0] * 6, 1) * epsilon - 1e-15)
        assert not best.policy[~env.legal_actions].any()


@pytest.mark.parametrize("horizon", [None, 1, 7])
@pytest.mark.parametrize("discount", [0, 0.9, 1])
def test_exact_values_match_repeated_backups(discount, horizon):
    for seed in range(3):
        env = masked_mdp(seed, discount=discount)
        policy = np.random.default_rng(seed).random((6, 3)) * env.legal_actions
        policy /= policy.sum(-1, keepdims=True)
        values = exact_values(env, policy, horizon=horizon)
        v, q = value_iteration(env, horizon or 160, policy=policy)
        assert_allclose(values.v, v, atol=1e-12)
        assert_allclose(values.q, q, atol=1e-12)
        assert_allclose(values.policy, policy)


@pytest.mark.parametrize("epsilon", [0, 0.2])
@pytest.mark.parametrize("rewards", [(0, 0, -1), (0, 0, 0, -2, -1, 1)])
def test_solve_matches_trying_every_policy_among_loops(rewards, epsilon):
    for seed in range(20):
        env, finite, unbounded = loopy_mdp(seed, rewards), [], False
        for actions in itertools.product(range(2), repeat=4):
            policy = soft(env, actions, epsilon)
            moves = np.einsum(
                "sa,sak,sakt->st", policy, env.probs * ~env.terminated, np.eye(4)[env.next_states]
            )
            far_future = np.linalg.matrix_power((np.eye(4) + moves) / 2, 2**24)
            paid = np.einsum("sa,sak,sak->s", policy, env.probs, env.rewards)
            unbounded |= (far_future @ paid)[env.live_states].max() > 1e-7
            if (
                far_future[0] @ np.einsum("sa,sak,sak->s", policy, env.probs, abs(env.rewards))
                < 1e-9
            ):
                finite.append(exact_values(env, policy).start_value)
            else:
                with pytest.raises(ValueError, match="never ends"):
                    exact_values(env, policy)
        if finite and not unbounded:
            assert solve(env, epsilon=epsilon).start_value == pytest.approx(
                max(finite), rel=1e-9, abs=1e-12
            )
        else:
            with pytest.raises(ValueError, match="unbounded" if unbounded else "a finite value"):
                solve(env, epsilon=epsilon)


def test_a_soft_policy_pays_for_its_exploration():
    env = task([[(END, 1), (END, 0)]])
    best = solve(env, epsilon=0.2)
    assert_allclose(best.policy, [[0.9, 0.1]])
    assert best.start_value == pytest.approx(0.9)
    assert exact_values(env, best.q.argmax(-1)).start_value == 1


def test_the_best_policy_does_not_wait_for_ever_on_a_tie():
    env = task([[(0, 0), (1, 0)], [(1, 0), (END, 1)]])
    for best in (solve(env), solve(env, horizon=10**12)):
        assert_array_equal(best.q, 1)
        assert exact_values(env, best.q.argmax(-1)).start_value == 0
        assert exact_values(env, best.policy).start_value == 1


def test_ending_is_preferred_to_an_equally_good_free_loop():
    assert_array_equal(solve(task([[(0, 0), (END, 0)]])).policy, [[0, 1]])


def test_staying_for_free_beats_a_costly_exit():
    best = solve(task([[(END, -5), (1, -1)], [(END, -3), (2, 0)], [(END, -2), (1, 0)]]))
    assert_array_equal(best.v, [-1, 0, 0])
    assert_array_equal(best.policy.argmax(-1), [1, 1, 1])


def test_a_reward_cannot_be_kept_by_putting_off_its_cost():
    # With any time limit, waiting and taking the +1 on the last step earns 1.
    env = task([[(0, 0), (1, 1)], [(END, -2)]])
    assert solve(env).start_value == 0
    assert solve(env, horizon=50).start_value == 1


def test_a_policy_that_never_ends_is_named():
    env = task([[(1, 0)], [(1, -1), (END, -1)]])
    assert_array_equal(solve(env).policy[1], [0, 1])
    with pytest.raises(ValueError, match=r"never ends.*state 1.*discount below 1.*horizon="):
        exact_values(env, [0, 0])
    assert exact_values(env, [0, 0], horizon=10).start_value == -9
    assert exact_values(replace(env, discount=0.5), [0, 0]).start_value == -1


def test_loops_that_the_policy_avoids_spoil_only_their_own_entries():
    env = task(
        [
            [(END, 2), (1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (7, 0), (9, 0)],
            [(1, -1)],
            [(2, 1)],
            [[(0.5, 1, 0), (0.5, 2, 0)]],
            [[(0.5, 4, 1), (0.5, 4, -1)]],
            [(6, 1)],
            [[(0.9, 6, -0.2), (0.1, 5, 0)]],
            [(8, 1)],
            [(7, -1)],
            [(9, 0)],
        ]
    )
    values = exact_values(env, [0] * 10)
    assert values.start_value == 2
    assert_array_equal(values.q[0], [2, -np.inf, np.inf, np.nan, np.nan, -np.inf, np.nan, 0])


def test_the_optimum_avoids_even_a_small_risk_of_a_trap():
    env = task([[[(0.999, END, 100), (0.001, 1, 0)], (END, -7)], [(2, 1)], [(1, -2)]])
    best = solve(env)
    assert_array_equal(best.v, [-7, -np.inf, -np.inf])
    assert_array_equal(best.q[0], [-np.inf, -7])
    with pytest.raises(ValueError, match="No epsilon-soft policy has a finite value: from state 0"):
        solve(env, epsilon=0.1)


@pytest.mark.parametrize(
    "rows",
    [
        [[(END, 0), (1, 0)], [(END, 0), (1, 1e-9)]],
        [[(END, 0), (1, -50)], [(1, -1), (2, -1)], [(2, -1), (1, 2)]],
    ],
    ids=["with an exit", "with no exit"],
)
def test_a_loop_that_gains_is_unbounded(rows):
    with pytest.raises(ValueError, match=r"unbounded.*state 1.*discount below 1"):
        solve(task(rows))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_loop_that_breaks_even_is_not_unbounded(scale):
    steps = scale * np.array([0.1, 0.2, -0.3])
    env = task([[((state + 1) % 3, steps[state]), (END, 0)] for state in range(3)])
    assert_allclose(solve(env).v / scale, [0.3, 0.2, 0], atol=1e-12)


def test_states_that_no_start_reaches_get_values_and_cause_no_error():
    env = task([[(END, 1)], [(0, 2)], [(2, -1)], [(END, 0), (3, 1)], [(END, 5), (3, 0)], []])
    best = solve(env)
    assert_array_equal(best.v, [1, 3, -np.inf, np.inf, np.inf, 0])
    assert_array_equal(best.policy.sum(-1), 1)
    assert_array_equal(exact_values(env, [0] * 6).v, [1, 3, -np.inf, 0, 5, 0])


@pytest.mark.parametrize("horizon", [None, 5])
def test_termination_belongs_to_the_outcome(horizon):
    # State 1 is entered both ways. State 2 is terminal, whatever its own row says.
    next_states, rewards = [[[1], [1]], [[2], [2]], [[0], [2]]], [[[3], [1]], [[4], [0]], [[9]] * 2]
    terminated = [[[True], [False]], [[True], [True]], [[False], [False]]]
    env = mc.MDP(np.ones((3, 2, 1)), next_states, rewards, terminated, [1, 0, 0])
    for values in (solve(env, horizon=horizon), exact_values(env, [1, 0, -1], horizon=horizon)):
        assert_array_equal(values.q, [[3, 5], [4, 0], [0, 0]])
        assert_array_equal(values.v, [5, 4, 0])
        assert_array_equal(values.policy.sum(-1), 1)


def test_ending_on_the_last_allowed_step_counts():
    env = corridor(4)
    assert [solve(env, horizon=steps).start_value for steps in (3, 4)] == [0, 1]
    assert [exact_values(env, [1] * 4, horizon=steps).start_value for steps in (3, 4)] == [0, 1]


@pytest.mark.parametrize("epsilon", [0, 0.3])
def test_following_the_plan_earns_the_value(epsilon):
    env = masked_mdp(4, stop=0.01)
    best, v = solve(env, epsilon=epsilon, horizon=12), np.zeros(6)
    for actions in reversed(best.plan):
        v = np.nansum(soft(env, actions, epsilon) * backup(env, v), -1)
    assert_allclose(v, best.v)
    assert np.asarray(best.plan).shape == (12, 6)
    assert_allclose(best.policy, soft(env, best.plan[0], epsilon))


def test_a_huge_horizon_stops_early_and_keeps_its_last_steps():
    env = task([[(END, 1), (1, 0)], [[(0.5, END, 3), (0.5, 1, 0)]]])
    best = solve(env, horizon=10**15)
    assert best.start_value == pytest.approx(3, abs=1e-14)
    assert len(best.plan) == 10**15
    assert_array_equal(best.plan[-3:], [[1, 0], [1, 0], [0, 0]])
    assert exact_values(env, best.policy, horizon=1e15).start_value == pytest.approx(3, abs=1e-14)
    with pytest.raises(IndexError):
        best.plan[10**15]


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e6])
@pytest.mark.parametrize("discount", [0.9, 1])
def test_the_unit_of_reward_does_not_matter(discount, scale):
    for seed in range(4):
        env = masked_mdp(seed, discount=discount)
        plain, scaled = solve(env), solve(replace(env, rewards=env.rewards * scale))
        assert_allclose(scaled.v / scale, plain.v, rtol=1e-10)
        assert_array_equal(scaled.policy, plain.policy)


def test_a_huge_penalty_does_not_hide_a_small_gain():
    env = task([[(END, 1e-6), (1, 0), (END, -1e12)], [(END, 2e-6)]])
    assert solve(env).start_value == 2e-6


def test_a_discount_near_one_tells_close_loops_apart():
    env = task([[(0, 1), (1, 0)], [(0, 2.00001)]], discount=0.999999)
    expected = 0.999999 * 2.00001 / (1 - 0.999999**2)
    assert solve(env).start_value == pytest.approx(expected, rel=1e-9, abs=1e-12)


def test_a_tiny_chance_of_ending_is_not_rounded_away():
    env = task([[[(1, 0, -1), (1e-20, END, -1)]]])
    assert solve(env).start_value == pytest.approx(-1e20)


def test_episodes_too_long_for_float64_are_refused():
    env, left = corridor(40, slip=0.1, cost=1), np.zeros(40, int)
    with pytest.raises(ValueError, match=r"almost never ends from state 0.*horizon="):
        exact_values(env, left)


def test_solve_recovers_from_a_first_policy_that_almost_never_ends():
    # Rushing is likelier to advance than walking is, but falls back to the start.
    rows = [
        [[(0.5, to, -1), (0.5, 0, -1)], [(0.4, to, -1), (0.6, state, -1)]]
        for state, to in enumerate([*range(1, 80), END])
    ]
    assert solve(task(rows)).start_value == pytest.approx(-2 - 79 / 0.4)


@pytest.mark.parametrize(("slip", "discount"), [(0, 1), (0.2, 1), (0, 0.9999)])
def test_a_distant_prize_is_found(slip, discount):
    size = 20_000
    best = solve(corridor(size, slip=slip, cost=1e-6, discount=discount))
    assert np.all(best.policy[:, 1] == 1)
    assert best.start_value > 0.1


@pytest.mark.parametrize(
    ("odds", "stop", "discount"),
    [([1, 1, 1], 0, 0.999999), ([1, 1, 1], 0.001, 1), ([1000, 1, 1], 0, 0.9999)],
)
def test_large_random_tasks_satisfy_the_bellman_equation(odds, stop, discount):
    env = random_mdp(0, states=3000, actions=2, discount=discount)
    row = np.append((1 - stop) * np.divide(odds, sum(odds)), stop)
    env = replace(env, probs=np.broadcast_to(row, env.probs.shape))
    best = solve(env)
    assert_allclose(backup(env, best.v).max(-1), best.v, rtol=0, atol=1e-12 * best.v.max())


def test_tables_that_came_out_of_jit_are_solved():
    env = masked_mdp(0)
    assert_allclose(solve(jax.jit(lambda env: env)(env)).v, solve(env).v, atol=1e-5)


def test_results_are_float64_and_the_callers_own():
    env = masked_mdp(0)
    first = solve(env)
    assert {table.dtype for table in (first.v, first.q, first.policy)} == {np.dtype(float)}
    assert type(first.start_value) is float
    first.q[:] = first.v[:] = 0
    assert solve(env).start_value == first.start_value
    assert repr(solve(corridor(2), horizon=3)) == (
        "Solution(start_value=1, states=2, actions=4, horizon=3)"
    )


def test_solving_does_not_keep_an_environment_alive():
    env = corridor(3)
    solve(env)
    reference = weakref.ref(env)
    del env
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": -0.1}, r"epsilon is -0.1: give a number in \[0, 1\]"),
        ({"epsilon": np.nan}, "epsilon is nan"),
        ({"epsilon": [0.1, 0.2]}, "epsilon must be one number"),
        ({"horizon": 0}, "horizon must be a whole number of at least 1"),
        ({"horizon": 2.5}, "horizon must be a whole number"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        solve(corridor(2), **options)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 0, 0], "policy has shape"),
        ([0, 2], r"policy\[1\] is 2"),
        ([[0.5, 0.4], [1, 0]], "sums to 0.9"),
        ([0, 1], "action 1 in state 1, where it is illegal"),
    ],
)
def test_bad_policies_are_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        exact_values(task([[(1, 0), (END, 0)], [(END, 0)]]), policy)


def test_an_environment_with_no_tables_is_refused():
    @mc.struct
    class Stepper(mc.Env):
        num_states, num_actions, max_steps = 1, 1, 1

    with pytest.raises(TypeError, match=r"Stepper has only a step function.*mcjax\.MDP"):
        solve(Stepper())
    with pytest.raises(TypeError, match="from_gymnasium"):
        exact_values("FrozenLake-v1", [0])


def test_traced_arguments_are_refused():
    env = corridor(2)
    for name, call, argument in [
        ("env", solve, env),
        ("epsilon", lambda epsilon: solve(env, epsilon=epsilon), 0.1),
        ("policy", lambda policy: exact_values(env, policy), jnp.ones(2, int)),
    ]:
        with pytest.raises(TypeError, match=f"{name} is traced.*outside jit"):
            jax.jit(call)(argument)


def test_an_mdp_that_overrides_step_is_sampled_by_it_and_not_solved():
    @mc.struct
    class Doubled(mc.MDP):
        def step(self, key, state, action):
            state, reward, terminated = super().step(key, state, action)
            return state, 2 * reward, terminated

    env = Doubled([[[1.0]]], [[[0]]], [[[3.0]]], [[[True]]], [1.0])
    assert mc.rollout(jax.random.key(0), env, [0], num_episodes=1).returns()[0] == 6
    with pytest.raises(TypeError, match="Doubled overrides"):
        mc.solve(env)
