"""Policy improvement and policy iteration (Sutton and Barto, sections 4.2, 4.3 and 5.4)."""

import itertools
from typing import NamedTuple

import numpy as np

from mcjax.exact import graphs
from mcjax.exact.evaluation import Evaluation, evaluate_chain
from mcjax.exact.model import Model

# Values closer than this share of the terms that they were summed from count as tied.
_TIE = 1e-13
# Rounding can swap tied actions for ever, so only this many rounds may pass with no progress.
_IDLE_ROUNDS = 8
_PROGRESS = 1e-11


class Lookahead(NamedTuple):
    """What each action is worth as the greedy action of an epsilon-soft policy."""

    worth: np.ndarray  # [S, A], (1 - epsilon) q(s, a) + epsilon mean_b q(s, b)
    size: np.ndarray  # [S, A], the same sum of absolute terms, which bounds its rounding error


def look_ahead(model: Model, v: np.ndarray, discount: float, epsilon: float) -> Lookahead:
    """Back up finite values `v` `[S]` by one step."""
    terms = (model.rewards, v), (model.stakes, np.abs(v))
    tables = [now + discount * model.ahead(later) for now, later in terms]
    if epsilon:
        share = epsilon / model.legal.sum(-1, keepdims=True)
        tables = [(1 - epsilon) * table + share * table.sum(-1, keepdims=True) for table in tables]
    return Lookahead(*tables)


def taken(table: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """`table[s, actions[s]]` for each state."""
    return table[np.arange(len(actions)), actions]


def improve(
    ahead: Lookahead, allowed: np.ndarray, current: np.ndarray, noise: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The first of the best `allowed` actions `[S]`, and its gain over the `current` worth `[S]`.

    The gain is 0 for a tie. Changing only for a real gain is what keeps a policy that ends from
    turning into one that waits for ever.
    """
    worth = np.where(allowed, ahead.worth, -np.inf)
    best = worth.argmax(-1)
    top = taken(worth, best)
    margin = _TIE * (taken(ahead.size, best) + np.abs(current)) + noise
    first = (worth >= (top - margin / 2)[:, None]).argmax(-1)
    return first, np.where(top - current > margin, top - current, 0)


class PolicyIteration:
    """The search for the best epsilon-soft policy with no time limit, made safe for discount 1.

    It starts from a policy that surely ends or stops paying, and changes an action only for a real
    gain. Such a change closes a new loop only if the loop's mean reward is positive.
    """

    actions: np.ndarray  # [S], the greedy actions so far
    allowed: np.ndarray  # [S, A], the actions that the search may change to
    parked: np.ndarray  # [S], states with no finite value, counted as 0 until an action beats that

    def __init__(self, model: Model, discount: float, epsilon: float) -> None:
        self.model, self.discount, self.epsilon = model, discount, epsilon
        first = model.legal.argmax(-1)
        if discount < 1:
            self.allowed, self.parked = model.legal.copy(), np.zeros(len(first), bool)
            ahead = look_ahead(model, np.zeros(len(first)), discount, epsilon)
            self.actions, _ = improve(ahead, model.legal, taken(ahead.worth, first))
            return
        resting, self.allowed = _resting_and_finishing_pairs(model, epsilon)
        rests, self.parked = resting.sum(-1) > 0, self.allowed.sum(-1) == 0
        self.actions = np.where(rests, resting.argmax(-1), first)
        # Resting wherever possible makes values start at 0 there, and they only rise.
        for goals, pairs in ((np.zeros_like(rests), resting), (rests, self.allowed)):
            self.actions, _ = graphs.head_for(model, goals, 1.0 * pairs, self.actions, or_end=True)
        if (model.rewards[self.parked] > 0).any():
            # A state that can never finish may still hide a loop that gains without bound.
            self.allowed[self.parked] = model.legal[self.parked]

    def run(self) -> np.ndarray:
        """Improve `actions` to the best, and return the states `[S]` of loops that gain."""
        gaining = np.zeros_like(self.parked)
        values = self._evaluate(self.actions, self.parked)
        record, idle, last_count = values.v, 0, np.inf
        for round_number in itertools.count(1):
            ahead = look_ahead(self.model, values.v, self.discount, self.epsilon)
            current = np.where(self.parked, 0, taken(ahead.worth, self.actions))
            best, gain = improve(ahead, self.allowed, current, values.noise)
            count = int(np.count_nonzero(gain))
            if count == 0 or idle == _IDLE_ROUNDS:
                break
            changes = gain > 0
            if round_number % 3 == 0 and 2 * count > last_count:
                best, changes = self._spread_gains(ahead, values, best, gain)
            values, last_count = self._adopt(changes, best, values.v, gaining), count
            margin = _PROGRESS * taken(ahead.size, self.actions) + values.noise
            idle = 0 if np.any(values.v > record + margin) else idle + 1
            record = np.maximum(record, values.v)
        return gaining

    def _evaluate(self, actions: np.ndarray, parked: np.ndarray) -> Evaluation:
        chain = self.model.under(self.model.soft_policy(actions, self.epsilon))
        return evaluate_chain(chain.only(~parked), self.discount)

    def _spread_gains(
        self, ahead: Lookahead, values: Evaluation, best: np.ndarray, gain: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions `[S]`, and where to adopt them, that carry a gain to distant states at once.

        Plain improvement moves a gain one state along a chain in each round. This tries heading
        for the gains from everywhere; switching to a policy where it is worth more is safe.
        """
        changes = gain > 0
        loss = np.clip(values.v[:, None] - ahead.worth, 0, 1e6 * gain.max())
        costs = self.allowed * (1 + loss / gain.max())
        improved = np.where(changes, best, self.actions)
        trial, goals = graphs.head_for(self.model, changes, costs, improved)
        # States that are already better off stay as they are: the gain comes by way of them.
        poorer = values.v < (values.v + gain / 2)[goals.clip(0)]
        trial = np.where(poorer, trial, improved)
        tried = self._evaluate(trial, self.parked & (trial == self.actions) & ~changes)
        margin = _PROGRESS * taken(ahead.size, self.actions) + values.noise + tried.noise
        return trial, changes | ((tried.v > values.v + margin) & ~tried.too_long)

    def _adopt(
        self, changes: np.ndarray, best: np.ndarray, before: np.ndarray, gaining: np.ndarray
    ) -> Evaluation:
        """Adopt `best` where `changes` holds, and add the loops that this closes to `gaining`."""
        while True:
            actions, parked = np.where(changes, best, self.actions), self.parked & ~changes
            values = self._evaluate(actions, parked)
            gave_up = changes & (before > 0) & (values.v == 0)
            if not (values.looping | gave_up).any():
                self.actions, self.parked = actions, parked
                return values
            loops = values.looping & (values.v == np.inf)
            if loops.any():
                # Whatever can reach such a loop is unbounded too, and leaves the search.
                unbounded = graphs.leading_to(loops, self.model.moves)
                kept = np.where(loops, actions, self.actions)
                self.actions, _ = graphs.head_for(self.model, loops, 1.0 * self.model.legal, kept)
                self.parked, self.allowed[unbounded] = self.parked | unbounded, False
                gaining |= loops
                changes = changes & ~unbounded
            # Any other loop was closed by a gain that was only rounding error.
            changes = changes & ~values.looping & ~gave_up


def _resting_and_finishing_pairs(model: Model, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
    """The pairs `[S, A]` that let a policy never pay again, and that let it surely stop paying."""
    moves, legal, stakes, ends = model.moves, model.legal, model.stakes, model.ends
    if epsilon:
        # Every soft policy can make the same moves as the uniform one.
        chain = model.under(model.soft_policy(legal.argmax(-1), 1))
        moves, stakes, ends = chain.moves, chain.stakes[:, None], chain.ends[:, None]
        legal = np.ones(ends.shape, bool)
    resting = graphs.lasting_pairs(moves, legal & (stakes == 0))
    finishing = graphs.finishing_pairs(moves, legal, ends > 0, resting)
    return resting & model.legal, finishing & model.legal
