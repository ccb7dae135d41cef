"""Blackjack with an infinite deck (Sutton and Barto, examples 5.1, 5.3 and 5.4)."""

import functools
import itertools

import chex
import numpy as np
from numpy.typing import ArrayLike

from mcjax.core import assign, checks, static, struct
from mcjax.envs import charts
from mcjax.envs.arguments import Number, as_flag, as_number, as_whole, per_state
from mcjax.envs.mdp import MDP

STICK, HIT = 0, 1

_CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
_NATURAL_PROB = 2 * _CARDS[1] * _CARDS[10]
_DECISIONS = 200
_NUM_STATES = {"book": 211, "totals": 201}
_NATURAL_STATES = {dealer: _DECISIONS + dealer - 1 for dealer in _CARDS}
# Aces take soft 12 to soft 21, hard 12 and hard 21 in 19 hits, and one more action ends the game.
_LONGEST_GAME = 20

Hand = tuple[int, bool]  # The sum, and whether an ace in it counts 11.


@struct
class Blackjack(MDP):
    """Blackjack: stick (0) or hit (1), and win 1, draw 0 or lose -1 at the end.

    The player hits below 12 without being asked. The dealer stops at 17, soft included. States 0
    to 199 are `(usable_ace * 10 + player_sum - 12) * 10 + dealer_card - 1`. Under the book's rules
    ten states for a natural follow, one a dealer's card. The last state is terminal.

    Args:
        rules: with `"book"` a natural (21 in two cards) wins at once, or draws against the
            dealer's natural, whatever the action; Gymnasium's `sab=True` would let it hit. With
            `"totals"` it is an ordinary soft 21.
        start: begin every game in one state: its number, or the arguments of `state_index` as a
            tuple. Example 5.4 is `(13, 2, True)`. By default the cards are dealt.
        discount: in [0, 1].
        max_steps: the default is the longest game possible.
    """

    rules: str = static()
    action_names = ("stick", "hit")

    def __init__(
        self,
        rules: str = "book",
        *,
        start: int | tuple[int, ...] | None = None,
        discount: Number = 1.0,
        max_steps: int | None = _LONGEST_GAME,
    ) -> None:
        checks.check_choice("rules", rules, _NUM_STATES)
        assign(self, rules=rules)
        if start is None:
            start_probs = _deal(rules)
        else:
            size = _NUM_STATES[rules]
            start_probs = np.arange(size) == self._start_index(start, size - 2)
        max_steps = _LONGEST_GAME if max_steps is None else max_steps
        super().__init__(*_outcomes(rules), start_probs, discount=discount, max_steps=max_steps)

    def state_index(
        self, player_sum: int, dealer_card: int, usable_ace: int, natural: int = False
    ) -> int:
        """The number of a state. `player_sum` is 12 to 21; `dealer_card` is 1 (ace) to 10."""
        hand = as_whole("player_sum", player_sum, 12, 21), as_flag("usable_ace", usable_ace)
        dealer = as_whole("dealer_card", dealer_card, 1, 10)
        if as_flag("natural", natural) and hand != (21, True):
            raise ValueError("A natural is an ace and a ten: give player_sum=21, usable_ace=True.")
        return _NATURAL_STATES[dealer] if natural and self.rules == "book" else _index(hand, dealer)

    def describe_state(self, index: int) -> str:
        index = as_whole("state", index, 0, self.num_states - 1)
        if index == self.num_states - 1:
            return "game over"
        kind = ("hard", "soft", "natural")[index // 100]
        hand = kind if index >= _DECISIONS else f"{kind} {12 + index // 10 % 10}"
        return f"{hand} against {index % 10 + 1 if index % 10 else 'an ace'}"

    def stick_on(self, total: Number) -> chex.Array:
        """The policy `[S, A]` that sticks on `total` or more, and else hits. Example 5.1 has 20."""
        states = np.arange(self.num_states)
        sums = np.where(states < _DECISIONS, 12 + states // 10 % 10, np.inf)
        hits = sums[:, None] < as_number("total", total)
        return (hits == np.array([STICK, HIT])).astype(float)

    def as_table(self, values: ArrayLike) -> chex.Array:
        """`[S, ...]` as `[usable_ace, player_sum - 12, dealer_card - 1, ...]`, without naturals."""
        array = per_state(values, self.num_states)
        return array[:_DECISIONS].reshape(2, 10, 10, *array.shape[1:])

    def format_policy(self, policy: ArrayLike) -> str:
        """The likeliest action for each sum (rows) and dealer's card (columns), as figure 5.2."""
        symbols = charts.action_symbols(self, policy)[:_DECISIONS].reshape(2, 10, 10)
        panels = []
        for title, table in (("Usable ace", symbols[1]), ("No usable ace", symbols[0])):
            rows = [[str(total), *table[total - 12]] for total in range(21, 11, -1)]
            header = ["", "A", *map(str, range(2, 11))]
            panels.append([title, *charts.grid_lines(np.array([header, *rows]))])
        return "\n".join([*charts.side_by_side(panels), charts.legend(self)])

    def _start_index(self, start: int | tuple[int, ...], last: int) -> int:
        if not isinstance(start, tuple | list):
            return as_whole("start", start, 0, last)
        if len(start) not in (3, 4):
            raise ValueError(f"start must be (player_sum, dealer_card, usable_ace), got {start!r}.")
        return self.state_index(*start)


def _index(hand: Hand, dealer: int) -> int:
    return (hand[1] * 10 + hand[0] - 12) * 10 + dealer - 1


def _add_card(hand: Hand, card: int) -> Hand:
    low_sum = hand[0] - 10 * hand[1] + card
    usable = (hand[1] or card == 1) and low_sum <= 11
    return low_sum + 10 * usable, usable


@functools.cache
def _draw_until(hand: Hand, least: int) -> dict[Hand, float]:
    """The probability of each final hand, when `hand` takes cards until its sum is `least`."""
    if hand[0] >= least:
        return {hand: 1.0}
    finals: dict[Hand, float] = {}
    for card, card_prob in _CARDS.items():
        for final, prob in _draw_until(_add_card(hand, card), least).items():
            finals[final] = finals.get(final, 0.0) + card_prob * prob
    return finals


def _showdown(total: int, dealer: int) -> list[float]:
    """The probabilities that sticking on `total` loses, draws and wins."""
    probs = [0.0, 0.0, 0.0]
    for (final, _), prob in _draw_until(_add_card((0, False), dealer), 17).items():
        probs[2 if final > 21 or final < total else int(final == total)] += prob
    return probs


def _deal(rules: str) -> np.ndarray:
    """The distribution `[S]` of the first state with a decision."""
    probs = np.zeros(_NUM_STATES[rules])
    for dealer, dealer_prob in _CARDS.items():
        for hand, prob in _draw_until((0, False), 12).items():
            probs[_index(hand, dealer)] = dealer_prob * prob
        if rules == "book":
            probs[_NATURAL_STATES[dealer]] = dealer_prob * _NATURAL_PROB
            probs[_index((21, True), dealer)] -= dealer_prob * _NATURAL_PROB
    return probs


def _outcomes(rules: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Outcome tables `[S, 2, 10]`: a hit has one outcome a card, and a stick has three."""
    shape = (_NUM_STATES[rules], 2, len(_CARDS))
    over = shape[0] - 1
    probs, next_states, rewards = np.zeros(shape), np.full(shape, over), np.zeros(shape)
    for total, usable, dealer in itertools.product(range(12, 22), (False, True), _CARDS):
        state = _index((total, usable), dealer)
        probs[state, STICK, :3], rewards[state, STICK, :3] = _showdown(total, dealer), (-1, 0, 1)
        probs[state, HIT] = list(_CARDS.values())
        for card in _CARDS:
            hand = _add_card((total, usable), card)
            if hand[0] > 21:
                rewards[state, HIT, card - 1] = -1
            else:
                next_states[state, HIT, card - 1] = _index(hand, dealer)
    for dealer in _CARDS if rules == "book" else ():
        state, draw = _NATURAL_STATES[dealer], {1: _CARDS[10], 10: _CARDS[1]}.get(dealer, 0.0)
        probs[state, :, :2], rewards[state, :, :2] = (draw, 1 - draw), (0, 1)
    probs[over, :, 0] = 1
    return probs, next_states, rewards, next_states == over
