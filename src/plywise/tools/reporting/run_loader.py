"""Finds run directories and reads their valid data, without modifying them."""

import dataclasses
import fcntl
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plywise.config.env_kwargs import is_object_placeholder
from plywise.config.resume_validation import read_verified_config
from plywise.config.run_options import NO_ENV
from plywise.core.errors import UsageError
from plywise.core.types import OptionValues
from plywise.storage import atomic_files
from plywise.storage.run_directory import RunDirectory, RunPath
from plywise.tools.reporting.metric_columns import (
    MetricsReader,
    is_number,
    matches_any_pattern,
    read_columns,
)
from plywise.tools.reporting.statistics import Series

MAX_SEARCH_DEPTH = 4
MAX_RUNS = 2000
AXES = ("steps", "seconds")
EVAL_RETURN_KEY, ROLLOUT_SCORE_KEY, ELO_KEY = (
    "eval/mean_return",
    "eval/score_against_rollouts",
    "eval/elo",
)
TRAIN_RETURN_KEY = "train/mean_return"
FQE_RETURN_KEY, LOGGED_RETURN_KEY = "fqe/discounted_return", "data/discounted_return"
PLOTTED_METRICS = (
    EVAL_RETURN_KEY,
    ROLLOUT_SCORE_KEY,
    ELO_KEY,
    "eval/team/*",
    TRAIN_RETURN_KEY,
    "train/team/*",
    FQE_RETURN_KEY,
    LOGGED_RETURN_KEY,
    "loss/*",
    "holdout/loss/*",
)
EVAL_LENGTH_KEY = "eval/mean_length"
"""Every evaluation logs this metric, even if it has no score."""


def to_printable(text: str) -> str:
    """Replaces control characters and surrogates in `text` with U+FFFD.

    Control characters corrupt XML and terminals, and file names may not be valid Unicode.
    """
    return "".join(
        character if character >= " " and not "\ud800" <= character <= "\udfff" else "\ufffd"
        for character in text
    )


@dataclasses.dataclass(eq=False)
class RunData:
    directory: RunDirectory
    config: OptionValues
    env_signature: str
    code_versions: tuple[str | None, ...]
    """The fingerprints of the environment code that it trained on, in order."""
    hardware: set[str]
    summary: dict[str, float]
    status: str
    """One of finished, reached, training and unfinished."""
    columns: dict[str, NDArray]
    """The axes and the plotted metrics, with NaN where a row has no value."""
    metric_names: list[str]
    """The names of all scalar metrics."""
    notes: list[str]

    @property
    def name(self) -> str:
        return to_printable(str(self.directory))

    @property
    def is_finished(self) -> bool:
        return self.status in ("finished", "reached")

    def get_total(self, axis: str) -> float:
        """Returns the total on `axis`. Metrics of an active or killed run exceed `summary`."""
        return max(self.summary.get(axis, 0), np.nanmax(self.columns[axis], initial=0))

    def get_series(self, metric: str, axis: str = "steps") -> Series | None:
        if metric not in self.columns:
            return None
        x, y = self.columns[axis], self.columns[metric]
        is_finite = np.isfinite(x) & np.isfinite(y)
        return Series(x[is_finite], y[is_finite]) if is_finite.any() else None

    def get_final_value(self, metric: str, max_step: float = math.inf) -> float | None:
        """Returns the last value of `metric` at or before `max_step`, or None."""
        if self.is_finished and self.summary["steps"] <= max_step:
            # The evaluation that triggered the confirmation has selection bias.
            if (
                metric == EVAL_RETURN_KEY
                and self.status == "reached"
                and "best_steps" in self.summary
            ):
                return self.summary.get("best_return")
            if metric == EVAL_RETURN_KEY and "eval_return" in self.summary:
                return self.summary["eval_return"]
            # If the final row is missing, do not substitute an earlier evaluation.
            if self.summary["steps"] not in self.columns["steps"]:
                return None
        series = self.get_series(metric)
        return (
            float(series.y[series.x <= max_step][-1])
            if series and series.x[0] <= max_step
            else None
        )


def _iterate_run_paths(path: Path, depth: int = MAX_SEARCH_DEPTH) -> Iterator[Path]:
    """Yields the run directories at most `depth` levels below `path`, in natural order."""
    try:
        directory = RunDirectory(path)
        # Two of the three files suffice, so that an incomplete run is reported, not ignored.
        if (
            sum(
                file.is_file()
                for file in (directory.record_path, directory.config_path, directory.metrics_path)
            )
            > 1
        ):
            yield path
            return
        subdirectories = [entry for entry in path.iterdir() if entry.is_dir()] if depth else []
    except OSError:
        # `read_run` will report the error.
        yield path
        return
    # Natural sort order: seed-2 precedes seed-10.
    for entry in sorted(
        subdirectories,
        key=lambda entry: re.sub(r"\d+", lambda match: match[0].zfill(20), entry.name),
    ):
        if not entry.name.startswith("."):
            yield from _iterate_run_paths(entry, depth - 1)


def find_runs(paths: Sequence[RunPath]) -> dict[Path, bool]:
    """Maps each distinct run under `paths` to whether it was named explicitly, not by a parent."""
    runs: dict[Path, tuple[Path, bool]] = {}
    for root in (Path(path).expanduser() for path in paths):
        if not root.is_dir():
            reason = "is a file" if root.exists() else "does not exist"
            raise UsageError(f"{root} is not a run directory: it {reason}")
        path = None
        for path in _iterate_run_paths(root):
            runs.setdefault(path.resolve(), (path, path == root))
            if len(runs) > MAX_RUNS:
                raise UsageError(
                    f"report accepts at most {MAX_RUNS:,} runs; pass fewer directories"
                )
        if path is None:
            raise UsageError(
                f"{root} is not a run directory, because it lacks run.json or config.toml, and "
                f"there is none within {MAX_SEARCH_DEPTH} levels below it"
            )
    return dict(runs.values())


def _is_training(directory: RunDirectory) -> bool:
    """Returns whether the run's lock is held. `hold_lock` would create or rewrite the lock file."""
    try:
        with directory.lock_path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _read_summary(directory: RunDirectory) -> dict[str, float]:
    """Returns the numeric and boolean entries of summary.json, or {} if it is corrupt."""
    summary = directory.read_summary()
    if not is_number(summary.get("steps")):
        return {}
    return {
        name: value
        for name, value in summary.items()
        if is_number(value) or isinstance(value, bool)
    }


def _list_code_versions(record: dict[str, Any]) -> tuple[str | None, ...]:
    """Returns the environment fingerprints of the invocations in `record`, without repeats.

    An invocation is omitted if a later one restarted from the same or an earlier step.
    """
    invocations: list[tuple[int, str | None]] = []
    for index, invocation in enumerate(record["sittings"]):
        steps, version = invocation.get("steps", index), invocation.get("environment_fingerprint")
        invocations = [entry for entry in invocations if entry[0] < steps]
        invocations.append((steps, None if version is None else to_printable(str(version))))
    return tuple(version for version, _ in itertools.groupby(entry[1] for entry in invocations))


def _read_provenance(directory: RunDirectory) -> tuple[str, tuple[str | None, ...], set[str]]:
    """Returns the run's environment signature, code versions and hardware descriptions.

    The signature distinguishes environments that have the same name.
    """
    try:
        RunDirectory.open_existing(directory.display_path)
        record = atomic_files.read_json(directory.record_path)
        hardware_records = [invocation["hardware"] for invocation in record["sittings"]]
        descriptions = {
            f"{hardware['cores']} cores of {hardware['processor']}, {hardware['devices'][0]}"
            for hardware in hardware_records
        }
        factory_fingerprint = directory.read_fingerprints().get("factory")
        env_signature = json.dumps([record["spec"], factory_fingerprint], sort_keys=True)
        return env_signature, _list_code_versions(record), descriptions
    except (AttributeError, LookupError, TypeError) as error:
        raise UsageError(f"{directory.record_path} is not a valid run record: {error!r}") from error


def _describe_offline_run(config: OptionValues, dataset_fingerprint: str) -> dict[str, object]:
    """Returns the values by which an offline run is grouped, in place of those in `config`."""
    # Different datasets may have the same path, or none.
    data = config.get("data")
    name = (
        Path(data).name if isinstance(data, str) and not is_object_placeholder(data) else "dataset"
    )
    label = f"{name} #{dataset_fingerprint[:6]}"
    env = label if config.get("env") == NO_ENV else config.get("env")
    return {"steps": config.get("updates"), "data": label, "env": env}


def read_run(path: Path, extra_patterns: Sequence[str]) -> RunData:
    """Reads the run at `path`, with the default metrics and those that match `extra_patterns`."""
    directory, notes = RunDirectory(path), []
    try:
        env_signature, code_versions, hardware = _read_provenance(directory)
        config = read_verified_config(directory)
        if network_fingerprint := directory.read_fingerprints().get("network"):
            if not (
                isinstance(network_fingerprint, list) and all(map(is_number, network_fingerprint))
            ):
                raise UsageError(
                    f"{directory.record_path} is corrupt: fingerprints.network is not a list of "
                    "numbers"
                )
            # Different custom networks may have the same name.
            config["network"] = f"{config.get('network')} #{max(network_fingerprint, key=abs):.3g}"
        if dataset_fingerprint := directory.read_fingerprints().get("dataset"):
            config |= _describe_offline_run(config, str(dataset_fingerprint))
        # Read the summary first, so that the rows of an active run are at least as recent.
        summary = _read_summary(directory)
        rows = MetricsReader(directory.metrics_path)
        columns, metrics = read_columns(rows, [*PLOTTED_METRICS, EVAL_LENGTH_KEY, *extra_patterns])
    except OSError as error:
        raise UsageError(f"could not read {directory}: {error}") from error
    for name, expected_type in (("algorithm", str), ("env", str), ("seed", int), ("steps", int)):
        if not isinstance(config.get(name), expected_type) or (
            name == "steps" and not is_number(config[name])
        ):
            raise UsageError(f"{directory.config_path} is corrupt: {name} is missing or invalid")

    status = "reached" if summary.get("reached") else "finished"
    if not summary.get("finished"):
        status = "training" if _is_training(directory) else "unfinished"
    if status != "training":
        if not summary:
            notes.append("summary.json is missing or corrupt, so the run counts as unfinished")
        if rows.invalid_line_count:
            notes.append(
                f"invalid lines of metrics.jsonl were skipped: {rows.invalid_line_count:,}"
            )
    last_step = int(columns["steps"].max(initial=0))
    if summary.get("finished") and last_step < summary["steps"]:
        notes.append(f"metrics.jsonl is truncated at step {last_step:,} of {summary['steps']:,}")

    evaluation_indices = np.flatnonzero(np.isfinite(columns.get(EVAL_LENGTH_KEY, [])))
    has_score = (
        EVAL_RETURN_KEY in columns
        and np.isfinite(columns[EVAL_RETURN_KEY][evaluation_indices[-1:]]).all()
    )
    if config.get("competitive") or (len(evaluation_indices) and not has_score):
        # Agents may be detected as competitive only after an evaluation has logged a mean return.
        columns = {
            name: column
            for name, column in columns.items()
            if name not in (EVAL_RETURN_KEY, TRAIN_RETURN_KEY)
        }
    elif has_score:
        columns = {
            name: column
            for name, column in columns.items()
            if "/team/" not in name or matches_any_pattern(name, extra_patterns)
        }
    return RunData(
        directory,
        config,
        env_signature,
        code_versions,
        hardware,
        summary,
        status,
        columns,
        metrics,
        notes,
    )
