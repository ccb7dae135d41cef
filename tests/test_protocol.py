"""A user's algorithm gets from the protocol all that a built-in one does."""

import ast
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from benchmarks.own_prediction import OwnPrediction
from tests.compilations import compilations
from tests.sampling_error import assert_within_error
from tests.small_tasks import KEY, SHAPE, UNIFORM, random_task
from tests.workloads import assert_identical

LAYERS = "backend core envs sampling estimation exact logs storage results diagnosis algorithms"
LAYERS = [*LAYERS.split(), "evaluation", "training", "sweeps", "plot", "cli"]


def imports_of(folder):
    for path in (Path(mc.__file__).parent / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mcjax."):
                yield node.module.split(".")[1:]


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_go_one_way(folder):
    assert {parts[0] for parts in imports_of(folder)} <= set(LAYERS[: LAYERS.index(folder) + 1])


@pytest.mark.parametrize("folder", ["training", "sweeps"])
def test_the_engine_knows_only_the_protocol(folder):
    known = [parts for parts in imports_of(folder) if parts[0] in ("algorithms", "logs")]
    assert known and all(parts == ["algorithms", "protocol"] for parts in known)


def test_prediction_written_by_a_user_equals_the_built_in_one_and_has_shares():
    env, long = random_task(), 2_000_000
    with compilations() as compiled:
        own = mc.train(KEY, env, OwnPrediction(UNIFORM), num_episodes=long)
    assert compiled.count("jit(advance)") == compiled.count("jit(join)") == 1
    built_in = mc.train(KEY, env, mc.Prediction(UNIFORM), num_episodes=long)
    assert_array_equal(own.visits, built_in.visits)
    assert_allclose(own.q_stderr, built_in.q_stderr, rtol=1e-4)
    assert_within_error(own.v, own.v_stderr, mc.exact_values(env, UNIFORM).v)


@mc.struct
class Descent(mc.Algorithm):
    """V by gradient steps, with no Q."""

    rate: float = 0.05

    def init(self, env):
        v = jnp.zeros(env.num_states)
        return v, optax.adam(self.rate).init(v)

    def behavior(self, state):
        return UNIFORM

    def update(self, state, episodes):
        returns = episodes.step_returns(episodes.discount, episodes.tail_returns)

        def loss(v):
            return jnp.mean((v[episodes.states] - returns) ** 2, where=episodes.mask)

        value, slope = jax.value_and_grad(loss)(state[0])
        step, moments = optax.adam(self.rate).update(slope, state[1])
        size = episodes.metrics.num_episodes
        metrics = {"loss": value, "batch": {"size": size}, "slope": slope, "all": episodes.metrics}
        return (state[0] + step, moments), metrics

    def estimates(self, state):
        return mc.Estimates(v=state[0])

    def diagnose(self, env, result):
        return ["Too few episodes."] if result.num_episodes < 1000 else []


def descend(num_episodes, **options):
    return mc.train(KEY, random_task(), Descent(), num_episodes=num_episodes, **options)


def test_an_algorithm_needs_no_q():
    result = descend(50_000)
    # Adam's steps keep it within a few times its rate.
    assert_allclose(result.v, mc.exact_values(random_task(), UNIFORM).v, atol=0.25)
    assert np.isnan(result.q).all() and "6 states estimated" in repr(result)
    assert_allclose(result.policy, UNIFORM)
    assert descend(10**6, stop=mc.stop.QChange(0.02)).num_episodes < 10**6


def test_single_numbers_among_the_metrics_reach_the_history():
    history = descend(256 * 40 + 100).history
    assert set(history.metrics) == {"loss", "batch.size"}
    assert history.metrics["loss"].shape == history.episodes.shape
    assert (history.metrics["loss"] > 0).all()
    last = np.diff(history.episodes)[-1] - 100  # the episodes of whole batches in the last point
    assert_allclose(history.metrics["batch.size"][:-1], 256)
    assert_allclose(history.metrics["batch.size"][-1], (256 * last + 100**2) / (last + 100))


def test_an_algorithm_gives_its_own_diagnosis():
    assert descend(500).diagnosis == ("Too few episodes.",) and not descend(2000).diagnosis


def test_the_state_of_an_optimizer_resumes_as_itself(tmp_path):
    whole = descend(5000)
    for num_episodes in (1000, 5000, 5000):
        result = descend(num_episodes, checkpoint=tmp_path / "run")
    assert_identical(result, whole)
    chex.assert_trees_all_equal_structs(result.state, whole.state)
    assert_array_equal(
        mc.load(tmp_path / "run").history.metrics["loss"], whole.history.metrics["loss"]
    )


def test_a_sweep_resumes_such_states_and_keeps_their_metrics(tmp_path):
    def sweep(num_episodes, **options):
        options = {"num_seeds": 2, "num_episodes": num_episodes, "points": [1000], **options}
        grid = {"rate": [0.01, 0.05]}
        return mc.sweep(KEY, lambda rate: (random_task(), Descent(rate)), grid, **options)

    sweep(1000, checkpoint=tmp_path / "runs")
    runs = sweep(3000, checkpoint=tmp_path / "runs")
    alone = mc.train(runs.keys[1, 1], random_task(), Descent(), num_episodes=3000)
    assert_identical(runs.result(1, rate=0.05), alone)
    chex.assert_trees_all_equal_structs(runs.result(1, rate=0.05).state, alone.state)
    assert runs.history.metrics["loss"].shape == runs.history.episodes.shape


@mc.struct
class Counting(OwnPrediction):
    def batch_metrics(self, tables):
        return {"one": 1}


def test_the_metrics_of_shares_reach_the_history():
    history = mc.train(KEY, random_task(), Counting(UNIFORM), num_episodes=10**6).history
    assert_allclose(history.metrics["one"], np.ones(len(history)))


def variant(**members):
    return mc.struct(type("Variant", (OwnPrediction,), members))(UNIFORM)


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"traits": {"chunks": True}}, TypeError, "must be mcjax.Traits"),
        ({"traits": mc.Traits(merges=True)}, ValueError, "needs chunks=True"),
        ({"traits": mc.Traits(chunks=True, lag=0.1)}, NotImplementedError, "needs a method fork"),
        ({"merge": mc.Algorithm.merge}, NotImplementedError, "needs a method merge"),
        ({"traits": mc.Traits(sequential=True)}, NotImplementedError, "method action_probs"),
        ({"estimates": lambda *_: jnp.zeros(SHAPE)}, TypeError, "must return mcjax.Estimates"),
        ({"estimates": lambda *_: mc.Estimates(jnp.zeros(6))}, AssertionError, "Estimates.q"),
    ],
)
def test_a_mistake_in_the_protocol_is_named_before_the_run(members, error, message):
    with pytest.raises(error, match=message):
        mc.train(KEY, random_task(), variant(**members), num_episodes=10**15)


@mc.struct
class OneAtATime(mc.Algorithm):
    probs: float = 1 / 3
    mistake: str = ""
    optimizer: object = mc.static(None)

    traits = mc.Traits(sequential=True)

    def init(self, env):
        return mc.Table.empty(SHAPE)

    def behavior(self, q):
        return UNIFORM

    def action_probs(self, q, where, uniform):
        return jnp.full(3, self.probs)

    def learn(self, q, episode):
        def visit(step, q):
            entry = step.state if self.mistake == "entry" else step.pair
            q = mc.add_return(q, entry, step.reward)
            return q if self.mistake == "bare" else (q,)

        return episode.backward(visit, q)[0]

    def estimates(self, q):
        values = q.estimate * (jnp.nan if self.mistake == "nan" else 1)
        return mc.Estimates(values, policy=jnp.ones(SHAPE[0], int))


def annotated(name, value):
    return variant(**{"__annotations__": {name: object}, name: value})


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (OneAtATime(probs=0.4), "not a distribution"),
        (OneAtATime(probs=0.3), "not a distribution"),
        (OneAtATime(mistake="entry"), "step.pair for one of pairs"),
        (OneAtATime(mistake="bare"), "visit must return a tuple"),
        (variant(traits=mc.Traits(), update=lambda *_: {"a": 1, "b": 2}), "return state, None"),
        (annotated("traits", mc.Traits(chunks=True)), "drop its annotation"),
        (annotated("optimizer", optax.adam(0.1)), r"algorithm.optimizer .* mcjax.static"),
    ],
)
def test_a_slip_in_an_algorithm_is_named(algorithm, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mc.train(KEY, random_task(), algorithm, num_episodes=10)


def test_a_policy_may_be_action_numbers_and_values_that_are_all_nan_are_diagnosed():
    result = mc.train(KEY, random_task(), OneAtATime(mistake="nan"), num_episodes=10)
    assert_allclose(result.policy, np.eye(3)[[1] * SHAPE[0]])
    assert "No state has a value" in result.diagnosis[0]


def test_a_checkpoint_notices_another_learning_rate_in_a_static_optimizer(tmp_path):
    def train(rate, num_episodes):
        algorithm = OneAtATime(optimizer=optax.adam(rate))
        return mc.train(
            KEY, random_task(), algorithm, num_episodes=num_episodes, checkpoint=tmp_path
        )

    train(0.1, 100)
    with pytest.raises(ValueError, match=r"numbers in algorithm\.optimizer"):
        train(5.0, 200)
    assert train(0.1, 200).num_episodes == 200
