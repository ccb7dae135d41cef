"""The log's model: its value, its verdict, planning in it, and the held-out workflow."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mcjax as mc
from benchmarks.tasks import merged, random_mdp

UNIFORM, TARGET = np.full((6, 3), 1 / 3), np.eye(3)[[0, 1, 2, 2, 1, 0]]
ENV = random_mdp(0, stop=0.05, discount=0.95, max_steps=64)
MODEL = {"discount": 0.95, "estimator": "model"}


def sample(seed, count=2000, env=ENV, policy=UNIFORM):
    behavior = mc.Behavior(policy, follow_tails=False)
    return mc.rollout(jax.random.key(seed), env, behavior, num_episodes=count)


def bandit(actions, rewards, states=None, **columns):
    states = np.zeros(len(actions), int) if states is None else states
    return mc.read_episodes({"state": states, "action": actions, "reward": rewards, **columns})


def value_by_counting(episodes, weights):
    """The slow, obvious model, in which each episode counts by its weight."""
    counts, paid, moves, starts = (
        np.zeros((6, 3)),
        np.zeros((6, 3)),
        np.zeros((6, 3, 6)),
        np.zeros(6),
    )
    for episode, weight in zip(episodes, weights, strict=True):
        starts[episode.states[0]] += weight
        following = [*episode.states[1:], None if episode.terminated else episode.last_state]
        for *pair, reward, state in zip(*episode[:3], following, strict=True):
            counts[*pair] += weight
            paid[*pair] += weight * reward
            if state is not None:
                moves[*pair, state] += weight
    shares = TARGET / counts
    matrix = np.eye(6) - 0.95 * np.einsum("sa,sat->st", shares, moves)
    return starts @ np.linalg.solve(matrix, (shares * paid).sum(1)) / starts.sum()


def test_the_value_and_its_error_are_those_of_a_plain_loop():
    log = sample(0, 100)
    episodes, report = list(log), mc.evaluate(log, TARGET, **MODEL, num_resamples=20_000)
    value = value_by_counting(episodes, np.ones(100))
    assert report.value == pytest.approx(value)
    slopes = [(value_by_counting(episodes, 1 + 1e-6 * one) - value) / 1e-6 for one in np.eye(100)]
    assert np.diff(report.interval)[0] == pytest.approx(3.92 * np.linalg.norm(slopes), rel=0.04)


def test_intervals_cover_on_long_episodes_without_probabilities():
    exact, logs = mc.exact_values(ENV, TARGET).start_value, sample(1, 60_000)
    parts = (merged(logs[first : first + 600], 1) for first in range(0, 60_000, 600))
    reports = [mc.evaluate(part, TARGET, **MODEL, num_resamples=500) for part in parts]
    covered = [report.interval[0] <= exact <= report.interval[1] for report in reports]
    assert sum(covered) >= 95 - 3 * np.sqrt(100 * 0.95 * 0.05)
    assert sum(report.reliable for report in reports) >= 90


def test_the_default_report_gives_the_model_where_weights_cannot_tell():
    log = sample(2)
    report, modelled = mc.evaluate(log, TARGET, discount=0.95), mc.evaluate(log, TARGET, **MODEL)
    assert not report.reliable and modelled.reliable
    assert report.estimates["model"] == (modelled.value, modelled.interval)
    assert "passes its own checks" in report.notes[-1] and "assumes" in report.notes[-1]


def test_the_logging_policy_is_valued_beyond_the_cuts():
    env = random_mdp(0, stop=0.05, discount=0.95, max_steps=4)
    logged = mc.evaluate(sample(3, 20_000, env), TARGET, **MODEL).logged
    error = logged.value - mc.exact_values(env, UNIFORM).start_value
    assert abs(error) < np.diff(logged.interval)[0]


def test_merged_states_are_found_out():
    report = mc.evaluate(merged(sample(4), 2), TARGET[::2], **MODEL)
    assert "leave out something that matters" in report.reasons[0]


def test_a_time_limit_that_counts_as_an_end_is_found_out():
    actions = np.random.default_rng(0).integers(2, size=10_000)
    log = bandit(actions, 1.0 * actions, episode=np.arange(10_000) // 50)
    assert "the number of the step" in mc.evaluate(log, [1], **MODEL).reasons[0]


def test_a_cause_two_steps_back_is_found_out():
    log = mc.Episodes.from_lists([[(0, cue, 0), (1, 0, 0), (2, 0, cue)] for cue in [0, 1] * 200])
    assert "followed the target" in mc.evaluate(log, [1, 0, 0], estimator="model").reasons[0]


def test_a_logger_that_saw_more_than_the_state_is_found_out():
    random = np.random.default_rng(0)
    is_ill = random.random(4000) < 0.5
    chance = np.where(is_ill, 0.9, 0.1)
    treated = random.random(4000) < chance
    probs, rewards = np.where(treated, chance, 1 - chance), random.normal(-1.0 * is_ill)
    report = mc.evaluate(bandit(1 * treated, rewards, prob=probs), [1], estimator="model")
    assert "its logged probability" in report.reasons[0]


@pytest.mark.parametrize(
    ("log", "policy", "reason"),
    [
        (lambda: bandit([0, 1] * 500, np.arange(1000) % 3), [[0.5, 0, 0.5]], "action 2 in state 0"),
        (lambda: bandit([0, 1] * 500, np.zeros(1000)), [1], "too rare"),
        (lambda: bandit([0, 1] * 10, np.arange(20) % 3), [1], "rests on about"),
        (lambda: bandit([0, 1], [1, 1]), [1], "once or never"),
        (lambda: bandit([0] * 99, [1] * 99, truncated=[1] * 99), [0], "does not show how"),
    ],
)
def test_a_log_that_cannot_tell_is_not_reliable(log, policy, reason):
    assert reason in " ".join(mc.evaluate(log(), policy, estimator="model").reasons)


def test_a_loop_that_only_thin_data_close_is_not_taken_for_the_truth():
    # Action 1 was logged once in state 1, where it happened to stay.
    sound = [[(0, 0, reward)] for reward in [0, 1] * 500] + [[(1, 0, 1)]] * 60
    log = mc.Episodes.from_lists([*sound, [(1, 1, 0), (1, 0, 1)]])
    assert "does not show how" in mc.evaluate(log, [0, 1], estimator="model").reasons[0]


def test_selected_episodes_are_whole_and_keep_their_tails():
    log = mc.rollout(jax.random.key(0), ENV, UNIFORM, num_episodes=300)
    assert log.metrics.num_cut > 0
    for index in (slice(5, None, 7), [299, 0, 0], np.asarray(log.lengths) > 30):
        numbers, part = np.arange(300)[index], log[index]
        assert_allclose(part.returns(), np.asarray(log.returns())[numbers], atol=1e-5)
        assert_allclose(part.metrics.mean_return, part.returns().mean(), atol=1e-5)
        for number, episode in zip(numbers, part, strict=True):
            jax.tree.map(assert_array_equal, episode, log[number])
    with pytest.raises(ValueError, match="at least one"):
        log[5:5]


def test_a_split_has_each_episode_once_and_errors_still_name_rows():
    log = bandit([0] * 100, np.arange(100), states=["a"] * 99 + ["b"], prob=[1] * 100)
    first, second = log.split(0.3, seed=1)
    assert len(first) == 30 and first.labels == log.labels
    assert sorted([*first.returns(), *second.returns()]) == list(range(100))
    assert_array_equal(log.split(0.3, seed=1)[0].returns(), first.returns())
    assert not np.array_equal(log.split(0.3, seed=2)[0].returns(), first.returns())
    with pytest.raises(ValueError, match="row 99"):
        mc.evaluate(log[90:], {"a": 0})
    with pytest.raises(ValueError, match="share"):
        log.split(1)


def test_planning_finds_the_optimum_and_its_values():
    fitted, best = mc.fit(sample(5, 20_000), mc.Planning(), discount=0.95), mc.solve(ENV)
    assert mc.exact_values(ENV, fitted.policy).start_value == pytest.approx(best.start_value, 0.01)
    assert_allclose(fitted.v, (fitted.policy * fitted.q).sum(-1), atol=1e-4)
    assert fitted.visits.sum() == fitted.num_steps


def test_planning_keeps_to_the_logger_where_data_are_thin():
    actions, states = [0] * 10 + [1] * 28 + [2] * 2 + [0, 1, 1, 1], [0] * 40 + [2] * 4
    rewards = [1, 2] * 5 + [0] * 28 + [9] * 2 + [5, 0, 0, 0]
    fitted = mc.fit(bandit(actions, rewards, states), mc.Planning())
    assert_allclose(fitted.policy, [[0.95, 0, 0.05], [11 / 44, 31 / 44, 2 / 44], [0.25, 0.75, 0]])
    assert "never acts in 1 of the states" in fitted.diagnosis[-1]
    bold = mc.fit(bandit(actions, rewards, states), mc.Planning(min_count=1))
    assert_array_equal(bold.policy[::2], [[0, 0, 1], [1, 0, 0]])


def test_planning_trusts_one_visit_in_a_task_without_chance():
    assert mc.fit(bandit([0] * 400 + [1], [0] * 400 + [1]), mc.Planning()).policy[0, 1] == 1
    assert (
        mc.fit(bandit([0] * 400 + [1], [-1] + [0] * 399 + [1]), mc.Planning()).policy[0, 1] < 0.01
    )


def test_planning_refuses_endless_gains():
    with pytest.raises(ValueError, match="discount below 1"):
        mc.fit(mc.Episodes.from_lists([[(0, 0, 1)] * 20 + [(0, 1, 0)]] * 20), mc.Planning())


def test_a_fit_is_matched_by_label_and_new_states_follow_the_log():
    january = bandit(
        ["rest", "treat"] * 40, [0, 1] * 20 + [1, 0] * 20, ["ill"] * 40 + ["well"] * 40
    )
    states, rewards = ["fair"] * 40 + ["ill"] * 40, [4, 8] * 20 + [0, 1] * 20
    february = bandit(["rest", "treat"] * 40, rewards, states, prob=[0.5] * 80)
    for estimator in ("model", "weighted"):
        report = mc.evaluate(february, mc.fit(january, mc.Planning()), estimator=estimator)
        assert report.value == pytest.approx((6 + 1) / 2)
        assert any("such as 'fair'" in note for note in report.notes)
    with pytest.raises(ValueError, match="none of the states"):
        mc.evaluate(february[:40], mc.fit(january, mc.Planning()))


@pytest.mark.parametrize("seen", [1, 9])
def test_a_numbered_state_that_the_fit_never_saw_follows_the_log(seen):
    fitted = mc.fit(bandit([0, 1] * 20, [0, 1] * 20, [seen] * 40), mc.Planning())
    actions = [0, 1] * 5 + [0] + [1] * 9
    log = bandit(actions, actions, [seen] * 10 + [5] * 10)
    assert mc.evaluate(log, fitted, estimator="model").value == pytest.approx((1 + 0.9) / 2)


def test_state_columns_in_another_order_are_refused():
    table = {"x": [0, 1], "y": [1, 0], "action": [0, 1], "reward": [1, 0]}
    one, other = (mc.read_episodes(table, columns={"state": list(x)}) for x in ("xy", "yx"))
    with pytest.raises(ValueError, match="in one order"):
        mc.evaluate(other, mc.fit(one, mc.Planning()), estimator="model")


def test_repeated_episodes_are_not_taken_for_new_ones():
    log = bandit([0] * 20, np.arange(20))[list(range(20)) * 50]
    assert "more than once" in mc.evaluate(log, [0], estimator="model").reasons[0]


def test_a_policy_is_not_judged_on_the_episodes_that_fitted_it(tmp_path):
    log = sample(6)
    first, second = log.split()
    mc.save(mc.fit(first, mc.Planning(), discount=0.95), tmp_path / "fit.npz")
    fitted = mc.load(tmp_path / "fit.npz")
    assert mc.evaluate(second, fitted, **MODEL).reliable
    for used, count in ((first, "1,000"), (sample(6), "1,000"), (first[:10], "10")):
        assert f"fitted to {count} of these" in mc.evaluate(used, fitted, **MODEL).reasons[0]


@pytest.mark.parametrize("estimator", ["model", None])
def test_differences_are_paired(estimator):
    env = random_mdp(0, stop=0.4, discount=0.95)
    log, near = sample(7, 5000, env), 0.9 * UNIFORM + 0.1 * TARGET
    options = {"discount": 0.95, "estimator": estimator}
    both = mc.compare(log, {"old": UNIFORM, "new": near}, **options)
    assert both.reports["new"].interval == mc.evaluate(log, near, **options).interval
    gap, exact = both.difference("new", "old"), [mc.exact_values(env, x) for x in (near, UNIFORM)]
    width = np.diff(gap.interval)[0]
    assert abs(gap.value - exact[0].start_value + exact[1].start_value) < width
    assert width < np.diff(both.reports["new"].interval)[0] / 2
    assert both.difference("old", "old") == (0, (0, 0))
    assert both.reliable and "new - old" in repr(both)
    with pytest.raises(ValueError, match="name"):
        both.difference("new", "older")
