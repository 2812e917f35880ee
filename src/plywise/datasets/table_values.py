"""Converts the columns of a DuckDB relation to numeric arrays."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.datasets.options import DatasetOptions
from plywise.datasets.source_arrays import SourceArrays, get_root_name

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_NUMERIC_TYPE_PATTERN = r"boolean|u?(tiny|small|big|huge)?int(eger)?|float|double|decimal"


def fetch_arrays(
    table: DuckDBPyRelation, source: SourceArrays, options: DatasetOptions, scan_count: int
) -> dict[str, NDArray]:
    """Returns the arrays in `source.column_names`, in which empty cells are NaN.

    The columns are divided among up to `scan_count` scans of `table`; more scans need less memory.
    """
    entries = [(name, *pair) for name, x in source.column_names.items() for pair in enumerate(x)]
    batches = itertools.batched(entries, -(-len(entries) // scan_count), strict=False)
    columns = (x for batch in batches for x in _scan_columns(table, source, batch, options))
    return {
        name: _join_columns(itertools.islice(columns, len(names)), len(names))
        for name, names in source.column_names.items()
    }


def _scan_columns(
    table: DuckDBPyRelation,
    source: SourceArrays,
    entries: Sequence[tuple[str, int, str]],
    options: DatasetOptions,
) -> Iterator[NDArray]:
    """Yields the values of each entry: an array's name, a column's index in it, and that column."""
    types = {column: x.id for column, x in zip(table.columns, table.types, strict=True)}
    expressions = {}
    for array_name, index, column in entries:
        if types[column] not in ("list", "array"):
            cast = _make_cast(column, types[column], array_name, options, source.name)
            expressions[key := f"{array_name}:{index}"] = cast
            if types[column] == "varchar":
                text = f"nullif(trim({quote_sql(column)}), '')"
                expressions[f"{key}:invalid"] = f"if(({cast}) IS NULL, {text}, NULL)"
    values = _fetch_columns(table, expressions)
    for array_name, index, column in entries:
        if (key := f"{array_name}:{index}") in values:
            _reject_text(source, array_name, index, values.pop(f"{key}:invalid", None), options)
            yield _fill_empty_cells(values.pop(key))
        else:
            yield _fetch_list_column(table, column, array_name, source.name)


def _join_columns(columns: Iterator[NDArray], column_count: int) -> NDArray:
    """Like `np.column_stack`, but holds only one scalar column at a time."""
    first_column = next(columns)
    if column_count == 1:
        return first_column
    array = np.empty((len(first_column), column_count), first_column.dtype)
    for index, column in enumerate(itertools.chain([first_column], columns)):
        if column.ndim > 1:
            return np.column_stack([array[:, :index], column, *columns])
        array = array.astype(np.result_type(array, column), copy=False)
        array[:, index] = column
    return array


def quote_sql(text: str, delimiter: str = '"') -> str:
    """Returns `text` as an SQL identifier or, with a single quote, as a string literal."""
    return delimiter + text.replace(delimiter, 2 * delimiter) + delimiter


def _fetch_columns(table: DuckDBPyRelation, expressions: Mapping[str, str]) -> dict[str, NDArray]:
    projection = ", ".join(f"{x} AS {quote_sql(key)}" for key, x in expressions.items())
    return table.project(projection).fetchnumpy() if expressions else {}


def _get_sql_type(array_name: str) -> str:
    """Observations keep their precision, for the check that their variation fits in float32."""
    return "DOUBLE" if get_root_name(array_name) in ("observations", "steps") else "FLOAT"


def _make_cast(
    column: str, column_type: str, array_name: str, options: DatasetOptions, source_name: str
) -> str:
    """Returns the SQL expression for the values of `column`. Text that is no number gives NULL."""
    value, sql_type = quote_sql(column), _get_sql_type(array_name)
    is_numeric = re.fullmatch(_NUMERIC_TYPE_PATTERN, column_type)
    if array_name == "episodes":
        return value if is_numeric else f"nullif(trim({value}::VARCHAR), '')"
    if is_numeric:
        return value if column_type == "float" else f"TRY_CAST({value}::DOUBLE AS {sql_type})"
    if array_name == "steps" and column_type.startswith(("timestamp", "date", "time", "interval")):
        return f"epoch({value})::DOUBLE"
    if column_type != "varchar":
        raise UsageError(f"the column {column} in {source_name} must be numeric, got {column_type}")
    digits = f"translate({value}, ',.', '.,')" if options.csv_decimal == "comma" else value
    other_value = f"TRY_CAST(trim({value}) AS BOOLEAN)::DOUBLE"
    if array_name == "steps":
        # Other date formats are ambiguous.
        iso_time = rf"if(regexp_matches({value}, '^\s*\d{{4}}[-/]'), {value}, NULL)"
        other_value = f"epoch(TRY_CAST({iso_time} AS TIMESTAMPTZ))"
    return f"TRY_CAST(coalesce(TRY_CAST({digits} AS DOUBLE), {other_value}) AS {sql_type})"


def _reject_text(
    source: SourceArrays,
    array_name: str,
    index: int,
    texts: NDArray | None,
    options: DatasetOptions,
) -> None:
    """Raises `UsageError` for the first unmasked value in `texts`, the cells with no number."""
    if texts is None or not len(row_indices := np.flatnonzero(~np.ma.getmaskarray(texts))):
        return
    text, requirement = texts[row_indices[0]], "a number, true or false"
    if options.csv_decimal != "comma" and re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", text):
        requirement = "a number; if the comma is a decimal comma, set csv_decimal to comma"
    elif array_name == "steps":
        requirement = "a number or an ISO 8601 time; to ignore the column, set step_column to ''"
    raise UsageError(
        f"{source.describe_array(array_name, index)} contains {text!r:.100} in "
        f"{source.describe_row(row_indices[0])}, which is not {requirement}"
    )


def _fill_empty_cells(values: NDArray) -> NDArray:
    """Replaces masked values by NaN or, among strings, by the empty string."""
    if values.dtype == np.object_:
        return np.ma.filled(values, "").astype(np.dtypes.StringDType())
    if not np.ma.is_masked(values):
        return np.asarray(values)
    return np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)


def _fetch_list_column(
    table: DuckDBPyRelation, column: str, array_name: str, source_name: str
) -> NDArray:
    """Returns a column of lists as [rows, list length]. An empty cell gives NaNs."""
    value = quote_sql(column)
    min_length, max_length = table.aggregate(f"min(len({value})), max(len({value}))").fetchall()[0]
    if not max_length or min_length != max_length:
        raise UsageError(
            f"the column {column} in {source_name} must contain lists of one length, got lengths "
            f"from {min_length} to {max_length}"
        )
    lists = f"coalesce({value}::{_get_sql_type(array_name)}[], list_resize([], {max_length}))"
    values = _fetch_columns(table, {"values": f"unnest({lists})"})["values"]
    return _fill_empty_cells(values).reshape(-1, max_length)
