"""Reads a consistent version of a run's policy while training may be replacing the file."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from plywise.config.run_config import fill_algorithm_defaults
from plywise.core import pytree
from plywise.core.errors import UsageError
from plywise.core.finite_checks import is_all_finite
from plywise.inference.policy import Policy
from plywise.inference.stateless_policy import get_shapes
from plywise.storage import atomic_files, schema
from plywise.storage.migrations import migrate_arrays
from plywise.storage.policy_file import read_policy
from plywise.storage.run_directory import RunDirectory


class PolicySnapshot(NamedTuple):
    weights: PyTree
    steps: int
    version: int
    masked_actions: tuple[int, ...]
    architecture: dict[str, object]
    """The algorithm, spec and options, which all versions of one policy share."""


def read_run_snapshot(
    run_directory: RunDirectory, policy: Policy, *, latest: bool
) -> PolicySnapshot:
    """Reads the same weights as `load`: those of the checkpoint if the policy file is corrupt."""
    return _make_snapshot(*read_policy(run_directory, latest=latest), policy, str(run_directory))


def read_snapshot(path: Path, policy: Policy) -> PolicySnapshot:
    """Reads the weights in `path`, which must have the shapes of those of `policy`."""
    # Read a copy: the file is memory-mapped, so truncation by another process would crash this one.
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, path.name)
        try:
            arrays, metadata = atomic_files.read_arrays(shutil.copyfile(path, copy_path))
        except (OSError, UsageError) as error:
            raise atomic_files.CorruptFileError(
                str(error).replace(str(copy_path), str(path))
            ) from error
    return _make_snapshot(arrays, metadata, policy, str(path))


def _make_snapshot(
    arrays: pytree.Arrays, metadata: dict[str, Any], policy: Policy, source: str
) -> PolicySnapshot:
    options, shapes = policy.agent.options, get_shapes(policy.weights)
    arrays = migrate_arrays(
        arrays, metadata, options.to_dict(), policy.spec, {schema.POLICY: shapes}
    )
    weights = pytree.unflatten_from_arrays(schema.POLICY, arrays, shapes)
    if not all(map(is_all_finite, jax.tree.leaves(weights))):
        raise atomic_files.CorruptFileError(f"{source} contains non-finite weights")
    architecture = {name: metadata[name] for name in ("algorithm", "spec")}
    # Resuming adds the options introduced since the run began, which is not an architecture change.
    architecture["options"] = fill_algorithm_defaults(metadata["options"], type(options))
    counters = metadata["steps"], metadata["version"]
    return PolicySnapshot(
        jax.device_put(weights), *counters, tuple(metadata["masked"]), architecture
    )
