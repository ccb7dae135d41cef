"""The default control settings find the optimum.

`benchmarks/learning.py` does the same with ten seeds and the full budgets.
"""

import jax
import numpy as np
import pytest

import mcjax as mc

KEY = jax.random.key(0)
CONTROL = [mc.ExploringStarts, mc.OnPolicyControl, mc.OffPolicyControl]


def loss(env, result):
    best = mc.solve(env).start_value
    return (best - mc.exact_values(env, result.policy).start_value) / abs(best)


@pytest.mark.parametrize("algorithm", CONTROL)
@pytest.mark.parametrize("discount", [0.99, 1.0])
def test_defaults_walk_along_the_cliff_and_report_nothing(algorithm, discount):
    env = mc.from_gymnasium("CliffWalking-v1", discount=discount)
    result = mc.train(KEY, env, algorithm(), num_episodes=2**19)
    assert loss(env, result) < 1e-9
    assert result.diagnosis == ()


@pytest.mark.parametrize("algorithm", [*CONTROL, mc.MCBasic])
def test_defaults_solve_the_grid_whatever_the_unit_of_reward(algorithm):
    for unit in (1, 1000):
        env = mc.envs.GridWorld(target_reward=unit, forbidden_reward=-10 * unit, wall_reward=-unit)
        result = mc.train(KEY, env, algorithm(), num_episodes=2**18)
        assert loss(env, result) < 0.01
        assert result.diagnosis == ()


def test_mc_basic_solves_blackjack():
    env = mc.envs.Blackjack()
    result = mc.train(KEY, env, mc.MCBasic(), num_episodes=2**25)
    assert loss(env, result) * 0.0431 < 0.001


def test_a_fixed_epsilon_approaches_the_best_soft_policy():
    env = mc.envs.GridWorld()
    exact = mc.solve(env, epsilon=0.2)
    result = mc.train(KEY, env, mc.OnPolicyControl(0.2), num_episodes=2**20)
    soft = mc.exact_values(env, mc.epsilon_greedy(result.q, 0.2))
    assert exact.start_value - soft.start_value < 0.01 * abs(exact.start_value)
    assert np.median(np.abs(result.q - exact.q) / result.q_stderr) < 1.5


def test_warm_starts_reach_the_end_of_a_long_narrow_path():
    # Action 0 goes on and any other ends the episode, so a uniform walk never gets far.
    length = 12
    onward = np.broadcast_to(np.minimum(np.arange(length) + 1, length - 1)[:, None], (length, 4))
    ends = (np.arange(4) > 0) | (np.arange(length) == length - 1)[:, None]
    tables = [table[..., None] for table in (np.ones((length, 4)), onward, 1.0 * ~ends, ends)]
    env = mc.MDP(*tables, np.eye(length)[0])
    schedule = mc.schedules.Linear(1, 0, 20_000)
    result = mc.train(KEY, env, mc.OnPolicyControl(schedule), num_episodes=2**16)
    assert loss(env, result) == 0
    assert result.visits[length - 1].min() > 0


def test_a_short_exploring_start_knows_where_it_led():
    env, algorithm = mc.envs.Blackjack(), mc.ExploringStarts()
    episodes = mc.rollout(KEY, env, algorithm.behavior(algorithm.init(env)), num_episodes=50)
    assert all(env.terminal_states[episode.last_state] for episode in episodes)


@pytest.mark.parametrize("algorithm", CONTROL)
def test_where_waiting_is_free_the_policy_still_arrives(algorithm):
    env = mc.from_gymnasium("FrozenLake8x8-v1", is_slippery=False)
    for seed in range(3):
        result = mc.train(jax.random.key(seed), env, algorithm(), num_episodes=2**17)
        assert loss(env, result) < 0.01
        changed = (result.policy != mc.greedy(result.q)).any(-1)
        assert not mc.exact_values(env, mc.greedy(result.q)).v[np.asarray(changed)].any()


@pytest.mark.parametrize(("name", "slips"), [("FrozenLake8x8-v1", False), ("FrozenLake-v1", True)])
def test_mc_basic_closes_no_free_loop(name, slips):
    env = mc.from_gymnasium(name, is_slippery=slips)
    for seed in range(4):
        result = mc.train(jax.random.key(seed), env, mc.MCBasic(), num_episodes=2**20)
        assert loss(env, result) < 0.01


def test_a_stopping_rule_is_not_fooled_by_small_updates():
    env, algorithm = mc.from_gymnasium("FrozenLake-v1", discount=0.99), mc.OnPolicyControl()
    for seed in range(3):
        options = {"num_episodes": 2**21, "stop": mc.stop.StablePolicy()}
        result = mc.train(jax.random.key(seed), env, algorithm, **options)
        assert loss(env, result) < 0.05
