"""Optimal stopping. Action 0 goes on, and action 1 stops."""

import numpy as np

from benchmarks.collection.forms import END, tabulate


def secretary(candidates=30):
    """Hiring the best of all pays 1. A state says whether this one is the best so far."""

    def outcomes(state, hire):
        seen, leads = state
        if hire or seen == candidates:
            best = hire * leads * seen / candidates
            return [(best, END, 1), (1 - best, END, 0)]
        return [(1 / (seen + 1), (seen + 1, True), 0), (seen / (seen + 1), (seen + 1, False), 0)]

    return tabulate(outcomes, [(1, True)], 2)


def american_put(steps=16, rate=0.06, volatility=0.3):
    """Exercise an option to sell at 100 within a year, on a binomial tree of prices."""
    up, growth = np.exp(volatility / np.sqrt(steps)), np.exp(rate / steps)
    rises = (growth - 1 / up) / (up - 1 / up)

    def outcomes(state, exercise):
        time, level = state
        if exercise or time == steps:
            return [(1, END, exercise * max(100 - 100 * up**level, 0))]
        return [(rises, (time + 1, level + 1), 0), (1 - rises, (time + 1, level - 1), 0)]

    return tabulate(outcomes, [(0, 0)], 2, discount=1 / growth)


def house_selling(levels=20):
    """Accept an offer, or pay for another week and get a new one."""
    offers = np.random.default_rng(0).lognormal(4.5, 0.3, levels).tolist()

    def outcomes(offer, accept):
        return [(1, END, offer)] if accept else [(1 / levels, other, -1.5) for other in offers]

    return tabulate(outcomes, offers, 2)


def parking(spaces=60, free=0.12):
    """Park in a free space and walk the rest, or drive on and risk the dear garage."""

    def outcomes(state, park):
        distance, is_free = state
        if park:
            return [(1, END, -distance)] * is_free
        if distance == 1:
            return [(1, END, -40)]
        return [(free, (distance - 1, True), 0), (1 - free, (distance - 1, False), 0)]

    return tabulate(outcomes, [(spaces, False)], 2)
