"""Tasks that never end, or end long after `max_steps`."""

import numpy as np

from benchmarks.collection.forms import END, tabulate


def random_task(seed, discount, states=20, actions=3):
    """Each pair has a random reward, and leads to three random states."""
    rng = np.random.default_rng(seed)
    probs = rng.dirichlet(np.ones(3), (states, actions))
    following = rng.integers(0, states, probs.shape).tolist()
    rewards = rng.normal(size=(states, actions))

    def outcomes(state, action):
        both = zip(probs[state, action], following[state][action], strict=True)
        return [(p, to, rewards[state, action]) for p, to in both]

    return tabulate(outcomes, range(states), actions, discount=discount)


def maintenance(levels=10):
    """Run a machine that wears and earns ever less, or replace it."""

    def outcomes(wear, replace):
        if replace:
            return [(1, 0, -25)]
        earns = 10 - 0.15 * wear**2
        return [(0.7, wear, earns), (0.3, min(wear + 1, levels - 1), earns)]

    return tabulate(outcomes, [0], 2, discount=0.9999)


def queue_admission(room=12):
    """Admit no customers, only those who pay well, or all. Everyone in the queue costs."""

    def outcomes(waiting, admitted):
        rates = np.array([0.2, 0.35]) * (np.arange(2) < admitted) * (waiting < room)
        cost = 0.25 * waiting
        arrivals = [(p, waiting + 1, fee - cost) for p, fee in zip(rates, (10, 4), strict=True)]
        return [*arrivals, (0.4, max(waiting - 1, 0), -cost), (0.6 - rates.sum(), waiting, -cost)]

    return tabulate(outcomes, [0], 3, discount=0.999)


def forest(ages=10, fire=0.05):
    """Let a forest grow, at the risk of fire, or cut it. Old timber is worth more."""

    def outcomes(age, cut):
        if cut:
            return [(1, 0, 20 / (1 + np.exp(4 - age)))]
        return [(1 - fire, min(age + 1, ages - 1), 0), (fire, 0, 0)]

    return tabulate(outcomes, [0], 2, discount=0.9999)


def drifting_walk(length=40):
    """Drift to the far end for 100, pushing gently or, at a cost, hard. The near end pays 0."""

    def outcomes(place, push):
        onward, cost = [(0.48, 0), (0.54, 0.02), (0.6, 0.3)][push]
        return [
            (p, to if 0 < to < length else END, 100 * (to == length) - cost)
            for p, to in ((onward, place + 1), (1 - onward, place - 1))
        ]

    return tabulate(outcomes, [8], 3, max_steps=16)


def mine(seams=5):
    """Work a mine gently or hard, or sell it. Hard work pays more, and uses a seam up sooner."""

    def outcomes(left, action):
        if action == 2:
            return [(1, END, 60 * left + 30)]
        pays, spent = [(0.4 + 0.1 * left, 0.005), (0.3 * left, 0.02)][action]
        return [(1 - spent, left, pays), (spent, left - 1 or END, pays)]

    return tabulate(outcomes, [seams], 3, max_steps=32)
