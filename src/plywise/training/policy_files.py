"""Writes and restores the policy files and exports of a run, which derive from its checkpoint."""

import logging
from statistics import fmean
from typing import Any

from plywise.core.errors import RunError
from plywise.core.pytree import Arrays, flatten_to_arrays, unflatten_from_arrays
from plywise.inference.policy import describe_policy
from plywise.storage import atomic_files, schema
from plywise.storage.migrations import migrate_arrays
from plywise.storage.policy_file import read_policy_file
from plywise.training.policy_selection import Candidate, Selection, deserialise_selection
from plywise.training.run_state import RunState

logger = logging.getLogger("plywise")


def describe_policies(state: RunState) -> dict[str, dict[str, object]]:
    """Returns the metadata of each policy file."""
    shared_metadata = describe_policy(state.config.algorithm, state.components.spec)
    shared_metadata["network"] = state.components.fingerprints["network"]
    policies = {"latest": shared_metadata | state.describe_latest()}
    if best_candidate := state.selection.best:
        policies["best"] = (
            shared_metadata
            | best_candidate.metadata
            | {"eval_return": fmean(best_candidate.returns)}
        )
        policies["best"]["selected_steps"] = state.counters.eval_steps or 0
    return policies


def write_policy(state: RunState, policy_name: str) -> None:
    """Writes the policy file `policy_name`, or deletes it if there is no such policy."""
    path, best_candidate = state.run_directory.get_policy_path(policy_name), state.selection.best
    if policy_name == "latest" or best_candidate:
        weights = (
            best_candidate.weights if best_candidate and policy_name == "best" else state.policy
        )
        atomic_files.write_arrays(
            path, flatten_to_arrays(schema.POLICY, weights), describe_policies(state)[policy_name]
        )
    else:
        path.unlink(missing_ok=True)


def export_policy(state: RunState, *, is_required: bool) -> None:
    """Exports the current policy. A failure is only logged, unless `is_required`."""
    counters, exporter = state.counters, state.components.exporter
    assert exporter
    path = state.run_directory.export_directory / f"{counters.updates:012d}.{exporter.format}"
    weights = state.copy_policy().weights
    try:
        exporter.write_files(weights, counters.steps, counters.updates, counters.masked, path)
    except RunError as error:
        if is_required:
            raise
        # The checkpoint is complete, so a failed intermediate export does not abort the run.
        logger.warning("version %d was not exported: %s", counters.updates, error)


def restore_selection(state: RunState, arrays: Arrays, metadata: dict[str, Any]) -> None:
    """Restores the policy selection, and rewrites corrupt or outdated policy files."""
    counters, run_directory = state.counters, state.run_directory
    env_factory = state.components.env_factory
    if "selection" in metadata:
        state.selection = deserialise_selection(arrays, metadata["selection"], state.policy)
    elif (summary := run_directory.read_summary()).get("reached"):
        counters.confirmed_until = summary.get("until")
    has_best = counters.eval_steps is not None or run_directory.get_policy_path("best").exists()
    for policy_name in ("latest", "best") if has_best else ("latest",):
        try:
            stored_policy = read_policy_file(run_directory, policy_name, metadata)
        except atomic_files.CorruptFileError as error:
            is_unrecoverable = policy_name == "best" and not state.selection.best
            consequence = (
                "no checkpoint contains it"
                if is_unrecoverable
                else "restored it from the checkpoint"
            )
            logger.warning("%s; %s", error, consequence)
            write_policy(state, policy_name)
            continue
        # Format 1 stores the best policy only in its file. Also, without a simulator,
        # resuming cannot reproduce a best policy that is newer than the checkpoint.
        is_irreproducible = (
            stored_policy[1]["steps"] > counters.steps
            and env_factory is not None
            and not env_factory.is_simulator
        )
        if policy_name == "best" and (is_irreproducible or "selection" not in metadata):
            _load_best_policy(state, *stored_policy)
    stored_fingerprint = metadata.get("record", {}).get("fingerprints", {}).get("environment")
    has_env_code_changed = (
        stored_fingerprint and stored_fingerprint != state.components.fingerprints["environment"]
    )
    # A finished run that only rewrites its files will not be evaluated again.
    if has_env_code_changed and not (
        state.is_training_complete and counters.row_steps == counters.steps
    ):
        logger.warning(
            "the environment's code has changed since step %d: earlier scores are discarded, "
            "but the weights and the replay buffer are kept",
            counters.steps,
        )
        state.clear_scores()
        write_policy(state, "best")


def _load_best_policy(state: RunState, arrays: Arrays, metadata: dict[str, Any]) -> None:
    arrays = migrate_arrays(
        arrays,
        metadata,
        state.config.to_record(),
        state.components.spec,
        {schema.POLICY: state.policy},
    )
    weights = unflatten_from_arrays(schema.POLICY, arrays, state.policy)
    candidate_metadata = {name: metadata[name] for name in state.describe_latest()}
    best_candidate = Candidate(weights, candidate_metadata, [metadata["eval_return"]])
    state.selection = Selection(best_candidate, best_candidate)
