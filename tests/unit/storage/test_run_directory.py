"""Reservation and locking of run directories."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

import plywise
from plywise import UsageError
from plywise.storage.run_directory import RunDirectory


def test_concurrent_jobs_reserve_distinct_directories():
    with (
        RunDirectory.reserve_unique("ppo", "a/b") as first_directory,
        RunDirectory.reserve_unique("ppo", "a/b") as second_directory,
    ):
        assert (str(first_directory), str(second_directory)) == ("runs/ppo-a-b-1", "runs/ppo-a-b-2")
    with pytest.raises(UsageError):
        plywise.train("ppo", "NoSuchTask-v0")
    assert not Path("runs").exists()


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_stale_lock_is_reclaimed_or_reported(monkeypatch, error_code):
    def raise_os_error(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", raise_os_error)
    run_directory = RunDirectory("run")
    with run_directory.hold_lock():
        (lock_file,) = [path for path in run_directory.path.iterdir() if path.read_text()]
        _, host_name, *other_values = lock_file.read_text().splitlines()
    stale_pid = "4194305"
    lock_file.write_text("\n".join([stale_pid, host_name, *other_values, ""]))
    with run_directory.hold_lock():
        assert lock_file.read_text().startswith(str(os.getpid()))
    lock_file.write_text("\n".join([stale_pid, "other-node", *other_values, ""]))
    expected = f"{stale_pid} on host other-node, according to {lock_file}"
    with pytest.raises(UsageError, match=expected), run_directory.hold_lock():
        pass
