"""Turning a table's states, actions and episode names into numbers."""

import decimal
import re
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from mcjax.backend.limits import MAX_PAIRS
from mcjax.logs.cells import BLANK, MISSING, TEXT, Cells

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_TRUTHS = {"false": False, "true": True}


class Numbered(NamedTuple):
    numbers: np.ndarray  # [rows], -1 where the cell is blank
    labels: tuple[Hashable, ...] | None  # None if the numbers are the table's own


def read_label(text: str) -> Hashable:
    """The whole number or truth value that `text` spells, or else the text."""
    if _NUMBER.fullmatch(text) and "," not in text:
        number = decimal.Decimal(text)
        return int(number) if number == number.to_integral_value() else text
    return _TRUTHS.get(text.casefold(), text)


def as_numbers(
    cells: Cells, column: str | int, codes: np.ndarray, texts: list[str], remedy: str
) -> np.ndarray:
    """What `cells.coded` gave, as `[rows]` integers, with `BLANK` where the cell is missing."""

    def number(text: str) -> int:
        label = read_label(text.replace(cells.decimal, "."))
        if isinstance(label, int) and abs(label) < 2**63 and label != BLANK:
            return label
        return BLANK if text.casefold() in MISSING else TEXT

    values = np.array([*map(number, texts), BLANK], np.int64)[codes]
    cells.require(values != TEXT, column, remedy)
    return values


def number_labels(cells: Cells, role: str, as_labels: bool) -> Numbered:
    """One column of whole numbers keeps them. Anything else is numbered in sorted order.

    With no column, every row has the number 0.
    """
    positions = cells.columns.positions.get(role, [])
    if not positions:
        return Numbered(np.zeros(cells.count, np.int32), None)
    parts = [_number_column(cells, role, position, as_labels) for position in positions]
    if role == "state":
        for position, part in zip(positions, parts, strict=True):
            cells.require(part.numbers >= 0, position, "every row needs a state")
    if len(parts) == 1:
        return parts[0]
    combined = np.zeros(cells.count, np.int64)
    for part in parts:
        # Numbering after each column keeps the product from overflowing.
        combined, _ = _ranks(combined * len(part.labels or ()) + part.numbers)
    examples = np.zeros(combined.max() + 1, np.int64)
    examples[combined] = np.arange(cells.count)
    by_part = [[(part.labels or ())[k] for k in part.numbers[examples]] for part in parts]
    return Numbered(combined, tuple(zip(*by_part, strict=True)))


def _number_column(cells: Cells, role: str, position: int, as_labels: bool) -> Numbered:
    remedy = f"or list {role!r} in as_labels to number the values as they come"
    values = cells.take(position)
    if (values == TEXT).any():
        codes, texts = cells.coded(position)
        numeric = [bool(_NUMBER.fullmatch(text)) for text in texts]
        words = {text.casefold() for text in texts} - set(MISSING)
        truths = words and words <= set(_TRUTHS)
        if as_labels or not (any(numeric) or truths):
            labels = [read_label(text) if as_labels else text for text in texts]
            # Spellings of one label, such as 1 and 1.0, share a number.
            index = {label: number for number, label in enumerate(dict.fromkeys(labels))}
            return Numbered(np.array([*map(index.get, labels), -1], np.int32)[codes], tuple(index))
        # A slip such as "1O" must not turn a column of numbers into labels.
        rule = f"a column of {role}s holds only whole numbers or only text; correct it, {remedy}"
        values = as_numbers(cells, position, codes, texts, rule)
    blank = values == BLANK
    if not as_labels and cells.columns.positions[role] == [position]:
        values[blank] = 0
        rule = f"give a number from 0 to {MAX_PAIRS - 1:,}, {remedy}"
        cells.require((values >= 0) & (values < MAX_PAIRS), position, rule)
        values[blank] = -1
        return Numbered(values.astype(np.int32, copy=False), None)
    numbers = np.full(cells.count, -1)
    numbers[~blank], distinct = _ranks(values[~blank])
    return Numbered(numbers, tuple(distinct.tolist()))


def _ranks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rank of each value among the distinct ones, and those."""
    if len(values) and int(values.max()) - int(values.min()) <= 2 * len(values):
        # Counting is several times faster than sorting.
        offsets = values - values.min()
        present = np.bincount(offsets) > 0
        return (np.cumsum(present) - 1)[offsets], np.flatnonzero(present) + values.min()
    distinct, ranks = np.unique(values, return_inverse=True)
    return ranks, distinct


def episode_keys(cells: Cells) -> np.ndarray:
    """`[rows]` whole numbers that are equal where the episodes' names are, and sort like them."""
    position, rule = cells.position("episode"), "every row needs its episode"
    values = cells.take(position)
    if not (values == TEXT).any():
        cells.require(values != BLANK, position, rule)
        return values
    codes, texts = cells.coded(position)
    missing = np.array([text.casefold() in MISSING for text in texts] + [True])
    cells.require(~missing[codes], position, rule)
    floats = cells.source.types[position] in ("FLOAT", "DOUBLE")
    rounded = np.array([_is_rounded(text, floats) for text in texts])
    remedy = "the id has lost digits, so episodes may have merged. Store ids as text or integers"
    cells.require(~rounded[codes], position, remedy)
    return codes


def _is_rounded(text: str, floats: bool) -> bool:
    """Whether an id was too long for a float, or for a spreadsheet's cell."""
    if floats:
        return float(text) >= 2**24 and float(text).is_integer()
    parts = re.fullmatch(r"\d[.,](\d+)[eE]\+(\d\d)", text)
    return parts is not None and int(parts[2]) > max(min(len(parts[1]), 15), 10)
