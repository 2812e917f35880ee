"""Reads and writes metrics rows as JSON Lines and as TensorBoard events."""

import base64
import contextlib
import json
import logging
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from plywise.maths.losses import HISTOGRAM_LIMIT
from plywise.storage import atomic_files
from plywise.storage.run_directory import RunDirectory

MetricsRow = dict[str, Any]

MAX_CHECKPOINT_BYTES = 32_000_000
"""The maximum size of the compressed rows in a checkpoint header, which is limited to 100 MB."""

logger = logging.getLogger("plywise")


def parse_row(line: bytes) -> MetricsRow | None:
    """Returns the JSON object in `line`, or None if the line is corrupt."""
    try:
        row = orjson.loads(line)
    except ValueError:
        # Unlike orjson, `json` accepts NaN, which it also writes, and a byte-order mark.
        try:
            row = json.loads(line)
        except ValueError, RecursionError:
            return None
    return row if isinstance(row, dict) else None


def read_rows(path: Path) -> list[MetricsRow]:
    """Returns all valid rows at `path`. A killed process can leave the last line truncated."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [row for row in map(parse_row, lines) if row]


def _encode_rows(rows: list[MetricsRow]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def _decompress_rows(checkpoint_rows: str) -> str:
    return zlib.decompress(base64.b64decode(checkpoint_rows)).decode()


def has_checkpoint_rows(path: Path, checkpoint_rows: str | None) -> bool:
    """Returns whether the file begins with the rows from `MetricsWriter.get_checkpoint_rows`."""
    if checkpoint_rows is None:
        return True
    return _encode_rows(read_rows(path)).startswith(_decompress_rows(checkpoint_rows))


def _read_existing_rows(path: Path, steps: int, checkpoint_rows: str | None) -> list[MetricsRow]:
    """Returns the rows up to step `steps`, from `checkpoint_rows` if present, else from `path`."""
    if checkpoint_rows is not None:
        if not has_checkpoint_rows(path, checkpoint_rows):
            logger.warning("%s is corrupt or was edited; restored it from the checkpoint", path)
        return list(map(json.loads, _decompress_rows(checkpoint_rows).splitlines()))
    rows = read_rows(path)
    for row_number, row in enumerate(rows, 1):
        for key, expected_type in (
            ("steps", int),
            ("time", int | float),
            ("network_versions", list),
        ):
            if not isinstance(row.get(key), expected_type):
                raise atomic_files.CorruptFileError(
                    f"row {row_number} of {path} has no valid {key!r}; delete that row"
                )
    return [row for row in rows if row["steps"] <= steps]


def _make_summary_value(value: float | list[float]) -> dict[str, object]:
    """Returns the TensorBoard summary fields for a scalar or a list of histogram counts."""
    if not isinstance(value, list):
        return {"simple_value": value}
    bucket_limits = [
        HISTOGRAM_LIMIT * (2 * (index + 1) / len(value) - 1) for index in range(len(value))
    ]
    value_range = {"min": -HISTOGRAM_LIMIT, "max": HISTOGRAM_LIMIT}
    return {
        "histo": value_range | {"num": sum(value), "bucket_limit": bucket_limits, "bucket": value}
    }


class MetricsWriter:
    """Appends metrics rows, after removing those past step `steps`, which a resumed run repeats."""

    def __init__(self, run_directory: RunDirectory, steps: int, checkpoint_rows: str | None):
        from tensorboardX.record_writer import RecordWriter

        self._path = run_directory.metrics_path
        rows = _read_existing_rows(self._path, steps, checkpoint_rows)
        atomic_files.write_text(self._path, text := _encode_rows(rows))
        self._compressor = zlib.compressobj()
        self._compressed_rows = bytearray(self._compressor.compress(text.encode()))
        with self._translate_write_errors():
            # Events are regenerated from the rows. A new file name makes TensorBoard reload them.
            run_directory.tensorboard_directory.mkdir(exist_ok=True)
            for event_file_path in run_directory.tensorboard_directory.glob(
                "events.out.tfevents.*.plywise"
            ):
                event_file_path.unlink()
            file_name = f"events.out.tfevents.{time.time_ns()}.plywise"
            self._event_writer = RecordWriter(str(run_directory.tensorboard_directory / file_name))
            for row in rows:
                self._write_events(row)

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise atomic_files.make_write_error(self._path, error) from error

    def _write_events(self, row: MetricsRow) -> None:
        from tensorboardX.proto.event_pb2 import Event

        points = [(row["steps"], {name: x for name, x in row.items() if "/" in name})]
        for entry in row.get("network_versions", ()):
            scalars = {f"network/{name}": entry[name] for name in ("games", "mean_return")}
            points.append((entry["version"], scalars))
        for entry in row.get("workers", ()):
            prefix = f"worker_{entry['worker']}"
            points[0][1].update(
                {f"{prefix}/{name}": entry[name] for name in ("games", "mean_return")}
            )
        for step, scalars in points:
            values = [{"tag": tag} | _make_summary_value(value) for tag, value in scalars.items()]
            event = Event(wall_time=row["time"], step=step, summary={"value": values})
            self._event_writer.write(event.SerializeToString())

    def write_row(self, row: MetricsRow) -> None:
        with self._translate_write_errors():
            with self._path.open("a", encoding="utf-8") as file:
                file.write(text := _encode_rows([row]))
            self._write_events(row)
            self._event_writer.flush()
        self._compressed_rows += self._compressor.compress(text.encode())

    def get_checkpoint_rows(self) -> str | None:
        """Returns all rows, compressed and in Base64, or None if they are too large."""
        compressed_rows = self._compressed_rows + self._compressor.copy().flush()
        return (
            base64.b64encode(compressed_rows).decode()
            if len(compressed_rows) <= MAX_CHECKPOINT_BYTES
            else None
        )

    def sync_to_disk(self) -> None:
        with self._translate_write_errors(), self._path.open("a") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        # A failed write has already raised its error.
        with contextlib.suppress(OSError):
            self._event_writer.close()
