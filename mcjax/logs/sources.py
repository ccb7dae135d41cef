"""CSV files, Parquet files and data frames, as one kind of table that DuckDB can query.

Column k is always called `c<k>`, and paths are bound as parameters, so no text of the user's
becomes SQL.
"""

import contextlib
import csv
import dataclasses
import functools
import glob
import gzip
import itertools
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
lazy from duckdb import DuckDBPyConnection as Connection

from mcjax.core import checks
from mcjax.core.checks import import_extra

HEAD_ROWS = 100
ENCODINGS = ("utf-8", "utf-16", "latin-1")
_DELIMITERS = ";\t|,"
_OPEN_QUOTE = "a quote is not closed, or has text after it"

# DuckDB's sniffer is off: it skips the rows above a ragged one, and guesses at comments and quotes.
_CSV = """read_csv($path, auto_detect = false, header = false, delim = $delimiter, quote = '"',
    escape = '"', comment = '', null_padding = true, columns = $columns, encoding = $encoding,
    parallel = $parallel, hive_partitioning = false)"""


@dataclasses.dataclass
class Source:
    """A table. Its records count from 0; in a CSV file they include the title and the header."""

    name: str
    connection: Connection
    relation: str  # what follows FROM
    parameters: dict[str, Any]
    types: list[str]  # DuckDB's, for each column
    header: list[str] | None  # None in a CSV file, where it has to be found
    row_name: Callable[[int], str]  # of a record

    def run(self, query: str) -> dict[str, np.ndarray]:
        """The columns that `query` gives, in which `{table}` stands for this table."""
        with _explain_errors(self.name):
            query = query.replace("{table}", self.relation)
            return self.connection.execute(query, self.parameters).fetchnumpy()

    def records(self, first: int, count: int) -> list[list[str]]:
        """Some records as text, without padding."""
        texts = "coalesce(columns(*)::VARCHAR, '')"
        columns = self.run(f"SELECT {texts} FROM {{table}} LIMIT {count} OFFSET {first}")
        return [[cell.strip() for cell in row] for row in zip(*columns.values(), strict=True)]

    def check_complete(self, num_records: int) -> None:
        """Raise an error if a query that gave `num_records` has lost some."""


def connect(needed_by: str) -> Connection:
    """A DuckDB connection that loads no extension, so reaches no network, and spills no file."""
    duckdb = import_extra("duckdb", extra="logs", needed_by=needed_by)
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config={**offline, "temp_directory": ""})
    connection.execute("SET enable_progress_bar = false")
    # With the default of 10 MB, the threads that parse mostly wait for the one that fetches.
    connection.execute("SET streaming_buffer_size = '64MB'")
    return connection


@contextlib.contextmanager
def open_source(source: object, encoding: str, needed_by: str) -> Iterator[Source]:
    """Open a path, a pandas data frame or a dictionary of columns."""
    checks.check_choice("encoding", encoding, ENCODINGS)
    with connect(needed_by) as connection:
        if isinstance(source, str | os.PathLike):
            yield _open_file(connection, os.fsdecode(source), encoding)
        else:
            yield _open_frame(connection, source, needed_by)


def _open_frame(connection: Connection, frame: object, needed_by: str) -> Source:
    pandas = import_extra("pandas", extra="logs", needed_by=needed_by)
    if isinstance(frame, Mapping):
        frame = pandas.DataFrame(frame)
    if not isinstance(frame, pandas.DataFrame):
        raise TypeError(
            f"{needed_by} takes a path, a pandas data frame or a dictionary of columns, got "
            f"{type(frame).__name__}."
        )
    if frame.empty:
        raise ValueError("The data frame has no rows.")
    index = frame.index
    named = list(frame.items())
    named += [(name, index.get_level_values(name)) for name in index.names if name is not None]
    columns = {}
    for position, (_, values) in enumerate(named):
        column = pandas.Series(values.array)
        # DuckDB would guess the type of mixed objects from a sample.
        plain = column.dtype.kind in "biuf"
        columns[f"c{position}"] = column if plain else column.astype("string")
    connection.register("frame", pandas.DataFrame(columns, copy=False))
    types = [row[1] for row in connection.execute("DESCRIBE frame").fetchall()]

    def row_name(record: int) -> str:
        label = index[record : record + 1].tolist()[0]
        return f"row {record}" if label == record else f"row {record} (index {label!r})"

    header = [str(name) for name, _ in named]
    return Source("the data frame", connection, "frame", {}, types, header, row_name)


def _open_file(connection: Connection, name: str, encoding: str) -> Source:
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{name} {cause}: give the path of one local file.")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{name} is a workbook or a zip archive: save the table as CSV.")
    parameters = {"path": glob.escape(str(path))}  # DuckDB reads every path as a pattern
    if magic != b"PAR1":
        return _Csv(name, connection, path, parameters, encoding)
    relation = "read_parquet($path, hive_partitioning = false)"
    with _explain_errors(name):
        described = connection.execute(f"DESCRIBE FROM {relation}", parameters).fetchall()
    header, types = [row[0] for row in described], [row[1] for row in described]
    relation += f" AS renamed({', '.join(f'c{position}' for position in range(len(header)))})"
    return Source(name, connection, relation, parameters, types, header, lambda r: f"row {r + 1}")


class _Csv(Source):
    """Python reads the file too, for what DuckDB does not tell: delimiters and row numbers."""

    def __init__(
        self, name: str, connection: Connection, path: Path, parameters: dict, encoding: str
    ) -> None:
        opener: Any = gzip.open if path.suffix == ".gz" else open
        self._open_bytes = functools.partial(opener, path, "rb")
        self._open_text = functools.partial(opener, path, "rt", encoding=encoding, newline="")
        with _explain_errors(name), self._open_text() as file:
            head = list(itertools.islice(filter(str.strip, file), HEAD_ROWS))
            widths = {d: [len(row) for row in csv.reader(head, delimiter=d)] for d in _DELIMITERS}
        if not head:
            raise ValueError(f"{name} is empty.")
        delimiter = max(_DELIMITERS, key=lambda d: statistics.median_high(widths[d]))
        # One spare column shows the rows that have too many cells.
        columns = {f"c{position}": "VARCHAR" for position in range(max(widths[delimiter]) + 1)}
        parameters.update(delimiter=delimiter, encoding=encoding, columns=columns, parallel=True)
        super().__init__(name, connection, _CSV, parameters, [*columns.values()], None, self._row)

    def run(self, query: str) -> dict[str, np.ndarray]:
        if self.parameters["parallel"]:
            with contextlib.suppress(ValueError):
                return super().run(query)
        # The parallel reader refuses line breaks inside quotes.
        self.parameters["parallel"] = False
        return super().run(query)

    def check_complete(self, num_records: int) -> None:
        """DuckDB lets a quote that is never closed swallow the rest of the file, with no error."""
        if not any(b'"' in chunk for chunk in self._chunks()):
            return
        breaks, last = 0, b""
        for chunk in self._chunks():
            breaks, last = breaks + (chunk.count(b"\n") or chunk.count(b"\r")), chunk[-1:]
        if num_records >= breaks + (last not in b"\r\n"):
            return
        row = 1
        try:
            for _ in self._rows(strict=True):
                row += 1
        except csv.Error:
            raise ValueError(f"{self.name}, row {row} cannot be read: {_OPEN_QUOTE}.") from None

    def _row(self, record: int) -> str:
        # DuckDB passes over empty lines, which an editor or a spreadsheet counts.
        filled = (number for number, row in enumerate(self._rows(strict=False), 1) if row)
        with contextlib.suppress(OSError, ValueError, csv.Error, StopIteration):
            return f"row {next(itertools.islice(filled, record, None))}"
        return f"row {record + 1} (not counting empty lines)"

    def _rows(self, *, strict: bool) -> Iterator[list[str]]:
        with self._open_text() as file:
            yield from csv.reader(file, delimiter=self.parameters["delimiter"], strict=strict)

    def _chunks(self) -> Iterator[bytes]:
        with self._open_bytes() as file:
            while chunk := file.read(2**20):
                yield chunk


@contextlib.contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    """Turn the readers' errors into one line that names the cause."""
    duckdb = import_extra("duckdb", extra="logs", needed_by="read_episodes")
    try:
        yield
    except (duckdb.Error, UnicodeError, csv.Error, EOFError, gzip.BadGzipFile) as error:
        text = str(error)
        line = text.partition("CSV Error on Line: ")[2].partition("\n")[0]
        if isinstance(error, UnicodeError) or "Invalid unicode" in text or " encoded" in text:
            cause = (
                "it is not text in the expected encoding. Save it as UTF-8, or set encoding to "
                "'latin-1' or 'utf-16'"
            )
        elif "Expected Number of Columns" in text:
            cause = "it has more cells than the first rows. Quote cells that hold the delimiter"
        elif "unterminated quote" in text or "field larger" in text:
            cause = _OPEN_QUOTE
        elif "invalid state" in text:
            cause = "its line endings are mixed (LF and CRLF), or a quote is misplaced"
        else:
            cause = text.partition("\n")[0].rstrip(".")
        raise ValueError(f"{name}{line and f', row {line}'} cannot be read: {cause}.") from None
