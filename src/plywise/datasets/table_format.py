"""Reads a CSV file, a Parquet file or a data frame with DuckDB, which has no other file access."""

import contextlib
import dataclasses
import glob
import gzip
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError, require_extra
from plywise.datasets.options import DatasetOptions
from plywise.datasets.source_arrays import SourceArrays
from plywise.datasets.table_columns import assign_columns
from plywise.datasets.table_values import fetch_arrays, quote_sql

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

CSV_SUFFIXES = ".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz"
PARQUET_SUFFIXES = ".parquet", ".pq"
COLUMNAR_SCAN_COUNT = 16
_ERROR_HINTS = {
    "encoded": "set csv_encoding",
    "when sniffing": "check that all quotes are closed",
    "Could not convert": "for decimal commas, set csv_decimal to comma",
}
"""By the words of DuckDB's message."""
_CONNECTION_SETTINGS = {
    "autoinstall_known_extensions": "false",
    "autoload_known_extensions": "false",
    "allow_persistent_secrets": "false",
    "python_enable_replacements": "false",
    "enable_external_file_cache": "false",
    "temp_directory": "",
}


class _TableSyntaxError(UsageError):
    """DuckDB could not parse the table."""


def is_csv_name(name: str) -> bool:
    return name.lower().endswith(CSV_SUFFIXES)


@contextlib.contextmanager
def _connect(name: str, path: Path | None) -> Iterator[DuckDBPyConnection]:
    """Yields an in-memory database that can open only `path`, and loads no extension."""
    require_extra(name, "tables", "duckdb")
    import duckdb

    if path and not path.is_file():
        raise UsageError(f"could not read {name}: it is not an existing local file")
    if path and not path.stat().st_size:
        raise UsageError(f"{name} is empty")
    try:
        with duckdb.connect(config=dict(_CONNECTION_SETTINGS)) as connection:
            allowed_paths = [str(path.absolute()), _get_literal_pattern(path)] if path else []
            connection.execute("SET allowed_paths = ?", [allowed_paths])
            connection.execute("SET enable_external_access = false")
            connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            yield connection
    except duckdb.Error as error:
        # The rest of DuckDB's message suggests its own parameters.
        cause = " ".join(re.split(r"\n\n|Possible|The search space", str(error))[0].split())
        hint = next((f"; {x}" for keyword, x in _ERROR_HINTS.items() if keyword in cause), "")
        raise _TableSyntaxError(f"could not read {name}: {cause.rstrip('.'):.500}{hint}") from error


def _get_literal_pattern(path: Path) -> str:
    """DuckDB treats every file name as a glob pattern."""
    return glob.escape(str(path.absolute()))


def read_csv_file(path: Path, name: str, options: DatasetOptions) -> SourceArrays:
    """DuckDB rejects mixed line endings and whitespace-only lines, so it gets a normalised copy."""
    try:
        return _parse_csv_file(path, name, options)
    except _TableSyntaxError:
        with tempfile.TemporaryDirectory() as directory:
            copy_path = Path(directory, "table.csv")
            if not _normalise_lines(path, copy_path, options.csv_encoding or "utf-8"):
                raise
            return _parse_csv_file(copy_path, name, options)


def _normalise_lines(path: Path, output_path: Path, encoding: str) -> bool:
    """Copies `path` with LF line endings, and empties its whitespace-only lines.

    Returns whether a line changed, or False if the copy failed.
    """
    open_file, has_changed = gzip.open if path.suffix.lower() == ".gz" else open, False
    try:
        with (
            open_file(path, "rt", encoding=encoding, newline="") as file,
            output_path.open("w", encoding=encoding, newline="") as output_file,
        ):
            for line in file:
                output_line = ("" if line.isspace() else line.rstrip("\r\n")) + "\n"
                has_changed |= output_line != line
                output_file.write(output_line)
    except EOFError, OSError, UnicodeError, zlib.error:
        return False
    return has_changed


def _parse_csv_file(path: Path, name: str, options: DatasetOptions) -> SourceArrays:
    """DuckDB's sniffer detects the delimiter, the quoting and narrow rows above the header."""
    arguments = [
        quote_sql(_get_literal_pattern(path), "'"),
        "header = true, comment = '', hive_partitioning = false, nullstr = ['', 'NA', 'null']",
        # Types are chosen from the first rows, where a column of floats may have only integers.
        "auto_type_candidates = ['DOUBLE']",
        f"decimal_separator = '{',' if options.csv_decimal == 'comma' else '.'}'",
        f"encoding = '{options.csv_encoding or 'utf-8'}'",
    ]
    if options.csv_skip_rows is not None:
        arguments.append(f"skip = {options.csv_skip_rows}")
    with _connect(name, path) as connection:
        table = connection.sql(f"FROM read_csv({', '.join(arguments)})")
        if len(table.columns) == 1:
            table = connection.sql(f"FROM read_csv({', '.join(arguments)}, store_rejects = true)")
            raise _make_single_column_error(connection, table, name)
        return _read_table(table, name, options, is_csv=True)


def _make_single_column_error(
    connection: DuckDBPyConnection, table: DuckDBPyRelation, name: str
) -> UsageError:
    """The sniffer finds one column if no delimiter gives all rows the same number of fields."""
    table.fetchall()
    location = ""
    if len(table.columns) > 1:
        first_line = connection.sql("SELECT min(line) FROM reject_errors").fetchall()[0][0]
        location = f"; line {first_line} is the first that differs" if first_line else ""
    return _TableSyntaxError(
        f"{name} has no header and rows with the same number of fields, separated by commas, "
        f"semicolons, tabs or |{location}"
    )


def read_parquet_file(path: Path, name: str, options: DatasetOptions) -> SourceArrays:
    with _connect(name, path) as connection:
        table = connection.read_parquet(_get_literal_pattern(path), hive_partitioning=False)
        return _read_table(table, name, options)


def read_data_frame(data_frame: object, name: str, options: DatasetOptions) -> SourceArrays:
    with _connect(name, None) as connection:
        return _read_table(
            connection.register("data_frame", data_frame).view("data_frame"), name, options
        )


def _read_table(
    table: DuckDBPyRelation, name: str, options: DatasetOptions, *, is_csv: bool = False
) -> SourceArrays:
    hint = (
        ". If a title is above the header, set csv_skip_rows to the number of lines to skip"
        * is_csv
    )
    source = SourceArrays(name, {}, None, assign_columns(table.columns, options, name, hint))
    # Each scan of a CSV file parses all of it.
    arrays = fetch_arrays(table, source, options, 1 if is_csv else COLUMNAR_SCAN_COUNT)
    return _drop_empty_rows(dataclasses.replace(source, arrays=arrays), arrays)


def _drop_empty_rows(source: SourceArrays, arrays: Mapping[str, NDArray]) -> SourceArrays:
    """Removes the rows without any value."""
    is_empty = np.ones(len(arrays["rewards"]), bool)
    for array in arrays.values():
        is_empty_cell = array == "" if array.dtype.kind == "T" else np.isnan(array)
        is_empty &= is_empty_cell.all(tuple(range(1, array.ndim)))
    if is_empty.all():
        raise UsageError(f"{source.name} has no rows below its header")
    if not is_empty.any():
        return source
    indices = np.flatnonzero(~is_empty)
    return source.select_rows(indices, {name: array[indices] for name, array in arrays.items()})
