"""The pseudocode of Sutton and Barto's chapter 5 and Zhao's, as slow, obvious float64 loops.

Nothing here uses mcjax. An episode is anything with `states`, `actions`, `rewards`,
`behavior_probs` and `tail_return`.
"""

from collections import defaultdict

import numpy as np


def is_counted(keys, t, visits):
    return {"every": True, "first": keys[t] not in keys[:t], "initial": t == 0}[visits]


def visited_keys(episode, of_pairs):
    states, actions = episode.states.tolist(), episode.actions.tolist()
    return list(zip(states, actions, strict=True)) if of_pairs else states


def collect_returns(episodes, discount, visits, of_pairs):
    """For each state or pair, a list of its returns from each episode, latest step first."""
    collected = defaultdict(list)
    for episode in episodes:
        keys, own = visited_keys(episode, of_pairs), defaultdict(list)
        total = episode.tail_return
        for t in reversed(range(len(keys))):
            total = discount * total + float(episode.rewards[t])
            if is_counted(keys, t, visits):
                own[keys[t]].append(total)
        for key, returns in own.items():
            collected[key].append(returns)
    return collected


def predict(episodes, shape, discount, visits, step_size=None):
    """Section 5.1: V for a `shape` of `(S,)`, and Q for `(S, A)`."""
    values = np.full(shape, np.nan)
    for key, groups in collect_returns(episodes, discount, visits, len(shape) == 2).items():
        returns = np.concatenate(groups)
        if step_size is None:
            values[key] = returns.mean()
            continue
        values[key] = 0
        for total in returns:
            values[key] += step_size * (total - values[key])
    return values


def clustered_stderr(episodes, shape, discount, visits):
    """The standard error of `predict`'s means, with the episode as the unit of independence."""
    errors = np.full(shape, np.nan)
    for key, groups in collect_returns(episodes, discount, visits, len(shape) == 2).items():
        mean, sizes = np.concatenate(groups).mean(), np.array([len(group) for group in groups])
        squares = sum((sum(group) - len(group) * mean) ** 2 for group in groups)
        if len(groups) > 1:
            errors[key] = np.sqrt(squares / (sizes.sum() ** 2 - (sizes**2).sum()))
    return errors


def importance_terms(rewards, ratios, discount, estimator):
    """One visit's share of an estimator's numerator and denominator: eqs. 5.5 to 5.10 and 5.15."""
    length, rho = len(rewards), np.cumprod(ratios)
    discounted = discount ** np.arange(length) * rewards
    if estimator == "per_decision":
        return (rho * discounted).sum(), 1
    if estimator in ("ordinary", "weighted"):
        top, bottom = rho[-1] * discounted.sum(), rho[-1]
    else:
        ends_here = discount ** np.arange(length) * np.append(np.full(length - 1, 1 - discount), 1)
        top, bottom = (ends_here * rho * np.cumsum(rewards)).sum(), (ends_here * rho).sum()
    return top, bottom if estimator.startswith("weighted") else 1


def predict_off_policy(episodes, shape, target, discount, visits, estimator):
    """Sections 5.5, 5.8 and 5.9, by their closed forms and not their recursions."""
    top, bottom, of_pairs = np.zeros(shape), np.zeros(shape), len(shape) == 2
    for episode in episodes:
        keys = visited_keys(episode, of_pairs)
        for t, key in enumerate(keys):
            if not is_counted(keys, t, visits):
                continue
            ratios = (target[episode.states, episode.actions] / episode.behavior_probs)[t:]
            if of_pairs:
                ratios[0] = 1
            terms = importance_terms(episode.rewards[t:].astype(float), ratios, discount, estimator)
            top[key] += terms[0]
            bottom[key] += terms[1]
    return top / np.where(bottom > 0, bottom, np.nan)


class Learner:
    """Tables for control. `best` is each state's greedy action, or -1 until it is first visited."""

    def __init__(self, legal, discount, visits, step_size=None):
        self.legal, self.discount, self.visits, self.step_size = legal, discount, visits, step_size
        self.q, self.weights = np.zeros(legal.shape), np.zeros(legal.shape)
        self.best = np.full(len(legal), -1)

    def improve(self, state):
        values = np.where(self.legal[state], self.q[state], -np.inf)
        if self.best[state] < 0 or values[self.best[state]] < values.max():
            self.best[state] = values.argmax()

    def policy(self, epsilon=0.0):
        probs = self.legal / self.legal.sum(-1, keepdims=True)
        for state in np.flatnonzero(self.best >= 0):
            probs[state] *= epsilon
            probs[state, self.best[state]] += 1 - epsilon
        return probs

    def learn_on_policy(self, episode):
        """Sections 5.3 and 5.4, which differ only in how the episode came about."""
        pairs, total = visited_keys(episode, True), 0.0
        for t, pair in reversed(list(enumerate(pairs))):
            total = self.discount * total + float(episode.rewards[t])
            if is_counted(pairs, t, self.visits):
                self.weights[pair] += 1
                self.q[pair] += (self.step_size or 1 / self.weights[pair]) * (total - self.q[pair])
                self.improve(pair[0])

    def learn_off_policy(self, episode):
        """Section 5.7."""
        total, weight = 0.0, 1.0
        for t, pair in reversed(list(enumerate(visited_keys(episode, True)))):
            total = self.discount * total + float(episode.rewards[t])
            self.weights[pair] += weight
            self.q[pair] += weight / self.weights[pair] * (total - self.q[pair])
            self.improve(pair[0])
            if pair[1] != self.best[pair[0]]:
                break
            weight /= float(episode.behavior_probs[t])

    def iterate(self, episodes):
        """One iteration of Zhao's MC Basic."""
        self.q = predict(episodes, self.legal.shape, self.discount, "initial")
        for state in range(len(self.legal)):
            self.improve(state)
