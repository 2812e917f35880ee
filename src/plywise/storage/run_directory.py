"""The file layout of a run directory, and its lock."""

import contextlib
import datetime
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from plywise.core.errors import UsageError
from plywise.core.pytree import Arrays
from plywise.core.spec import Spec
from plywise.storage import atomic_files, schema, system_info
from plywise.storage.directory_lock import lock_directory

MAX_CHECKPOINTS = 2
MAX_STEM_LENGTH = 200
SEED_DIRECTORY_TEMPLATE = "seed-{}"

logger = logging.getLogger("plywise")


RunPath = str | os.PathLike[str]


class RunDirectory:
    """The paths of one run, with methods that read and write its record and checkpoints."""

    def __init__(self, path: RunPath):
        self.display_path = Path(path).expanduser()
        # An absolute path stays valid if a custom environment changes the working directory.
        self.path = self.display_path.absolute()
        self.record_path = self.path / "run.json"
        self.config_path = self.path / "config.toml"
        self.summary_path = self.path / "summary.json"
        self.metrics_path = self.path / "metrics.jsonl"
        self.tensorboard_directory = self.path / "tensorboard"
        self.checkpoint_directory = self.path / "checkpoints"
        self.policy_directory = self.path / "policies"
        self.export_directory = self.path / "exports"
        self.lock_path = self.path / ".lock"

    def __str__(self) -> str:
        return str(self.display_path)

    @classmethod
    @contextlib.contextmanager
    def reserve_unique(cls, algorithm: str, env: str) -> Iterator[Self]:
        """Yields a new, uniquely named directory in runs/, and removes it if it stays empty."""
        stem = re.sub(r"[^\w.-]+", "-", f"{algorithm}-{env}").strip("-")[-MAX_STEM_LENGTH:]
        had_parent = Path("runs").exists()
        for suffix in itertools.count(1):
            run_directory = cls(Path("runs", f"{stem}-{suffix}"))
            try:
                run_directory.path.mkdir(parents=True)
                break
            except OSError as error:
                if not os.path.lexists(run_directory.path):
                    raise UsageError(
                        f"cannot use {run_directory} as a run directory: {error}"
                    ) from error
        try:
            yield run_directory
        finally:
            with contextlib.suppress(OSError):
                run_directory.path.rmdir()
                if not had_parent:
                    run_directory.path.parent.rmdir()

    @classmethod
    def open_existing(cls, path: RunPath) -> Self:
        """Returns the run directory at `path`, or raises `UsageError` if it has no valid run."""
        run_directory = cls(path)
        if not run_directory.has_run():
            reason = (
                "lacks run.json or config.toml" if run_directory.path.exists() else "does not exist"
            )
            if seed_directories := run_directory._list_seed_directories():
                reason = (
                    "contains one run per seed, such as "
                    f"{run_directory.display_path / seed_directories[0]}"
                )
            raise UsageError(f"{run_directory} is not a run directory: it {reason}")
        schema.check_format(run_directory.read_record(), run_directory.record_path)
        return run_directory

    def get_seed_directory(self, seed: int) -> Self:
        return type(self)(self.display_path / SEED_DIRECTORY_TEMPLATE.format(seed))

    def _list_seed_directories(self) -> list[str]:
        record_paths = self.path.glob(
            f"{SEED_DIRECTORY_TEMPLATE.format('*')}/{self.record_path.name}"
        )
        return sorted(path.parent.name for path in record_paths)

    def has_run(self) -> bool:
        has_files = self.record_path.is_file() and self.config_path.is_file()
        return has_files or "record" in self.read_checkpoint_metadata()

    def get_policy_path(self, policy_name: str) -> Path:
        return self.policy_directory / f"{policy_name}.safetensors"

    def require_unused(self, *, allow_seed_directories: bool = False) -> None:
        """Raises `UsageError` if a new run would overwrite files in this directory.

        With `allow_seed_directories`, per-seed subdirectories are allowed.
        """
        if not allow_seed_directories and (seed_directories := self._list_seed_directories()):
            raise UsageError(
                f"{self} contains a run for each of {len(seed_directories)} seeds; choose another "
                "`out`, or pass `seeds` again to resume them"
            )
        if self.has_run():
            raise UsageError(
                f"{self} already contains a run; choose another `out`, or resume this one"
            )
        reserved_paths = [
            self.config_path,
            self.summary_path,
            self.metrics_path,
            self.tensorboard_directory,
            self.checkpoint_directory,
        ]
        conflicting_names = [
            path.name
            for path in (*reserved_paths, self.policy_directory, self.export_directory)
            if path.exists()
        ]
        # A run killed between its first two writes leaves only run.json, which may be overwritten.
        if self.record_path.exists() and schema.INVOCATIONS_KEY not in atomic_files.read_json(
            self.record_path
        ):
            conflicting_names.append(self.record_path.name)
        if conflicting_names:
            raise UsageError(
                f"{self} already contains {', '.join(conflicting_names)}; choose another `out`"
            )

    def hold_lock(self) -> contextlib.AbstractContextManager[None]:
        return lock_directory(self.lock_path, str(self))

    def remove_run_files(self) -> None:
        """Removes the files of a run that has taken no step, and keeps any other files."""
        for directory in (
            self.tensorboard_directory,
            self.policy_directory,
            self.checkpoint_directory,
        ):
            shutil.rmtree(directory, ignore_errors=True)
        for path in (self.metrics_path, self.summary_path, self.config_path, self.record_path):
            path.unlink(missing_ok=True)

    def _make_record_error(self, cause: str) -> UsageError:
        can_restore = "record" in self.read_checkpoint_metadata()
        fix = "; delete it, and resuming writes it again from the checkpoint" * can_restore
        return atomic_files.CorruptFileError(cause + fix)

    def read_record(self) -> dict[str, Any]:
        """Returns the contents of run.json or, if it is missing, their copy in the checkpoint."""
        if not self.record_path.exists() and (
            record := self.read_checkpoint_metadata().get("record")
        ):
            return record
        try:
            return atomic_files.read_json(self.record_path)
        except atomic_files.CorruptFileError as error:
            raise self._make_record_error(str(error)) from error

    def _read_record_entry[Value](self, key: str, expected_type: type[Value]) -> Value:
        if not isinstance(value := self.read_record().get(key), expected_type):
            raise self._make_record_error(f"{self.record_path} has no valid {key!r}")
        return value

    def read_spec(self) -> Spec:
        description = self._read_record_entry("spec", dict)
        try:
            return Spec.from_json(description)
        except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
            cause = f"{self.record_path} has no valid 'spec' ({error!r})"
            raise self._make_record_error(cause) from error

    def read_summary(self) -> dict[str, Any]:
        """Returns the contents of summary.json, or an empty dict if it is missing or corrupt."""
        try:
            return atomic_files.read_json(self.summary_path)
        except atomic_files.CorruptFileError:
            return {}

    def read_fingerprints(self) -> dict[str, Any]:
        return self._read_record_entry("fingerprints", dict) if self.has_run() else {}

    def read_explicit_options(self) -> list[str] | None:
        """Returns the option names set explicitly in the first invocation; None in format 1."""
        first_invocation, *_ = self._read_record_entry(schema.INVOCATIONS_KEY, list) or [{}]
        return first_invocation.get("given")

    def record_invocation(
        self,
        spec: Spec,
        input_descriptions: dict[str, str],
        env: str,
        config_toml: str,
        steps: int,
        fingerprints: Mapping[str, object] | None = None,
        explicit_options: Iterable[str] = (),
        placement: Mapping[str, object] | None = None,
    ) -> dict[str, object]:
        """Writes config.toml, and appends an invocation that starts at step `steps` to run.json.

        Each invocation includes its software, its hardware, and in `placement` the devices that it
        selected. Returns the contents of run.json.
        """
        previous_invocations = (
            self._read_record_entry(schema.INVOCATIONS_KEY, list) if self.has_run() else []
        )
        start_time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        fingerprints = fingerprints or {}
        invocation: dict[str, object] = {
            "started": start_time,
            "steps": steps,
            "env": env,
            "given": sorted(explicit_options),
            "placement": placement,
        }
        invocation |= {
            "environment_fingerprint": fingerprints.get("environment")
        } | system_info.get_system_info()
        record: dict[str, object] = {
            "format": schema.FORMAT_VERSION,
            "spec": spec.to_json(),
            schema.INPUT_DESCRIPTIONS_KEY: input_descriptions,
        }
        record |= {
            "fingerprints": fingerprints,
            schema.INVOCATIONS_KEY: [*previous_invocations, invocation],
        }
        atomic_files.write_json(self.record_path, record)
        atomic_files.write_text(self.config_path, config_toml)
        return record

    def list_checkpoints(self) -> list[Path]:
        """Returns the checkpoint paths, newest first."""
        return sorted(self.checkpoint_directory.glob("[0-9]" * 12 + ".safetensors"), reverse=True)

    def read_checkpoint_metadata(self) -> dict[str, Any]:
        """Returns the metadata of the newest checkpoint with a valid header, or an empty dict."""
        for path in self.list_checkpoints():
            with contextlib.suppress(atomic_files.CorruptFileError):
                return atomic_files.read_metadata(path)
        return {}

    def save_checkpoint(self, steps: int, arrays: Arrays, metadata: Mapping[str, object]) -> None:
        """Writes the checkpoint of step `steps`, and keeps only the newest `MAX_CHECKPOINTS`."""
        atomic_files.write_arrays(
            self.checkpoint_directory / f"{steps:012d}.safetensors", arrays, metadata
        )
        for expired_path in self.list_checkpoints()[MAX_CHECKPOINTS:]:
            expired_path.unlink()

    def load_latest_checkpoint(self) -> tuple[Arrays, dict[str, Any]] | None:
        """Returns the arrays and metadata of the newest valid checkpoint.

        Returns None if the run exited before its first checkpoint, and raises `UsageError` if all
        checkpoints are corrupt or were deleted.
        """
        errors_by_path: dict[Path, str] = {}
        for path in self.list_checkpoints():
            try:
                checkpoint = atomic_files.read_arrays(path)
            except atomic_files.CorruptFileError as error:
                errors_by_path[path] = str(error)
                continue
            for corrupt_path, reason in errors_by_path.items():
                logger.warning("%s; continuing from %s", reason, path.name)
                # Exclude the file from the rotation, where it would displace a valid checkpoint.
                corrupt_path.replace(corrupt_path.with_suffix(".damaged"))
            return checkpoint
        if errors_by_path or self.policy_directory.exists():
            reasons = "; ".join(errors_by_path.values()) or "they have been removed"
            raise UsageError(f"{self} has no checkpoint to continue from: {reasons}")
        return None
