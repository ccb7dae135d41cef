"""Tasks whose best reward is far from the start."""

import numpy as np
from scipy import ndimage

from benchmarks.collection.forms import END, tabulate

MOVES = (0, -1), (1, 0), (0, 1), (-1, 0)
WINDING = (
    "S......",
    "HHHHHH.",
    ".......",
    ".HHHHHH",
    ".......",
    "HHHHHH.",
    "..G....",
)


def chain(length=20):
    """Quit for 0.01, or go on. The far end pays 1."""

    def outcomes(place, onward):
        if not onward:
            return [(1, END, 0.01)]
        return [(1, place + 1, 0) if place + 1 < length else (1, END, 1)]

    return tabulate(outcomes, [0], 2, discount=0.99)


def river_swim(length=12):
    """Rest by the bank for a little, or swim against the current to a large reward."""

    def outcomes(place, swim):
        if not swim:
            return [(1, max(place - 1, 0), 0.005 * (place == 0))]
        if place == length - 1:
            return [(0.6, place, 1), (0.4, place - 1, 1)]
        return [(0.35, place + 1, 0), (0.6, place, 0), (0.05, max(place - 1, 0), 0)]

    return tabulate(outcomes, [0], 2, discount=0.99)


def deep_sea(depth=20):
    """Sink a row a step. Only going right every time, at a small cost, finds the treasure."""
    right = np.random.default_rng(0).integers(0, 2, (depth, depth))

    def outcomes(state, action):
        row, column = state
        goes_right = action == right[state]
        column = column + 1 if goes_right else max(column - 1, 0)
        reward = (column == depth) - 0.01 / depth * goes_right
        return [(1, (row + 1, column) if row + 1 < depth else END, reward)]

    return tabulate(outcomes, [(0, 0)], 2)


def on_ice(rows, slip, hole_reward=0.0, **options):
    """From the top left corner to G, which pays 1. A move may slip sideways, and H ends it."""

    def outcomes(place, action):
        listed = []
        for turn, p in ((0, 1 - slip), (1, slip / 2), (3, slip / 2)):
            row, column = np.clip(np.add(place, MOVES[(action + turn) % 4]), 0, len(rows) - 1)
            reward = {"G": 1, "H": hole_reward}.get(rows[row][column])
            listed.append((p, (row, column), 0) if reward is None else (p, END, reward))
        return listed

    return tabulate(outcomes, [(0, 0)], 4, **options)


def lake(seed, size, slip):
    """Random holes, at discount 1: walking into the edge is free."""
    rng = np.random.default_rng(seed)
    while True:
        frozen = rng.random((size, size)) > 0.18
        regions = ndimage.label(frozen)[0]
        if regions[0, 0] == regions[-1, -1] > 0:
            cells = np.where(frozen, ".", "H")
            cells[-1, -1] = "G"
            return on_ice(cells, slip)


def winding_path():
    """The only route winds between holes, each of which pays a little."""
    return on_ice(WINDING, 0.02, hole_reward=0.02, discount=0.99)
