"""Checks the files of a run directory against its checkpoint, from which they are derived."""

import contextlib
import tomllib
from typing import Any

from plywise.config.run_config import fill_defaults, read_config
from plywise.config.run_options import get_mutable_options
from plywise.core.errors import UsageError
from plywise.core.types import OptionValues
from plywise.envs.registry import is_same_env_source
from plywise.storage import atomic_files
from plywise.storage.metrics_file import has_checkpoint_rows
from plywise.storage.policy_file import read_policy_file
from plywise.storage.run_directory import RunDirectory


def read_verified_config(run_directory: RunDirectory) -> dict[str, Any]:
    """Returns the run's options. Raises `UsageError` if config.toml contradicts the checkpoint.

    The options of `get_mutable_options` come from config.toml, which a resumed run writes before
    its next checkpoint. If that file is missing, all options come from the checkpoint.
    """
    checkpoint_toml = run_directory.read_checkpoint_metadata().get("config")
    if checkpoint_toml is None:
        config = fill_defaults(read_config(run_directory.config_path))
        checkpoint_config = config | _read_policy_options(run_directory)
        fix = "restore those values"
    else:
        checkpoint_config = fill_defaults(tomllib.loads(checkpoint_toml))
        fix = (
            f"delete {run_directory.config_path.name}, and resuming writes it again from the "
            "checkpoint"
        )
        try:
            config = (
                fill_defaults(read_config(run_directory.config_path))
                if run_directory.config_path.exists()
                else checkpoint_config
            )
        except UsageError as error:
            raise UsageError(f"{error}; {fix}") from error
    is_same_env = is_same_env_source(str(checkpoint_config.get("env")), str(config.get("env")))
    differences = [
        f"{name} is {_format_value(config, name)} "
        f"instead of {_format_value(checkpoint_config, name)}"
        for name in checkpoint_config | config
        if config.get(name) != checkpoint_config.get(name)
        and name not in get_mutable_options(checkpoint_config)
        and not (name == "env" and is_same_env)
    ]
    if differences:
        raise UsageError(
            f"{run_directory.config_path} differs from the options that the run was trained with: "
            f"{', '.join(differences)}; {fix}"
        )
    return config


def _format_value(config: OptionValues, name: str) -> str:
    return repr(config[name]) if name in config else "absent"


def _read_policy_options(run_directory: RunDirectory) -> dict[str, object]:
    """Returns the algorithm options in a policy file, because format 1 checkpoints have none."""
    for policy_name in ("latest", "best"):
        with contextlib.suppress(atomic_files.CorruptFileError):
            options = atomic_files.read_metadata(run_directory.get_policy_path(policy_name))[
                "options"
            ]
            return {name: x for name, x in options.items() if not isinstance(x, dict)}
    return {}


def read_progress(run_directory: RunDirectory) -> dict[str, Any]:
    """Returns the run summary as of the newest checkpoint with a valid header."""
    metadata = run_directory.read_checkpoint_metadata()
    if "summary" in metadata:
        return metadata["summary"]
    summary = run_directory.read_summary()
    steps = metadata["counters"]["steps"] if metadata else summary.get("steps", 0)
    return summary if summary.get("steps") == steps else {"steps": steps}


def has_all_files(run_directory: RunDirectory) -> bool:
    """Returns whether the newest checkpoint is valid and all derived files are up to date."""
    checkpoint_paths = run_directory.list_checkpoints()
    existing_policies = (
        ["latest", "best"] if run_directory.get_policy_path("best").exists() else ["latest"]
    )
    try:
        # The user may delete the checkpoints of a finished run.
        metadata = atomic_files.read_arrays(checkpoint_paths[0])[1] if checkpoint_paths else {}
        for policy_name in metadata.get("policies", existing_policies):
            read_policy_file(run_directory, policy_name, metadata)
    except atomic_files.CorruptFileError:
        return False
    summary = run_directory.read_summary()
    return (
        summary == metadata.get("summary", summary)
        and run_directory.config_path.exists()
        and run_directory.record_path.exists()
        and has_checkpoint_rows(run_directory.metrics_path, metadata.get("metrics"))
    )
