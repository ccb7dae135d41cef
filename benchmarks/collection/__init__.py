"""Small tasks with known answers, for choosing the control defaults and for judging them.

The two halves were fixed before any default was chosen, and each has every kind of task. Only
`TUNING` may guide a choice. Each entry builds an `MDP`, and `as_step_function` hides its tables.
"""

from functools import partial

from benchmarks.collection import chance, continuing, exploration, operations, stopping
from benchmarks.collection.forms import as_step_function

__all__ = ["JUDGING", "TUNING", "as_step_function"]

TUNING = {
    # Finite-horizon operations research
    "Inventory": operations.inventory,
    "Equipment replacement": operations.equipment,
    # Optimal stopping
    "Secretary": stopping.secretary,
    "American put": stopping.american_put,
    # Games of chance
    "Gambler": chance.gambler,
    "Three of a kind": chance.three_of_a_kind,
    # Continuing tasks
    "Random, discount 0.999": partial(continuing.random_task, 0, 0.999),
    "Maintenance, discount 0.9999": continuing.maintenance,
    # Episodes far longer than max_steps
    "Gambler, kind coin": partial(chance.gambler, heads=0.55),
    # Free waiting at discount 1
    "Gambler who may pass": partial(chance.gambler, least_stake=0),
    "Dry lake": partial(exploration.lake, 1, size=7, slip=0.0),
    # Rare large losses
    "Insurance": operations.insurance,
    # A small near reward beside a large far one
    "Chain": exploration.chain,
    "RiverSwim": exploration.river_swim,
    # Many actions
    "Newsvendor": operations.newsvendor,
    # Small gaps under heavy noise
    "Noisy steps": chance.noisy_steps,
}

JUDGING = {
    # Finite-horizon operations research
    "Seat pricing": operations.seat_pricing,
    "Knapsack": operations.knapsack,
    # Optimal stopping
    "House selling": stopping.house_selling,
    "Parking": stopping.parking,
    # Games of chance
    "Pig": chance.pig,
    "Shut the box": chance.shut_the_box,
    # Continuing tasks
    "Queue admission, discount 0.999": continuing.queue_admission,
    "Forest, discount 0.9999": continuing.forest,
    # Episodes far longer than max_steps
    "Drifting walk": continuing.drifting_walk,
    "Mine": continuing.mine,
    # Free waiting at discount 1
    "Slippery lake": partial(exploration.lake, 2, size=6, slip=0.4),
    # Rare large losses
    "Bridges": operations.bridges,
    # A small near reward beside a large far one
    "Winding path": exploration.winding_path,
    "Deep sea": exploration.deep_sea,
    # Many actions
    "Auctions": operations.auctions,
    # Small gaps under heavy noise
    "Noisy layers": chance.noisy_layers,
}
