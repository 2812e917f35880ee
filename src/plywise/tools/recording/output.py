"""Validates the output of `record` before any episode runs, and writes it atomically."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from plywise.core.errors import UsageError
from plywise.core.spec import Spec
from plywise.datasets import minari_format
from plywise.datasets.array_formats import write_npz_file
from plywise.datasets.recorded_episode import RecordedEpisode
from plywise.storage.atomic_files import replace_atomically


class DatasetOutput:
    """An NPZ file, or the local Minari dataset `minari/ID`."""

    def __init__(self, out: str | os.PathLike[str], *, overwrite: bool):
        self.name, self._overwrite = os.fspath(out), overwrite
        self._minari_id = minari_format.parse_minari_id(self.name)
        if self._minari_id:
            self.path = minari_format.get_minari_directory(self._minari_id)
        else:
            self.path = Path(out).expanduser()
            if self.path.suffix.lower() != ".npz":
                raise UsageError(f"out must be FILE.npz or minari/NAME-v0, got {self.name!r}")
        try:
            self._require_replaceable()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error}; choose another out") from error

    def _require_replaceable(self) -> None:
        if not self.path.exists():
            return
        is_dataset = minari_format.is_minari_directory if self._minari_id else Path.is_file
        if not is_dataset(self.path):
            raise UsageError(f"{self.path} exists and is not a dataset; choose another out")
        if not self._overwrite:
            raise UsageError(f"{self.path} exists; choose another out, or set overwrite")

    def write_episodes(self, episodes: Sequence[RecordedEpisode], spec: Spec) -> None:
        with replace_atomically(self.path) as temporary_path:
            if self._minari_id:
                minari_format.write_minari_dataset(temporary_path, self._minari_id, episodes, spec)
            else:
                write_npz_file(temporary_path, episodes, spec)
            # Another process may have created it during the recording.
            self._require_replaceable()
