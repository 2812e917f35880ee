"""Reads a run's metrics.jsonl into columns, in small batches of rows."""

import fnmatch
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from plywise.storage.metrics_file import MetricsRow, parse_row

MAX_INTEGER = 2**63
RECORD_BATCH_SIZE = 64
"""Rows in memory at once. Loading all rows takes twice as long, because of CPU cache misses."""


def is_number(value: object) -> TypeGuard[float]:
    """Returns whether `value` is a finite float, or an int of magnitude below `MAX_INTEGER`."""
    return (
        abs(value) < MAX_INTEGER
        if type(value) is int
        else type(value) is float and math.isfinite(value)
    )


def matches_any_pattern(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


class MetricsReader:
    """Iterates over the valid rows with increasing `steps`, and counts the other lines."""

    def __init__(self, path: Path):
        self._path, self.invalid_line_count = path, 0

    def __iter__(self) -> Iterator[MetricsRow]:
        if not self._path.exists():
            return
        last_steps = -1
        with self._path.open("rb", buffering=1 << 20) as lines:
            for line in lines:
                row = parse_row(line)
                if (
                    row
                    and type(steps := row.get("steps")) is int
                    and last_steps < steps < MAX_INTEGER
                ):
                    last_steps = steps
                    yield row
                else:
                    self.invalid_line_count += not line.isspace()


def _to_float_array(values: list[object]) -> NDArray:
    try:
        return np.fromiter(values, float, len(values))
    except TypeError, ValueError, OverflowError:
        return np.array([value if is_number(value) else math.nan for value in values], float)


def read_columns(
    rows: MetricsReader, patterns: Sequence[str]
) -> tuple[dict[str, NDArray], list[str]]:
    """Returns the columns that match `patterns`, and the names of all scalar metrics.

    A column is NaN where a row lacks its metric. `steps` and `seconds` are always included.
    """
    columns: dict[str, list[object]] = {"steps": [], "seconds": []}
    names: dict[str, None] = {}
    row_count = 0
    for batch in itertools.batched(rows, RECORD_BATCH_SIZE, strict=False):
        merged_row: MetricsRow = {}
        for row in batch:
            merged_row.update(row)
        for name in merged_row:
            if name not in names and any(type(row.get(name)) in (int, float) for row in batch):
                names[name] = None
                if name not in columns and matches_any_pattern(name, patterns):
                    columns[name] = [math.nan] * row_count
        for name, column in columns.items():
            column += [row.get(name, math.nan) for row in batch]
        row_count += len(batch)
    return {name: _to_float_array(values) for name, values in columns.items()}, list(names)
