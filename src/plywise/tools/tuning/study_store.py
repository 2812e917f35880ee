"""The study directory: an atomically written study.json, best.toml and the trials' runs."""

import dataclasses
import json
import shutil
from pathlib import Path

from plywise.config.env_kwargs import is_object_placeholder
from plywise.config.run_config import RunConfig, fill_defaults, format_config, format_differences
from plywise.config.run_options import PRESET_RUN_OPTIONS
from plywise.core.errors import UsageError
from plywise.core.types import JsonObject, OptionValues
from plywise.storage import atomic_files, schema
from plywise.storage.run_directory import RunDirectory, RunPath
from plywise.tools.reporting.metric_columns import is_number
from plywise.tools.tuning.options import MUTABLE_TUNE_OPTIONS

CODE_FINGERPRINT_KEY = "the fingerprint of the environment's code"


@dataclasses.dataclass
class Trial:
    number: int
    options: dict[str, object]
    """The sampled options. Empty for trial 0, which uses the defaults."""
    point: dict[str, float] | None
    """The Optuna parameters for `options`, or None for defaults outside the search space."""
    state: str = "running"
    """One of running, complete, pruned and failed."""
    score: float | None = None
    stages: list[float] = dataclasses.field(default_factory=list)
    """The intermediate score at each pruning step."""
    error: str | None = None

    def list_invalid_fields(self, index: int) -> list[str]:
        """Returns the names of invalid fields, for a trial read from `index` in study.json."""
        has_score = self.state in ("complete", "pruned")
        validity_by_field = {
            "number": type(self.number) is int and self.number == index,
            "options": isinstance(self.options, dict),
            "point": isinstance(self.point, dict | None),
            "state": has_score or self.state in ("running", "failed"),
            "score": is_number(self.score) or (self.score is None and not has_score),
            "stages": isinstance(self.stages, list) and all(map(is_number, self.stages)),
        }
        return [name for name, is_valid in validity_by_field.items() if not is_valid]


class StudyStore:
    def __init__(self, out: RunPath):
        self.directory = RunDirectory(out)
        self.record_path = self.directory.path / "study.json"
        self.best_config_path = self.directory.path / "best.toml"
        self.trials: list[Trial] = []
        self._settings: JsonObject = {}

    def validate_directory(self) -> None:
        """Raises `UsageError` unless the directory is absent, empty or a study."""
        path = self.directory.path
        if self.record_path.is_file() or not path.exists():
            return
        # A study that was killed before its first write contains only these two entries.
        if not path.is_dir() or {entry.name for entry in path.iterdir()} - {".lock", ".partial"}:
            raise UsageError(
                f"{self.directory} is neither a study nor an empty directory; choose another `out`"
            )

    def find_changed_defaults(self, defaults: RunConfig) -> dict[str, object]:
        """Returns the stored value of each hyperparameter whose default in `defaults` differs.

        Defaults and presets may have changed since the study started. The result is empty for a
        new study, or for a record that `load_or_create_record` will reject.
        """
        try:
            settings = fill_defaults(dict(atomic_files.read_json(self.record_path)["settings"]))
        except UsageError, LookupError, TypeError, ValueError:
            return {}
        record = defaults.to_record()
        if any(settings.get(name) != record[name] for name in ("algorithm", "env")):
            return {}
        return {
            name: settings[name]
            for name in (*defaults.algorithm.get_names(), *PRESET_RUN_OPTIONS)
            if name in settings.keys() - defaults.overrides.keys()
            and settings[name] != record.get(name)
            and not is_object_placeholder(settings[name])
        }

    def load_or_create_record(self, settings: OptionValues) -> None:
        """Creates study.json, or loads its trials and rejects `settings` that differ from it."""
        self._settings = requested_settings = json.loads(json.dumps(settings))
        if not self.record_path.exists():
            return self.save_record()
        record = atomic_files.read_json(self.record_path)
        try:
            schema.check_format({"format": record["format"]}, self.record_path)
            stored_settings = fill_defaults(dict(record["settings"]))
            self.trials = [Trial(**trial) for trial in record["trials"]]
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self.record_path} is not a valid study record: {error!r}"
            ) from error
        for index, trial in enumerate(self.trials):
            if names := trial.list_invalid_fields(index):
                raise UsageError(
                    f"{self.record_path} is corrupt: trial {index} has an invalid {names[0]}"
                )
        # Studies from earlier releases have no fingerprint, so assume the current one.
        stored_settings.setdefault(
            CODE_FINGERPRINT_KEY, requested_settings.get(CODE_FINGERPRINT_KEY)
        )
        if differences := format_differences(stored_settings, requested_settings):
            raise UsageError(
                f"{self.directory} contains a study with different settings: {differences}. Choose "
                f"another `out`, or change only {' and '.join(MUTABLE_TUNE_OPTIONS)}"
            )

    def save_record(self) -> None:
        trials = [{key: getattr(trial, key) for key in schema.TRIAL_KEYS} for trial in self.trials]
        record = {
            "format": schema.FORMAT_VERSION,
            "settings": self._settings,
            "trials": trials,
        }
        atomic_files.write_json(self.record_path, record)

    def delete_study(self) -> None:
        """Deletes a study whose first trial had a usage error, freeing its directory."""
        shutil.rmtree(self.get_trial_directory("trials", self.trials[0]), ignore_errors=True)
        self.record_path.unlink()
        if not any((trials_directory := self.directory.path / "trials").glob("*")):
            shutil.rmtree(trials_directory, ignore_errors=True)

    def has_trained(self) -> bool:
        return any(self.directory.path.glob("trials/*/*/metrics.jsonl"))

    def get_trial_directory(self, phase: str, trial: Trial) -> Path:
        """Returns the parent directory of the runs of `trial`. `phase` is "trials" or "confirm"."""
        return self.directory.path / phase / f"trial-{trial.number:03d}"

    def delete_checkpoints(self, phase: str, trial: Trial) -> None:
        """Deletes the checkpoints, which include replay buffers. Policies and metrics are kept."""
        for run_path in self.get_trial_directory(phase, trial).glob("seed-*"):
            shutil.rmtree(RunDirectory(run_path).checkpoint_directory, ignore_errors=True)

    def write_best_config(self, comment: str, options: dict[str, object]) -> None:
        header = (
            f"# Written by plywise tune, and overwritten as the study progresses.\n# {comment}\n"
        )
        atomic_files.write_text(self.best_config_path, header + format_config(options))
