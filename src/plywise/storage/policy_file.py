"""Reads a run's policy from its file or, if that is corrupt or outdated, from the checkpoint."""

import logging
from typing import Any

from plywise.core.errors import UsageError
from plywise.core.pytree import Arrays, select_by_prefix
from plywise.storage import atomic_files, schema
from plywise.storage.run_directory import RunDirectory

logger = logging.getLogger("plywise")


def read_policy(run_directory: RunDirectory, *, latest: bool) -> tuple[Arrays, dict[str, Any]]:
    """Returns the arrays and metadata of the best or the latest policy. Changes no file.

    A run that was never evaluated has only a latest policy, which is then its best.
    """
    checkpoint_metadata = run_directory.read_checkpoint_metadata()
    has_best = (
        "best" in checkpoint_metadata.get("policies", {})
        or run_directory.get_policy_path("best").exists()
    )
    policy_name = "best" if has_best and not latest else "latest"
    if not (checkpoint_metadata or run_directory.get_policy_path(policy_name).exists()):
        raise UsageError(f"{run_directory} has not saved a policy yet")
    try:
        return read_policy_file(run_directory, policy_name, checkpoint_metadata)
    except atomic_files.CorruptFileError as error:
        if policy_name not in checkpoint_metadata.get("policies", {}):
            raise
        # An older checkpoint may contain a different policy, so only the newest is used.
        arrays, metadata = atomic_files.read_arrays(run_directory.list_checkpoints()[0])
        logger.warning("%s; using its copy in the checkpoint, until a resume rewrites it", error)
    weights = select_by_prefix(schema.POLICY_PREFIXES[policy_name], arrays)
    policy_metadata = {"format": metadata["format"]} | metadata["policies"][policy_name]
    return {schema.POLICY + name: x for name, x in weights.items()}, policy_metadata


def read_policy_file(
    run_directory: RunDirectory, policy_name: str, checkpoint_metadata: dict[str, Any]
) -> tuple[Arrays, dict[str, Any]]:
    """Returns the arrays and metadata in the policy file `policy_name` ("latest" or "best").

    Raises `CorruptFileError` if the file is corrupt, missing or older than the checkpoint.
    """
    arrays, metadata = atomic_files.read_arrays(path := run_directory.get_policy_path(policy_name))
    expected_metadata = checkpoint_metadata.get("policies", {}).get(policy_name)
    if policy_name == "latest":
        expected_metadata = checkpoint_metadata.get("counters")
    if expected_metadata and _get_write_step(metadata) < _get_write_step(expected_metadata):
        raise atomic_files.CorruptFileError(
            f"{path} was written at step {_get_write_step(metadata):,}, before the checkpoint of "
            f"step {checkpoint_metadata['counters']['steps']:,}"
        )
    return arrays, metadata


def _get_write_step(metadata: dict[str, Any]) -> int:
    return metadata.get("selected_steps", metadata["steps"])
