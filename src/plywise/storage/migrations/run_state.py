"""Converts the replay buffer, collector state and statistics of a format 1 checkpoint."""

import re

import jax
import numpy as np
from jaxtyping import PyTree

from plywise.core.agent import Agent, AgentState
from plywise.core.pytree import Arrays, PackedLayout
from plywise.core.timestep import UNKNOWN_CHECKSUM, Transition

COLLECTOR = r"collector(?:/workers/\d+/collector)?"
"""The prefix of the local collector, or of that of a cluster worker."""
RENAMES = {
    r"sums$": "metric_sums/packed",
    r"sums/": "metric_sums/",
    r"replay/facts$": "replay/packed_fields",
    r"replay/priorities/largest$": "replay/priorities/max_priority",
    r"rivals/ratings$": "opponents/ratings",
    r"rivals/": "opponents/policies/",
    r"episodes/ever$": "episodes/cumulative",
    r"episodes/ledger$": "episodes/replay_records",
    r"episodes/first_mover$": "episodes/first_player",
    r"episodes/standings/games$": "agent_returns/episode_count",
    r"episodes/standings/signs$": "agent_returns/reward_flags",
    r"episodes/standings/": "agent_returns/",
    r"collector/ahead/0$": "collector/prefetched/packed",
    r"collector/ahead/1": "collector/prefetched/carry",
    r"collector/ahead/2": "collector/prefetched/layout",
    r"collector/moves/": "collector/trajectories/",
    r"collector/steps$": "collector/step_counts",
    r"collector/orders$": "collector/requests",
    rf"({COLLECTOR})/digest$": r"\1/checksum",
    rf"({COLLECTOR}/\d+/tree)/counted$": r"\1/expanded_features",
    rf"({COLLECTOR}/\d+/tree)/counts$": r"\1/expansion_counts",
}
"""Name prefix patterns and their replacements. No pattern matches a user-defined name."""


def make_templates(
    arrays: Arrays, agent: Agent, agent_shapes: AgentState, trajectory_spec: Transition
) -> dict[str, PyTree]:
    """Returns the template of each pytree in the checkpoint `arrays`, by its format 1 prefix."""
    carry = jax.eval_shape(lambda: agent.init_carry(trajectory_spec.reward.shape[1]))
    patterns = {
        r"agent": agent_shapes,
        r"rivals/\d+|collector/weights/\d+": agent_shapes.policy,
        rf"{COLLECTOR}/carry|collector/ahead/1": carry,
        r"collector/moves": trajectory_spec,
    }
    templates = {
        match[0]: template
        for pattern, template in patterns.items()
        for name in arrays
        if (match := re.match(pattern, name))
    }
    if "collector/ahead/0" in arrays:
        fields = {"action": trajectory_spec.action, "extras": trajectory_spec.extras}
        templates["collector/ahead/2"] = PackedLayout(fields, batch_ndim=2)
    return templates


def convert_arrays(arrays: Arrays) -> Arrays:
    """Returns `arrays` with the prefixes of format 2, and with the collectors' new arrays."""
    converted_arrays = {}
    for name, array in arrays.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(f"^{pattern}", replacement, name)
        converted_arrays[name] = array
    for name, lengths in arrays.items():
        if match := re.fullmatch(rf"({COLLECTOR})/length", name):
            # Format 1 recorded the actions of every episode in progress. Its checksums covered
            # rewards before they were rounded to float32, and cannot be converted.
            converted_arrays[f"{match[1]}/action_count"] = lengths
            converted_arrays[f"{match[1]}/checksum"] = np.full_like(lengths, UNKNOWN_CHECKSUM)
    if "collector/counts" in converted_arrays:
        counts = map(np.array, converted_arrays.pop("collector/counts"))
        converted_arrays["collector/version"], converted_arrays["collector/staleness"] = counts
    return converted_arrays
