"""Bad input gets an error that names the argument and the place; under tracing, a flag and NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcjax as mc
from tests.small_tasks import (
    KEY,
    SHAPE,
    UNIFORM,
    Corridor,
    Misbehaving,
    always,
    pick,
    random_mask,
    random_task,
    stay_or_leave,
)

ONLY_ACTION = np.zeros(4, int)


def train(algorithm=None, env=None, key=KEY, **options):
    algorithm, env = algorithm or mc.Prediction(UNIFORM), env or random_task()
    return mc.train(key, env, algorithm, **{"num_episodes": 10, **options})


def rollout(policy=UNIFORM, env=None, key=KEY, num_episodes=37):
    return mc.rollout(key, env or random_task(), policy, num_episodes=num_episodes)


def update(algorithm, episodes, env=None):
    return algorithm.update(algorithm.init(env or random_task()), episodes)


def with_row(row):
    return np.vstack([UNIFORM[:2], row, UNIFORM[3:]])


def sized(num_states=8, max_steps=64):
    sizes = {"num_states": num_states, "max_steps": max_steps}
    return mc.struct(type("Sized", (Corridor,), sizes))()


def one_step(*step):
    return mc.Episodes.from_lists([[step]])


class Undecorated(mc.Algorithm):
    pass


REFUSALS = {
    "key must be one JAX random key.*got 0": lambda: train(key=0),
    r"key must be one.*shape \(2,\).*vmap": lambda: rollout(key=jax.random.split(KEY)),
    "env must be.*from_gymnasium": lambda: train(env="FrozenLake-v1"),
    "algorithm must be an instance": lambda: train(mc.OnPolicyControl),
    "Undecorated is not a pytree": lambda: train(Undecorated()),
    "num_episodes must be a whole.*got 0": lambda: train(num_episodes=0),
    "num_episodes must be a whole.*got 2.5": lambda: rollout(num_episodes=2.5),
    "num_episodes is traced": lambda: jax.jit(lambda count: train(num_episodes=count))(5),
    "batch_size must be a whole": lambda: train(batch_size=-1),
    "stop must be an instance of Rule": lambda: train(stop=0.01),
    "StablePolicy.*never changes.*StandardError": lambda: train(stop=mc.stop.StablePolicy()),
    "progress does not work inside jit": jax.jit(lambda: train(progress=True)),
    r"discount is 1.5.*\[0, 1\]": lambda: train(env=Misbehaving(discount=1.5)),
    "discount is -0.1": lambda: mc.returns([1.0], -0.1),
    "Corridor cannot do exploring starts.*reset_to": lambda: train(
        mc.ExploringStarts(), Corridor()
    ),
    "cannot do exploring starts.*OnPolicyControl": lambda: mc.MCBasic().init(Corridor()),
    "visits must be one of 'first'": lambda: mc.Prediction(UNIFORM, visits="last"),
    "visits must be one of.*got 'all'": lambda: mc.ExploringStarts(visits="all"),
    "at_cut must be one of": lambda: mc.Prediction(UNIFORM, at_cut="drop"),
    "estimator must be one of": lambda: mc.OffPolicyPrediction(UNIFORM, UNIFORM, estimator="wis"),
    "epsilon is 1.2": lambda: mc.OnPolicyControl(1.2),
    "epsilon is nan": lambda: mc.OffPolicyControl(np.nan),
    "epsilon must be one number": lambda: mc.OnPolicyControl([0.1, 0.2]),
    "epsilon must be an array of numbers, got str": lambda: mc.OnPolicyControl("0.1"),
    "step_size is -1": lambda: mc.Prediction(UNIFORM, step_size=-1),
    "takes no step_size": lambda: mc.OffPolicyControl(step_size=0.1),
    "episodes_per_pair must be a whole": lambda: mc.MCBasic(0),
    "half_life is 0": lambda: mc.schedules.Exponential(1, 0),
    "tolerance is -1": lambda: mc.stop.QChange(-1),
    "rounds must be a whole": lambda: mc.stop.StablePolicy(0),
    "min_episodes is nan": lambda: mc.stop.StandardError(0.1, np.nan),
    r"initial_q has shape \(3,\)": lambda: train(mc.OnPolicyControl(initial_q=[1, 2, 3])),
    "initial_q is inf": lambda: train(mc.Prediction(UNIFORM, initial_q=np.inf)),
    r"target\[2\] sums to 2": lambda: rollout(mc.Behavior(UNIFORM, target=with_row([1, 1, 0]))),
    "warm_up is 2": lambda: mc.OnPolicyControl(warm_up=2),
    "behavior never takes action 0 in state 2.*target takes": lambda: train(
        mc.OffPolicyPrediction(UNIFORM, with_row([0, 0.5, 0.5]))
    ),
    "behavior never takes action 1 in state 2": lambda: train(
        mc.OffPolicyControl(behavior=with_row([0.5, 0, 0.5]))
    ),
    "episodes must be Episodes, got list": lambda: update(mc.Prediction(UNIFORM), [[(0, 0, 1)]]),
    "states holds 6.*only 6 states": lambda: update(mc.Prediction(UNIFORM), one_step(6, 0, 1)),
    "actions holds 3": lambda: update(mc.OnPolicyControl(), one_step(0, 3, 1)),
    "episodes take action 2 in state 0, where it is illegal": lambda: update(
        mc.OnPolicyControl(), one_step(0, 2, 1), stay_or_leave()
    ),
    "no behavior_probs": lambda: update(mc.OffPolicyControl(), one_step(0, 0, 1)),
    "were cut, and lack the rest": lambda: update(
        mc.OffPolicyPrediction(UNIFORM, UNIFORM), rollout(env=random_task(stop=0))
    ),
    "several batches.*vmap": lambda: update(
        mc.Prediction(UNIFORM), jax.tree.map(lambda leaf: leaf[None], one_step(0, 0, 1))
    ),
    "num_states x num_actions is 2,000,000,000.*GB": lambda: train(env=sized(num_states=10**9)),
    "above the limit of 67,108,864": lambda: rollout(env=sized(num_states=10**9)),
    "GB of memory. Ask for fewer episodes": lambda: rollout(num_episodes=10**10),
    "GB of memory. Lower max_steps": lambda: train(mc.OnPolicyControl(), sized(max_steps=10**9)),
    "batch_size is 10,000,000,000, above the limit": lambda: train(batch_size=10**10),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_argument_is_refused_by_name(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("policy", rollout),
        ("policy", lambda policy, env: train(mc.Prediction(policy), env)),
        ("target", lambda policy, env: train(mc.OffPolicyPrediction(policy, UNIFORM), env)),
        ("initial_policy", lambda policy, env: mc.MCBasic(initial_policy=policy).init(env)),
    ],
)
def test_a_bad_policy_is_refused_wherever_one_is_taken(name, use):
    for policy, message in [
        (UNIFORM.T, r" has shape \(3, 6\)"),
        (with_row([0.33, 0.33, 0.33]), r"\[2\] sums to 0.99"),
        (with_row([1.5, -0.5, 0]), r"\[2, 1\] is -0.5"),
        (with_row([np.nan, 0, 1]), r"\[2, 0\] is nan"),
        ([0, 0, 3, 0, 0, 0], r"\[2\] is 3"),
        ([0, 0, 0.5, 0, 0, 0], r"\[2\] is 0.5"),
    ]:
        with pytest.raises(ValueError, match=name + message):
            use(policy, random_task())
    state, action = np.argwhere(~random_mask(0))[0]
    with pytest.raises(ValueError, match=f"{name} takes action {action} in state {state}.*illegal"):
        use(UNIFORM, random_task(action_mask=random_mask(0)))


# State 2 is past max_steps, so what happens there happens in the unrecorded tail.
MISBEHAVIOR = {
    "step went to state 4 from state 1 with action 0": Misbehaving(goes_to=4),
    "step went to state -1 from state 0": Misbehaving(when=0, goes_to=-1),
    "step went to state 4 from state 2.*on the last step too": Misbehaving(when=2, goes_to=4),
    "reward nan in state 1 for action 0": Misbehaving(pays=np.nan),
    "reward -inf in state 2": Misbehaving(when=2, goes_to=3, pays=-np.inf),
    "starts in state -1": Misbehaving(start=-1),
    "starts in state 4": Misbehaving(start=4),
    "state 1, which has no legal action": Misbehaving(blocked=1),
}


@pytest.mark.parametrize("message", MISBEHAVIOR)
def test_a_step_function_that_misbehaves_raises_at_once(message):
    with pytest.raises(ValueError, match=message):
        train(mc.Prediction(ONLY_ACTION), MISBEHAVIOR[message], num_episodes=10**12)
    with pytest.raises(ValueError, match=message):
        rollout(ONLY_ACTION, MISBEHAVIOR[message])


def test_under_tracing_only_the_runs_that_misbehave_are_flagged_and_nan():
    def run(env):
        algorithm = mc.Prediction(ONLY_ACTION)
        episodes = rollout(ONLY_ACTION, env)
        return (
            train(algorithm, env),
            episodes,
            algorithm.estimates(update(algorithm, episodes, env)[0]),
        )

    envs = [Misbehaving(), Misbehaving(discount=1.5), *MISBEHAVIOR.values()]
    runs, episodes, updated = jax.vmap(run)(jax.tree.map(lambda *leaves: jnp.array(leaves), *envs))
    assert runs.fault.tolist() == episodes.fault.occurred.tolist() == [False] + [True] * 9
    assert runs.v[0, 0] == updated.v[0, 0] == 3
    for values in (runs.q, runs.v, runs.q_stderr, episodes.rewards, updated.v):
        assert np.isnan(values[1:]).all()
    assert "went wrong" in repr(pick(runs, 1))


def test_under_tracing_bad_policies_and_missing_coverage_are_flagged():
    rows = [[0.3, 0.3, 0.3], [1.5, -0.5, 0], [np.nan, 0, 1]]
    pairs = [(always(0), UNIFORM), (UNIFORM, always(0))]
    pairs += [(with_row(row), UNIFORM) for row in rows] + [(UNIFORM, with_row(row)) for row in rows]
    runs = jax.vmap(lambda pair: train(mc.OffPolicyPrediction(*pair), num_episodes=1))(
        np.array(pairs)
    )
    assert runs.fault.tolist() == [False] + [True] * 7
    assert np.isnan(runs.v[1:]).all()


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (mc.OnPolicyControl(lambda count: 1 - count / 500), "epsilon stays in"),
        (mc.Prediction(UNIFORM, step_size=lambda count: count / 500), "step_size stays in"),
    ],
)
def test_a_schedule_that_leaves_its_range_raises(algorithm, message):
    with pytest.raises(ValueError, match=message):
        train(algorithm, num_episodes=2000)


def test_traced_episodes_of_another_task_spoil_the_estimate():
    algorithm = mc.Prediction(UNIFORM)
    state, _ = jax.jit(lambda episodes: update(algorithm, episodes))(one_step(SHAPE[0], 0, 1))
    assert np.isnan(algorithm.estimates(state).q).all()
