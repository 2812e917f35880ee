"""Selects the reader for one source of `data`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plywise.core.errors import UsageError
from plywise.datasets import array_formats, minari_format, table_format
from plywise.datasets.options import DatasetOptions
from plywise.datasets.source_arrays import SourceArrays


def read_source(source: Any, object_name: str, options: DatasetOptions) -> SourceArrays:
    """Reads a path, `minari/ID`, a dict of arrays, a Minari dataset or a data frame.

    `object_name` names a Python object in messages.
    """
    if isinstance(source, str | os.PathLike):
        return _read_path(os.fspath(source), options)
    if isinstance(source, Mapping):
        return array_formats.read_mapping(source, object_name)
    if hasattr(source, "iterate_episodes"):
        return minari_format.read_minari_dataset(source, object_name)
    if hasattr(source, "columns"):
        return table_format.read_data_frame(source, object_name, options)
    raise UsageError(
        f"{object_name} must be a path, a dict of arrays, a Minari dataset or a data frame, got "
        f"{source!r:.100}"
    )


def _read_path(name: str, options: DatasetOptions) -> SourceArrays:
    path = Path(name).expanduser()
    if minari_format.is_minari_directory(path):
        return minari_format.read_minari_directory(path, name)
    if not path.is_file() and (dataset_id := minari_format.parse_minari_id(name)):
        return minari_format.read_minari_id(dataset_id)
    if table_format.is_csv_name(name):
        return table_format.read_csv_file(path, name, options)
    if path.suffix.lower() in table_format.PARQUET_SUFFIXES:
        return table_format.read_parquet_file(path, name, options)
    if path.suffix.lower() in (".hdf5", ".h5"):
        return array_formats.read_hdf5_file(path, name)
    return array_formats.read_npz_file(path, name)
