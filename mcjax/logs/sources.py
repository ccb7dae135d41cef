"""CSV files, Parquet files and data frames, as one kind of table that DuckDB can query.

Column k is always called `c<k>`, and paths are bound as parameters, so no text of the user's
becomes SQL.
"""

import contextlib
import csv
import dataclasses
import glob
import gzip
import itertools
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from mcjax.core import checks
from mcjax.core.extras import import_extra

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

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
    connection: "Connection"
    relation: str  # what follows FROM
    parameters: dict[str, Any]
    types: list[str]  # DuckDB's, for each column
    header: list[str] | None  # None in a CSV file, where it has to be found
    row_name: Callable[[int], str]  # of a record

    def run(self, query: str) -> dict[str, np.ndarray]:
        """The columns that `query` gives, in which `{table}` stands for this table."""
        with _explain_errors(self.name):
            return self._run(query.replace("{table}", self.relation)).fetchnumpy()

    def records(self, first: int, count: int) -> list[list[str]]:
        """Some records as text, without padding."""
        query = f"SELECT columns(*)::VARCHAR FROM {self.relation} LIMIT {count} OFFSET {first}"
        with _explain_errors(self.name):
            return [[(cell or "").strip() for cell in row] for row in self._run(query).fetchall()]

    def check_complete(self, num_records: int) -> None:
        """Raise an error if a query that gave `num_records` has lost some."""

    def _run(self, query: str) -> "Connection":
        return self.connection.execute(query, self.parameters)


def connect(needed_by: str) -> "Connection":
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


def _open_frame(connection: "Connection", frame: object, needed_by: str) -> Source:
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


def _open_file(connection: "Connection", name: str, encoding: str) -> Source:
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{name} {cause}: give the path of one local file.")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{name} is a workbook or a zip archive: save the table as CSV.")
    # DuckDB reads every path as a pattern.
    parameters = {"path": glob.escape(str(path))}
    if magic != b"PAR1":
        return _open_csv(connection, name, _Text(path, encoding), parameters)
    relation = "read_parquet($path, hive_partitioning = false)"
    with _explain_errors(name):
        described = connection.execute(f"DESCRIBE FROM {relation}", parameters).fetchall()
    header, types = [row[0] for row in described], [row[1] for row in described]
    relation += f" AS renamed({', '.join(f'c{position}' for position in range(len(header)))})"
    return Source(name, connection, relation, parameters, types, header, lambda r: f"row {r + 1}")


@dataclasses.dataclass
class _Text:
    """A CSV file as Python sees it, for what DuckDB does not tell: delimiters and row numbers."""

    path: Path
    encoding: str
    delimiter: str = ","

    def open(self, *, binary: bool = False) -> IO[Any]:
        opener: Any = gzip.open if self.path.suffix == ".gz" else open
        if binary:
            return opener(self.path, "rb")
        return opener(self.path, "rt", encoding=self.encoding, newline="")

    def row_name(self, record: int) -> str:
        # DuckDB passes over empty lines, which an editor or a spreadsheet counts.
        with (
            contextlib.suppress(OSError, ValueError, csv.Error, StopIteration),
            self.open() as file,
        ):
            rows = enumerate(csv.reader(file, delimiter=self.delimiter), 1)
            return f"row {next(itertools.islice((n for n, row in rows if row), record, None))}"
        return f"row {record + 1} (not counting empty lines)"

    def _chunks(self) -> Iterator[bytes]:
        with self.open(binary=True) as file:
            while chunk := file.read(2**20):
                yield chunk

    def check_quotes(self, name: str, num_records: int) -> None:
        """DuckDB lets a quote that is never closed swallow the rest of the file, with no error."""
        if not any(b'"' in chunk for chunk in self._chunks()):
            return
        breaks, last = 0, b""
        for chunk in self._chunks():
            breaks, last = breaks + (chunk.count(b"\n") or chunk.count(b"\r")), chunk[-1:]
        if num_records >= breaks + (last not in b"\r\n"):
            return
        done = 0
        with self.open() as file:
            try:
                for _ in csv.reader(file, delimiter=self.delimiter, strict=True):
                    done += 1
            except csv.Error:
                raise ValueError(f"{name}, row {done + 1} cannot be read: {_OPEN_QUOTE}.") from None


def _open_csv(
    connection: "Connection", name: str, text: _Text, parameters: dict[str, Any]
) -> Source:
    with _explain_errors(name), text.open() as file:
        head = list(itertools.islice(filter(str.strip, file), HEAD_ROWS))
        widths = {d: [len(row) for row in csv.reader(head, delimiter=d)] for d in _DELIMITERS}
    if not head:
        raise ValueError(f"{name} is empty.")
    text.delimiter = max(_DELIMITERS, key=lambda d: statistics.median_high(widths[d]))
    # One spare column shows the rows that have too many cells.
    columns = {f"c{position}": "VARCHAR" for position in range(max(widths[text.delimiter]) + 1)}
    parameters |= {"delimiter": text.delimiter, "encoding": text.encoding}
    parameters |= {"columns": columns, "parallel": True}
    return _Csv(name, connection, _CSV, parameters, [*columns.values()], None, text.row_name, text)


@dataclasses.dataclass
class _Csv(Source):
    text: _Text

    def check_complete(self, num_records: int) -> None:
        self.text.check_quotes(self.name, num_records)

    def run(self, query: str) -> dict[str, np.ndarray]:
        return self._in_parallel_if_possible(super().run, query)

    def records(self, first: int, count: int) -> list[list[str]]:
        return self._in_parallel_if_possible(super().records, first, count)

    def _in_parallel_if_possible(self, read: Callable[..., Any], *arguments: object) -> Any:
        try:
            return read(*arguments)
        except ValueError:
            if not self.parameters["parallel"]:
                raise
        # The parallel reader refuses line breaks inside quotes.
        self.parameters["parallel"] = False
        return read(*arguments)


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
