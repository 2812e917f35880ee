"""A file lock that restricts a directory to a single writer."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

from plywise.core.errors import UsageError


@contextlib.contextmanager
def lock_directory(lock_path: Path, directory_name: str) -> Iterator[None]:
    """Creates the directory of `lock_path`, and locks it or raises `UsageError`.

    The operating system releases the lock when its holder exits. On a file system without `flock`
    the lock is a file that names its holder, and is replaced if that local process has exited.
    """
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock = _acquire_lock(lock_path)
    except filelock.Timeout:
        raise UsageError(f"{directory_name} is in use by {_describe_holder(lock_path)}") from None
    except OSError as error:
        raise UsageError(f"cannot use {directory_name} as a run directory: {error}") from error
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(lock_path: Path) -> filelock.BaseFileLock:
    # The timeout lets filelock retry after it has removed a stale lock file.
    lock: filelock.BaseFileLock = filelock.FileLock(lock_path, timeout=0.2)
    try:
        lock.acquire()
    except OSError as error:
        # filelock falls back to a soft lock only on ENOSYS, but NFS and Lustre may return these.
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        lock = filelock.SoftFileLock(lock_path.with_suffix(".holder"), timeout=0.2)
        lock.acquire()
    return lock


def _describe_holder(lock_path: Path) -> str:
    for path in (lock_path.with_suffix(".holder"), lock_path):
        with contextlib.suppress(OSError, ValueError):
            process_id, host_name, *_ = path.read_text(encoding="utf-8").splitlines()
            return (
                f"process {process_id} on host {host_name}, according to {path}. This file system "
                "has no flock, so if that process has ended, delete the file"
            )
    return f"a running process, which holds the lock {lock_path}"
