"""A table's cells as NumPy columns, and errors that name a cell."""

import re
from typing import NoReturn

import numpy as np

from mcjax.core import checks
from mcjax.logs.columns import Columns
from mcjax.logs.sources import Source

# Marks in a column of whole numbers. A number that equals one, or does not fit, is read as text.
BLANK, TEXT = -(2**31) + 1, -(2**31) + 2
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")

_NUMBER_ROLES = ("reward", "behavior_prob", "probability")
_FLAG_ROLES = ("terminated", "truncated")
_SPACES = "' ' || chr(9) || chr(160)"


class Cells:
    """The columns that have a role, over the rows that hold anything. Rows count from 0.

    A column of numbers has NaN for a missing value, and infinity for text. One of flags has 0, 1,
    -1 for a missing value and 2 for text. Any other has whole numbers, `BLANK` or `TEXT`. Where
    a method takes a `column`, that is a role or a position.
    """

    def __init__(self, source: Source, columns: Columns, decimal: str) -> None:
        checks.check_choice("decimal", decimal, (".", ","))
        self.source, self.columns, self.decimal = source, columns, decimal
        roles = {k: role for role, positions in columns.positions.items() for k in positions}
        selected = [f"{self._conversion_sql(k, role)} AS v{k}" for k, role in roles.items()]
        beyond = range(columns.width, len(source.types))
        # 1: nothing in any column. 2: something beyond the last one.
        kind = f"""CASE WHEN {_all_blank(beyond)} THEN
            CASE WHEN {_all_blank(range(columns.width))} THEN 1 ELSE 0 END ELSE 2 END::TINYINT"""
        fetched = source.run(f"SELECT {', '.join(selected)}, {kind} AS kind FROM {{table}}")
        source.check_complete(len(kinds := fetched["kind"]))
        kinds[: columns.first_record] = 1
        self._kept: slice | np.ndarray = slice(columns.first_record, None)
        if (kinds[self._kept] == 1).any():
            self._kept = np.flatnonzero(kinds != 1)
        self._values = {position: fetched[f"v{position}"][self._kept] for position in roles}
        self.count = len(kinds[self._kept])
        if not self.count:
            raise ValueError(f"{source.name} has no rows.")
        if (long := kinds[self._kept] == 2).any():
            raise ValueError(
                f"{self.place(int(long.argmax()))} has more than {columns.width} cells: "
                "quote a cell that holds the delimiter, as a decimal comma does, and name every "
                "column."
            )

    def _conversion_sql(self, position: int, role: str) -> str:
        # The rare spellings go inside a CASE, or DuckDB would try them on every cell.
        cell, kind = f"c{position}", self.source.types[position]
        is_number = bool(re.match(r"U?(TINY|SMALL|BIG|HUGE)?INT|FLOAT|DOUBLE|DECIMAL|BOOL", kind))
        text = cell if kind == "VARCHAR" else f"{cell}::VARCHAR"
        missing = f"({cell} IS NULL OR lower(trim({text}, {_SPACES})) IN {MISSING})"
        if role in _FLAG_ROLES:
            word = f"replace(trim({text}, {_SPACES}), ',', '.')"
            return f"""coalesce(try_cast({text} AS BOOLEAN)::TINYINT,
                CASE WHEN {missing} THEN -1 ELSE coalesce(try_cast({word} AS BOOLEAN)::TINYINT,
                    CASE try_cast({word} AS DOUBLE) WHEN 0 THEN 0 WHEN 1 THEN 1 ELSE 2 END)
                END::TINYINT)"""
        if role in _NUMBER_ROLES and is_number:
            return f"coalesce({cell}::DOUBLE, 'nan')"
        if role in _NUMBER_ROLES:
            # With decimal commas, a point may separate thousands, so it must not be read.
            text = text if self.decimal == "." else f"translate({text}, ',.', '.x')"
            tidied = f"replace(trim({text}, {_SPACES}), chr(8722), '-')"
            return f"""coalesce(try_cast({text} AS DOUBLE), CASE WHEN {missing} THEN 'nan'
                ELSE coalesce(try_cast({tidied} AS DOUBLE), 'inf') END)"""
        # DuckDB's cast also takes 1.5, 1_2 and 0x10, so the number must give the cell back.
        # Only ids are often long, and narrow columns are fetched faster.
        whole = "BIGINT" if role == "episode" else "INTEGER"
        number = f"try_cast({cell if is_number else text} AS {whole})"
        same = f"{number} = {cell}" if is_number else f"{number}::VARCHAR = {text}"
        same += f" AND {number} != {BLANK}" if is_number else f" AND {text} != '{BLANK}'"
        if kind in ("FLOAT", "DOUBLE"):
            same += f" AND abs({cell}) < {2 ** (24 if kind == 'FLOAT' else 53)}"
        return f"""CASE WHEN {same} THEN {number}
            WHEN {cell} IS NULL THEN {BLANK} ELSE {TEXT} END::{whole}"""

    def position(self, column: str | int) -> int:
        return self.columns.positions[column][0] if isinstance(column, str) else column

    def has(self, role: str) -> bool:
        return role in self.columns.positions

    def take(self, column: str | int) -> np.ndarray:
        """A column, which is then forgotten, as a long log has no room for copies."""
        return self._values.pop(self.position(column))

    def numbers(self, role: str) -> np.ndarray:
        """`[rows]` float64, NaN where the cell is missing."""
        values = self.take(role)
        if (wrong := np.isinf(values)).any():
            row, remedy = int(wrong.argmax()), "give a finite number"
            if "," in self._text(row, role) and self.decimal == ".":
                remedy += ", with no thousands separator. For decimal commas, set decimal to ','"
            elif self.decimal == ",":
                remedy += ", with a decimal comma and no thousands separator"
            self.fail(row, role, remedy)
        return values

    def coded(self, column: str | int) -> tuple[np.ndarray, list[str]]:
        """`codes, texts`: cell i holds `texts[codes[i]]`, or is blank if its code is -1.

        Among the texts, numbers come in numerical order before the rest.
        """
        position = self.position(column)
        # Labels that look the same are the same, however their accents and spaces are encoded.
        text = f"nfc_normalize(replace(c{position}::VARCHAR, chr(160), ' '))"
        text = f"nullif(trim({text}, {_SPACES}), '')"
        self.source.run(f"CREATE OR REPLACE TABLE texts AS SELECT {text} AS text FROM {{table}}")
        run, kind = self.source.connection.execute, f"labels{position}"
        run(f"""CREATE TYPE {kind} AS ENUM (SELECT text FROM (SELECT DISTINCT text FROM texts)
            WHERE text IS NOT NULL ORDER BY try_cast(text AS DOUBLE) NULLS LAST, text)""")
        query = f"SELECT coalesce(enum_code(text::{kind})::INTEGER, -1) AS code FROM texts"
        codes = run(query).fetchnumpy()["code"][self._kept]
        texts = run(f"SELECT enum_range(NULL::{kind})").fetchall()[0][0]
        # The header's own text is among them.
        used = np.bincount(codes + 1, minlength=len(texts) + 1)[1:] > 0
        renumbered = np.append(np.cumsum(used) - 1, -1)
        return renumbered[codes], [texts[code] for code in np.flatnonzero(used)]

    def require(self, sound: np.ndarray, column: str | int, remedy: str) -> None:
        """Raise an error for the first row that is not `sound`."""
        if not sound.all():
            self.fail(int(sound.argmin()), column, remedy)

    def fail(self, row: int, column: str | int, remedy: str) -> NoReturn:
        text = self._text(row, column)
        shown = repr(text[:60]) if text else "blank"
        raise ValueError(f"{self.place(row, column)} is {shown}: {remedy}.")

    def place(self, row: int, column: str | int = "") -> str:
        """The table, the row, and the column if there is just one. The source may be closed."""
        found = self.columns.positions.get(column, []) if isinstance(column, str) else [column]
        place = f"{self.source.name}, {self.source.row_name(self._record(row))}"
        return f"{place}, {self.columns.name(found[0])}" if len(found) == 1 else place

    def _text(self, row: int, column: str | int) -> str:
        return self.source.records(self._record(row), 1)[0][self.position(column)]

    def _record(self, row: int) -> int:
        return self._kept.start + row if isinstance(self._kept, slice) else int(self._kept[row])


def _all_blank(positions: range) -> str:
    # Comparing with "!" rules out most cells at once, where trimming them all would be slow.
    tests = [
        f"""CASE WHEN c{k} IS NULL THEN true WHEN c{k}::VARCHAR BETWEEN '!' AND '~' THEN false
        ELSE trim(c{k}::VARCHAR, {_SPACES}) = '' END"""
        for k in positions
    ]
    return " AND ".join(tests) or "true"
