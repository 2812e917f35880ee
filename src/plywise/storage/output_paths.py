"""Selects output paths that overwrite neither a user's file nor a concurrent command's output."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import filelock

from plywise.core.errors import UsageError

TAIL_BYTES = 65536


def require_replaceable(path: Path, marker: bytes, mismatch: str, head_bytes: int = -1) -> None:
    """Raises `UsageError` unless `path` is absent, is empty or has an earlier output's `marker`.

    If `head_bytes` is not -1, only that many leading bytes and the last `TAIL_BYTES` are searched.
    `mismatch` completes the error message "`path` exists and ...".
    """
    try:
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(head_bytes)
                file.seek(max(0, path.stat().st_size - TAIL_BYTES))
                if not head or marker in head or marker in file.read():
                    return
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error}; choose another output path") from error
    raise UsageError(f"{path} exists and {mismatch}; remove it, or choose another output path")


@contextlib.contextmanager
def reserve_default_path(default_path: Path) -> Iterator[Path]:
    """Yields `default_path` or, if other processes have locked it, `STEM-2.SUFFIX` and so on."""
    with contextlib.ExitStack() as stack:
        for index in itertools.count(1):
            path = (
                default_path
                if index == 1
                else default_path.with_stem(f"{default_path.stem}-{index}")
            )
            lock_path = path.with_name(f".{path.name}.lock").absolute()
            try:
                stack.enter_context(filelock.FileLock(lock_path, timeout=0))
            except filelock.Timeout:
                continue
            except OSError:
                # Writing the file will fail too, and report the cause.
                break
            stack.callback(lock_path.unlink, missing_ok=True)
            break
        yield path
