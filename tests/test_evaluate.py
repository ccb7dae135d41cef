"""Off-policy evaluation: estimates, intervals and the verdict."""

import json
import tracemalloc

import jax
import numpy as np
import pytest

import mcjax as mc
from benchmarks.tasks import random_mdp
from mcjax.evaluation import intervals
from mcjax.evaluation.estimators import Ratio, StepWeights

COIN = np.full((1, 2), 0.5)


def read(*episodes, **columns):
    """Episodes of steps (state, action, reward, probability), by way of the reader."""
    rows = [(number, *step) for number, episode in enumerate(episodes) for step in episode]
    names = ("episode", "state", "action", "reward", "behavior_prob")
    return mc.read_episodes({**dict(zip(names, zip(*rows, strict=True), strict=False)), **columns})


def bandit(actions, rewards, probs=0.5, **columns):
    return mc.read_episodes({"action": actions, "reward": rewards, "prob": probs, **columns})


def values(report):
    return {name: estimate.value for name, estimate in report.estimates.items()}


def stderr(estimate):
    return (estimate.interval[1] - estimate.interval[0]) / 3.92


@pytest.fixture(scope="module")
def task():
    env = random_mdp(0, discount=0.9)
    behavior = np.full((6, 3), 1 / 3)
    log = mc.rollout(jax.random.key(0), env, behavior, num_episodes=20_000)
    return env, behavior, log


def test_a_worked_example():
    episodes = read(
        [(0, 0, 1, 0.5), (1, 0, 2, 0.25)], [(0, 0, 1, 0.5), (1, 1, 5, 0.75)], [(0, 1, 7, 0.5)]
    )
    report = mc.evaluate(episodes, [[1, 0], [0.75, 0.25]])
    expected = {"ordinary": 22 / 3, "weighted": 3.3, "per_decision": 58 / 9}
    # Time 0 has the weights (2, 2, 0), and time 1 has (6, 2/3, 0).
    expected["weighted_per_decision"] = 1 + (12 + 10 / 3) / (20 / 3)
    expected["model"] = 1 + 0.75 * 2 + 0.25 * 5
    assert {name: values(report)[name] for name in expected} == pytest.approx(expected)
    assert report.effective_size == pytest.approx(1.2195, abs=1e-4)
    assert not report.reliable


def test_discounting_aware_terms_of_one_episode():
    episodes = read([(0, 0, 1, 0.5), (1, 0, -2, 1), (2, 0, 3, 0.5)])
    found = values(mc.evaluate(episodes, [[1, 0], [0.5, 0.5], [0.75, 0.25]], discount=0.5))
    names = "ordinary", "per_decision", "discounting_aware", "weighted_discounting_aware"
    assert [found[name] for name in names] == pytest.approx([1.125, 2.125, 1.5, 1.5 / 1.625])


@pytest.mark.parametrize("length", [64, 2000])
@pytest.mark.parametrize(("target", "behavior"), [(1, 0.25), (0.25, 1)])
def test_weights_neither_overflow_nor_vanish(length, target, behavior):
    rest = [(0, 0, 0, behavior)] * (length - 1)
    episodes = read([*rest, (0, 0, 1, behavior)], [*rest, (0, 0, 3, behavior)])
    report = mc.evaluate(episodes, [[target, 1 - target]])
    assert report.value == values(report)["weighted_per_decision"] == pytest.approx(2)
    assert report.effective_size == pytest.approx(2)
    assert not any(np.isinf(list(values(report).values())))
    json.dumps(report.to_dict(), allow_nan=False)


def test_no_overlap_is_undefined():
    report = mc.evaluate(bandit([0] * 5, 1.0), [[0, 1]])
    assert np.isnan([*values(report).values(), *report.interval, report.gain.value]).all()
    assert "No overlap" in report.reasons[0] and "undefined" in str(report)


def test_an_action_that_the_log_cannot_show_is_named():
    actions = np.tile(["wait", "call"], 1000)
    episodes = bandit(actions, np.arange(2000) % 3, state="home")
    report = mc.evaluate(episodes, {"home": {"wait": 0.48, "call": 0.48, "visit": 0.04}})
    (reason,) = report.reasons
    assert "action 'visit' in state 'home'" in reason
    assert report.diagnostics.unsupported_share == pytest.approx(0.04)


def test_actions_missing_by_chance_are_no_reason():
    random = np.random.default_rng(0)
    actions, rewards = random.integers(2, size=(2, 1000))
    report = mc.evaluate(bandit(actions, rewards, state=np.arange(1000) // 2), COIN.repeat(500, 0))
    assert report.reliable and report.diagnostics.unlogged_share > 0.2


def test_each_resample_is_normalised():
    report = mc.evaluate(bandit([0] * 4, 5, 0.25 / np.array([1, 3, 0.5, 2])), [[0.25, 0.75]])
    assert report.estimates["weighted"].interval == pytest.approx((5, 5))
    assert stderr(report.estimates["ordinary"]) > 1


def test_one_row_has_a_value_and_no_interval():
    report = mc.evaluate(bandit([1], 1), [[0.9, 0.1]])
    assert values(report)["ordinary"] == pytest.approx(0.2)
    assert np.isnan(report.interval).all() and not report.reliable


def test_probabilities_are_estimated_only_on_request():
    episodes = mc.read_episodes({"action": [0, 0, 0, 1], "reward": [1, 1, 1, 0]})
    with pytest.raises(ValueError, match="estimate_behavior"):
        mc.evaluate(episodes, COIN)
    report = mc.evaluate(episodes, COIN, estimate_behavior=True, return_range=(0, 1))
    assert [report.value, values(report)["ordinary"]] == pytest.approx([0.5, 0.5])
    assert report.behavior_estimated and "were estimated" in str(report)
    assert np.isnan(report.bound).all()


@pytest.mark.parametrize(("unfinished", "discount"), [(0, 1), (100, 1), (100, 0.001)])
def test_unfinished_episodes_count_as_far_as_they_matter(unfinished, discount):
    flags = np.where(np.arange(1000) < unfinished, "False", "True")
    log = bandit([0, 1] * 500, np.arange(1000) % 3, terminated=flags, episode=range(1000), state=0)
    report = mc.evaluate(log, COIN, discount=discount)
    assert report.num_unfinished == unfinished
    assert report.reliable == (unfinished * discount < 1)
    assert ("100 of the 1,000 episodes are unfinished" in str(report)) == bool(unfinished)


@pytest.mark.parametrize(("clicks", "reliable"), [(0, False), (2, False), (40, True)])
def test_a_value_that_rests_on_a_few_rewards_is_doubted(clicks, reliable):
    report = mc.evaluate(bandit([0, 1] * 1000, np.arange(2000) < clicks), COIN)
    assert report.reliable == reliable


def test_wrong_probabilities_show_in_the_mean_weight():
    (reason,) = mc.evaluate(bandit([0, 1] * 500, np.arange(1000) % 3, 0.3), COIN).reasons
    assert "mean weight is 1.67" in reason


def test_every_estimator_finds_the_exact_value(task):
    env, behavior, log = task
    target = 0.8 * behavior + 0.2 * mc.solve(env).policy
    exact, logged = (mc.exact_values(env, policy).start_value for policy in (target, behavior))
    report = mc.evaluate(log, target, discount=0.9)
    for name, estimate in report.estimates.items():
        error = stderr(report.estimates["doubly_robust"] if name == "model" else estimate)
        assert abs(estimate.value - exact) < 4 * error, name
    assert abs(report.gain.value - (exact - logged)) < 4 * stderr(report.gain)
    assert stderr(report.gain) < stderr(report.logged)
    assert stderr(report.estimates["doubly_robust"]) < stderr(report.estimates["per_decision"])
    assert report.reliable and report.estimator == "weighted_per_decision"
    assert not mc.evaluate(log, mc.solve(env).policy, discount=0.9).reliable


def test_on_policy_the_interval_is_that_of_a_mean_and_the_gain_is_zero(task):
    _, behavior, log = task
    report, returns = mc.evaluate(log, behavior, discount=0.9), np.asarray(log.returns(0.9))
    assert report.value == pytest.approx(returns.mean(), abs=1e-5)
    # 2,000 resamples of 4,096 groups give a width to about 2.5%.
    assert stderr(report) == pytest.approx(returns.std() / len(log) ** 0.5, rel=0.1)
    assert report.gain.interval == pytest.approx((0, 0), abs=1e-5)


def test_doubly_robust_is_unbiased_where_its_model_overfits():
    # With one step in each state, a model that saw the step itself would predict it exactly.
    actions = np.random.default_rng(0).choice(2, 4000, p=[0.8, 0.2])
    log = bandit(actions, actions, np.where(actions, 0.2, 0.8), state=np.arange(4000))
    report = mc.evaluate(log, np.tile([0.55, 0.45], (4000, 1)))
    robust = report.estimates["doubly_robust"]
    assert abs(robust.value - 0.45) < 4 * stderr(robust) < 0.1


def test_the_model_goes_on_after_a_cut():
    log = {"episode": [0, 0, 1], "state": 0, "action": 0, "reward": 1, "prob": 1, "done": False}
    assert values(mc.evaluate(mc.read_episodes(log), [0], discount=0.9))["model"] == pytest.approx(
        10
    )
    assert np.isnan(values(mc.evaluate(mc.read_episodes(log), [0]))["model"])


def test_per_decision_effects_are_the_derivatives_of_the_estimate():
    random, lengths = np.random.default_rng(0), np.array([1, 4, 2, 3, 4])
    used = np.arange(4) < lengths[:, None]
    rewards, logs = random.normal(size=(2, 5, 4)) * used
    weights = np.exp(logs.cumsum(1))

    def estimate(counts):
        return (counts @ (weights * rewards) / (counts @ weights)) @ 0.9 ** np.arange(4)

    steps = mc.Episodes.from_arrays(lengths, *np.zeros((3, 14))).steps()
    with np.errstate(all="ignore"):
        ratio = Ratio(StepWeights(steps, np.log(weights)[used], 0.9).weighted(rewards[used]))
    assert ratio.value == pytest.approx(estimate(np.ones(5)))
    slopes = (estimate(1 + 1e-6 * np.eye(5)) - ratio.value) / 1e-6
    np.testing.assert_allclose(ratio.influences, slopes, atol=1e-5)


def test_the_bound_holds_where_the_heavy_weights_are_missing():
    # The target's value, 0.5, comes from an action that is logged one time in a thousand.
    random, misses = np.random.default_rng(0), 0
    for _ in range(200):
        rare = random.random(500) < 0.001
        with np.errstate(divide="ignore"):
            log_weights = np.log(0.5 / np.where(rare, 0.001, 0.999))
            low, high = intervals.finite_sample_bound(rare * 1.0, log_weights, (0, 1), 0.95)
        misses += not low <= 0.5 <= high
    assert misses <= 10


def test_the_bound_is_useful_and_checks_its_range():
    log = bandit([0, 1] * 2000, [0, 1] * 2000)
    report = mc.evaluate(log, [[0.3, 0.7]], return_range=(0, 1))
    assert 0.65 < report.bound[0] < 0.7 < report.bound[1] < 0.75
    with pytest.raises(ValueError, match="Episode 1 has the return 1, outside"):
        mc.evaluate(log, COIN, return_range=(0, 0.5))


def test_memory_follows_the_rows_and_not_the_longest_episode():
    ids = np.minimum(np.arange(610_000), 600_000)
    tracemalloc.start()
    log = bandit(ids % 2, 1.0, episode=ids, state=0)
    report = mc.evaluate(log, COIN)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.value == pytest.approx(610_000 / 600_001)
    assert log.flags.size < 2 * len(ids) and peak < 400 * len(ids)


@pytest.mark.parametrize(
    "options",
    [
        {"discount": 1.5},
        {"confidence": 95},
        {"confidence": 1},
        {"return_range": (1, 0)},
        {"num_resamples": 10**9},
        {"estimator": "best"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mc.evaluate(bandit([0], 1), COIN, **options)
