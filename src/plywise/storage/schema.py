"""The format of stored files: its version, the names of arrays, and the keys of metadata.

Checkpoints, policy files and saved models are safetensors files. An array's name is a prefix from
this module, followed by the slash-separated path of a pytree leaf: field names, dictionary keys and
sequence indices. `core.pytree` implements this rule, with two special nodes:

- A `FlatParameters` is stored as its named arrays, and loading joins them by name.
- A `PackedLayout` is stored as the column range of each field, and loading verifies the ranges.

A change to a stored name, or to the meaning of an array, needs a new `FORMAT_VERSION` and a step in
`storage.migrations`. Each file states its own format, so a directory may contain several.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from plywise.core.errors import UsageError

FORMAT_VERSION = 2

# The keys of a safetensors header. The metadata is JSON, and includes "format".
METADATA_KEY, CHECKSUM_KEY, METADATA_CHECKSUM_KEY = "facts", "crc32", "facts_crc32"

# The keys of run.json, besides "format", "spec" and "fingerprints".
INVOCATIONS_KEY, INPUT_DESCRIPTIONS_KEY = "sittings", "readings"

# The prefix of all arrays in a policy file, and in a saved `Model`.
POLICY, MODEL = "policy", "model"

# The prefixes in a checkpoint. The replay buffer and the collectors write their own.
AGENT, REPLAY, COLLECTOR, METRIC_SUMS = "agent", "replay", "collector", "metric_sums"
EPISODES, AGENT_RETURNS, OPPONENTS, SELECTION = (
    "episodes",
    "agent_returns",
    "opponents",
    "selection",
)

SELECTION_ROLES = "incumbent", "best"
POLICY_PREFIXES = {"latest": f"{AGENT}/policy", "best": f"{SELECTION}/best"}
"""The prefix in a checkpoint of the arrays of each policy file."""

# The stored attributes of `EpisodeTracker`, `AgentReturnTracker`, `Counters` and a study's `Trial`.
EPISODE_ARRAYS = (
    "by_worker",
    "running_return",
    "running_length",
    "first_player",
    "cumulative",
    "unreported",
    "in_replay",
    "replay_records",
    "by_version",
    "info",
)
AGENT_RETURN_ARRAYS = "running", "totals", "episode_count", "reward_flags"
COUNTER_KEYS = (
    "steps",
    "previous_steps",
    "iterations",
    "updates",
    "dataset_steps",
    "seconds",
    "compile_seconds",
    "eval_seconds",
    "eval_steps",
    "eval_return",
    "confirmed_until",
    "confirmation_attempts",
    "lowest_return",
    "training_return",
    "masked",
    "workers",
    "restarts",
    "row_steps",
    "row_updates",
    "row_seconds",
)
TRIAL_KEYS = "number", "options", "point", "state", "score", "stages", "error"


class CheckpointMetadata(TypedDict):
    """The metadata of a checkpoint, from which all other files of a run can be written again."""

    counters: dict[str, object]
    config: str
    """The text of config.toml."""
    record: dict[str, object]
    """The contents of run.json."""
    summary: Mapping[str, object]
    policies: dict[str, dict[str, object]]
    """The metadata of each policy file."""
    selection: dict[str, object]
    lane: tuple[int, int]
    """The index of this seed in its compiled batch of seeds, and the size of that batch."""
    metrics: str | None
    """The rows of metrics.jsonl, compressed."""


def check_format(record: Mapping[str, object], path: Path) -> None:
    """Raises `UsageError` unless this release reads the file at `path`, which contains `record`."""
    if (version := record.get("format")) not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"{path} has format {version}, but this plywise release reads formats 1 to "
            f"{FORMAT_VERSION}; upgrade plywise"
        )
    if version == 1 and "revision" in record:
        raise UsageError(
            f"{path} has revision {record['revision']} of format 1, which only an unreleased "
            "version of plywise wrote; open it with that version, or train again"
        )
