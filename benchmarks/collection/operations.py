"""Operations research with a finite horizon."""

import numpy as np
from scipy import stats

from benchmarks.collection.forms import END, tabulate


def _next(time, horizon, *rest):
    return END if time + 1 == horizon else (time + 1, *rest)


def _demand(mean, most):
    """Poisson probabilities, with all that lies above `most` put there."""
    probs = stats.poisson.pmf(np.arange(most), mean)
    return list(enumerate([*probs, 1 - probs.sum()]))


def inventory(months=6, capacity=10):
    """Order each month, at a fixed cost and a cost a unit. Unmet demand is lost."""

    def outcomes(state, order):
        month, stock = state[0], state[1] + order
        cost = 4 * (order > 0) + 2 * order + 0.5 * stock
        return [
            (p, _next(month, months, max(stock - demand, 0)), 8 * min(stock, demand) - cost)
            for demand, p in _demand(3, 8) * (stock <= capacity)
        ]

    return tabulate(outcomes, [(0, 0)], capacity + 1)


def equipment(years=15):
    """Keep, overhaul or replace a machine whose upkeep rises with its wear."""

    def outcomes(state, action):
        year, wear = state
        wear, price = [(wear, 0), (max(wear - 2, 0), 9), (0, 22)][action]
        return [
            (p, _next(year, years, min(wear + more, 8)), -price - 2 * wear - 3 * more)
            for more, p in enumerate([0.3, 0.5, 0.2])
        ]

    return tabulate(outcomes, [(0, 2)], 3)


def seat_pricing(days=25, seats=8):
    """Set one of five prices each day. Customers grow keener as the flight nears."""

    def outcomes(state, action):
        (day, left), price = state, 60 + 40 * action
        buys = np.exp(-price / (80 + 4 * day))
        sold = _next(day, days, left - 1) if left > 1 else END
        return [(buys, sold, price), (1 - buys, _next(day, days, left), 0)]

    return tabulate(outcomes, [(0, seats)], 5)


def knapsack(items=14, capacity=20):
    """Take or leave each item. Its weight is random, and one that overflows ends the packing."""
    rng = np.random.default_rng(0)
    weights, values = rng.integers(2, 8, items), rng.uniform(1, 10, items)

    def outcomes(state, take):
        item, room = state
        if not take:
            return [(1, _next(item, items, room), 0)]
        return [
            (1 / 3, _next(item, items, left), values[item]) if left >= 0 else (1 / 3, END, 0)
            for left in room - weights[item] + np.arange(-1, 2)
        ]

    return tabulate(outcomes, [(0, capacity)], 2)


def newsvendor(most=99):
    """Choose how many papers to buy, given one of three forecasts."""

    def outcomes(forecast, bought):
        levels = stats.gamma.ppf((np.arange(12) + 0.5) / 12, 6, scale=forecast / 6)
        return [(1 / 12, END, 5 * min(bought, demand) - 2 * bought) for demand in levels]

    return tabulate(outcomes, [25, 40, 60], most + 1)


def auctions(rounds=4, budget=40):
    """Bid from one budget in several first-price auctions."""
    worth = np.random.default_rng(0).uniform(20, 45, rounds)

    def outcomes(state, bid):
        number, money = state
        if bid > money:
            return []
        wins = 1 - np.exp(-bid / 12)
        won = wins, _next(number, rounds, money - bid), worth[number] - bid
        return [won, (1 - wins, _next(number, rounds, money), 0)]

    return tabulate(outcomes, [(0, budget)], budget + 1)


def insurance(years=6):
    """Insure or not, against a loss of 1,000 whose chance differs from year to year."""
    risks = [0.0002, 0.003, 0.0004, 0.002, 0.0001, 0.004]

    def outcomes(state, insure):
        following, risk = _next(*state, years), 0 if insure else risks[state[0]]
        return [(1 - risk, following, 3 - insure), (risk, following, -1000)]

    return tabulate(outcomes, [(0,)], 2)


def bridges(rivers=8):
    """Cross each river by a ferry, a sound bridge or an old one, which rarely gives way."""
    risks = np.random.default_rng(0).choice([0.0002, 0.001, 0.004], (rivers, 2)) * [0.25, 1]

    def outcomes(state, way):
        risk, toll = [0, *risks[state[0]]][way], [3, 2, 1][way]
        return [(1 - risk, _next(*state, rivers), -toll), (risk, END, -1500)]

    return tabulate(outcomes, [(0,)], 3)
