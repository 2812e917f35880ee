"""Atomic writes on file systems with limited `fsync` support."""

import errno
import os
import stat
from pathlib import Path

from plywise.storage import atomic_files


def test_write_succeeds_if_directories_cannot_be_flushed(monkeypatch):
    def flush_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", flush_files_only)
    atomic_files.write_json(Path("a.json"), {"a": 1})
    assert atomic_files.read_json(Path("a.json")) == {"a": 1}
