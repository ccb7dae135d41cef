"""Games of chance, and tasks whose noise hides small gaps."""

import itertools

import numpy as np
from scipy import stats

from benchmarks.collection.forms import END, tabulate

# Eight equally likely values with the mean and spread of a standard normal.
NOISE = stats.zscore(stats.norm.ppf((np.arange(8) + 0.5) / 8))


def gambler(heads=0.4, goal=100, least_stake=1, **options):
    """Sutton and Barto's example 4.3, from a uniform capital."""

    def outcomes(capital, action):
        if (stake := action + least_stake) > min(capital, goal - capital):
            return []
        ends = (heads, capital + stake), (1 - heads, capital - stake)
        return [(p, left if 0 < left < goal else END, left == goal) for p, left in ends]

    return tabulate(outcomes, range(1, goal), goal // 2 + 1 - least_stake, **options)


def three_of_a_kind(rolls=3):
    """Roll three dice, and again any of them. The sum pays, and three alike pay 25."""

    def outcomes(state, kept):
        left, dice = state
        if not left:
            return [(1, END, 25 if len(set(dice)) == 1 else sum(dice))] * (kept == 0)
        faces = [[die] if kept >> place & 1 else range(1, 7) for place, die in enumerate(dice)]
        hands = [tuple(sorted(hand)) for hand in itertools.product(*faces)]
        return [(hands.count(h) / len(hands), (left - 1, h), 0) for h in sorted(set(hands))]

    starts = itertools.combinations_with_replacement(range(1, 7), 3)
    return tabulate(outcomes, [(rolls - 1, dice) for dice in starts], 8)


def pig(goal=30):
    """Reach the goal in few turns. Roll, where a 1 loses the turn's points, or hold them."""

    def outcomes(state, hold):
        banked, turn = state
        if hold:
            return [(1, (banked + turn, 0), -1)] * (turn > 0)
        return [(1 / 6, (banked, 0), -1)] + [
            (1 / 6, END, -1) if banked + turn + die >= goal else (1 / 6, (banked, turn + die), 0)
            for die in range(2, 7)
        ]

    return tabulate(outcomes, [(0, 0)], 2)


def shut_the_box(tiles=7):
    """Shut tiles that add up to two dice, until none do. Each tile shut pays its number."""
    every = tuple(range(1, tiles + 1))

    def choices(standing, total):
        subsets = (itertools.combinations(standing, size) for size in range(1, 5))
        return [subset for subset in itertools.chain(*subsets) if sum(subset) == total]

    def outcomes(state, action):
        standing, total = state
        if action >= len(options := choices(standing, total)):
            return []
        left = tuple(tile for tile in standing if tile not in options[action])
        return [
            ((6 - abs(roll - 7)) / 36, (left, roll) if choices(left, roll) else END, total)
            for roll in range(2, 13)
        ]

    most = max(len(choices(every, total)) for total in range(2, 13))
    return tabulate(outcomes, [(every, total) for total in range(2, 13)], most)


def noisy_steps(steps=10):
    """Each step pays a tenth of the action, plus noise of spread 1."""

    def outcomes(time, action):
        following = time + 1 if time + 1 < steps else END
        return [(1 / len(NOISE), following, 0.1 * action + noise) for noise in NOISE]

    return tabulate(outcomes, [0], 2)


def noisy_layers(layers=6, width=5, actions=3):
    """A random layered task, whose noise is ten times the spread of its mean rewards."""
    rng = np.random.default_rng(0)
    means = rng.normal(0, 0.1, (layers, width, actions))
    places = rng.integers(0, width, (layers, width, actions, len(NOISE))).tolist()

    def outcomes(state, action):
        layer, place = state
        return [
            (1 / len(NOISE), (layer + 1, to) if layer + 1 < layers else END, reward)
            for to, reward in zip(
                places[layer][place][action], means[layer, place, action] + NOISE, strict=True
            )
        ]

    return tabulate(outcomes, [(0, place) for place in range(width)], actions)
