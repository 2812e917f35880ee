"""Atomic file writes and checksummed array files. A crash or full disk leaves no partial file."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from plywise.core.errors import RunError, UsageError
from plywise.core.pytree import Arrays
from plywise.core.types import JsonObject
from plywise.storage import schema


class CorruptFileError(UsageError):
    pass


def make_write_error(path: Path, error: Exception) -> RunError:
    return RunError(
        f"could not write {path}: {error}. Earlier checkpoints are intact; fix the cause and resume"
    )


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems do not support fsync on a directory.
        if not (error.errno in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def _write_atomically(path: Path, write_file: Callable[[Path], object]) -> None:
    """Calls `write_file` with a temporary path, then renames that file to `path`.

    The parent directory must be managed by plywise and have a single writer.
    """
    # The directory has a fixed name, so the next write removes what a killed process left in it.
    temporary_directory = path.with_name(".partial")
    temporary_path = temporary_directory / path.name
    try:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir(parents=True)
        # Record the default mode, because safetensors creates owner-only files regardless of umask.
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        write_file(temporary_path)
        # A file system without permissions, such as FAT or CIFS, may reject any chmod.
        if temporary_path.stat().st_mode != mode:
            temporary_path.chmod(mode)
        _fsync_path(temporary_path)
        temporary_path.replace(path)
        _fsync_path(path.parent)
    except (OSError, safetensors.SafetensorError) as error:
        raise make_write_error(path, error) from error
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` on success. Allows concurrent writers.

    If both are directories, `path` is absent between two renames.
    """
    try:
        (target_path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".partial-", dir=target_path.parent
        ) as temporary_directory:
            yield (temporary_path := Path(temporary_directory, path.name))
            for written_path in (*temporary_path.rglob("*"), temporary_path):
                _fsync_path(written_path)
            if temporary_path.is_dir() and target_path.is_dir():
                target_path.rename(temporary_path.with_name(f"{path.name}.replaced"))
            temporary_path.replace(target_path)
    except OSError as error:
        raise RunError(f"could not write {path}: {error}") from error


def write_text(path: Path, text: str) -> None:
    _write_atomically(
        path, lambda temporary_path: temporary_path.write_text(text, encoding="utf-8")
    )


def write_json(path: Path, data: Mapping[str, object]) -> None:
    write_text(path, json.dumps(data, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in the file at `path`, or raises `CorruptFileError`."""
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise CorruptFileError(f"could not read {path}: {error}") from error
    if not isinstance(data, dict):
        raise CorruptFileError(f"could not read {path}: it does not contain a JSON object")
    return data


def _compute_checksum(arrays: Arrays, metadata_json: str) -> str:
    checksum = zlib.crc32(metadata_json.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return str(checksum)


def write_arrays(path: Path, arrays: Arrays, metadata: Mapping[str, object]) -> None:
    """Writes `arrays` to a safetensors file, with `metadata` and checksums in its header."""
    metadata_json = json.dumps({"format": schema.FORMAT_VERSION, **metadata})
    header = {
        schema.METADATA_KEY: metadata_json,
        schema.CHECKSUM_KEY: _compute_checksum(arrays, metadata_json),
        schema.METADATA_CHECKSUM_KEY: _compute_checksum({}, metadata_json),
    }
    _write_atomically(
        path, lambda temporary_path: safetensors.numpy.save_file(arrays, temporary_path, header)
    )


@contextlib.contextmanager
def _open_arrays(path: Path) -> Iterator[safetensors.safe_open]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except FileNotFoundError as error:
        raise CorruptFileError(f"{path} is missing") from error
    except (OSError, safetensors.SafetensorError) as error:
        raise CorruptFileError(f"{path} is corrupt: {error}") from error


def _decode_metadata(path: Path, header: dict[str, str], is_checksum_valid: bool) -> JsonObject:
    if not is_checksum_valid:
        raise CorruptFileError(f"{path} is corrupt: its checksum does not match")
    try:
        metadata = json.loads(header[schema.METADATA_KEY])
    except (KeyError, ValueError) as error:
        raise CorruptFileError(f"{path} is corrupt: its metadata is not valid") from error
    schema.check_format(metadata, path)
    return metadata


def read_arrays(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """Returns the arrays and metadata in the file at `path`, or raises `CorruptFileError`."""
    with _open_arrays(path) as file:
        header = file.metadata() or {}
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    is_checksum_valid = header.get(schema.CHECKSUM_KEY) == _compute_checksum(
        arrays, header.get(schema.METADATA_KEY, "")
    )
    return arrays, _decode_metadata(path, header, is_checksum_valid)


def read_metadata(path: Path) -> dict[str, Any]:
    """Returns the metadata in the file at `path`, without reading its arrays."""
    with _open_arrays(path) as file:
        header = file.metadata() or {}
    checksum = _compute_checksum({}, header.get(schema.METADATA_KEY, ""))
    # Format 1 has no separate metadata checksum.
    return _decode_metadata(
        path, header, header.get(schema.METADATA_CHECKSUM_KEY, checksum) == checksum
    )
