"""Converts the contents of a file from format 1 to format 2, in memory. No file is rewritten.

A stored policy selects the same actions after its migration, and a run continues from its state.
"""

from collections.abc import Mapping
from typing import Any

from jaxtyping import PyTree

from plywise.core.agent import Agent, AgentState
from plywise.core.pytree import Arrays, PackedLayout
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.core.types import OptionValues
from plywise.storage import schema
from plywise.storage.migrations import run_state
from plywise.storage.migrations.pytrees import PytreeConverter

COUNTER_NAMES = {"rounds": "iterations", "recorded": "dataset_steps"}


def migrate_arrays(
    arrays: Arrays,
    metadata: Mapping[str, object],
    options: OptionValues,
    spec: Spec,
    templates: Mapping[str, PyTree],
) -> Arrays:
    """Returns, in the current format, at least the `arrays` under the prefixes in `templates`.

    `metadata` is the file's own, and `options` and `spec` are those that it was written with.
    `templates` has the structure and shapes of the pytree under each prefix.
    """
    if metadata["format"] == schema.FORMAT_VERSION:
        return arrays
    converter = PytreeConverter(arrays, options, spec, templates)
    return {
        prefix + name: array
        for prefix, template in templates.items()
        for name, array in converter.convert_node(prefix, template).items()
    }


def migrate_checkpoint(
    arrays: Arrays,
    metadata: dict[str, Any],
    options: OptionValues,
    spec: Spec,
    *,
    agent: Agent,
    agent_shapes: AgentState,
    trajectory_spec: Transition,
    replay_layout: PackedLayout | None,
    metric_layout: PackedLayout,
) -> tuple[Arrays, dict[str, Any]]:
    """Returns all arrays and the metadata of a checkpoint in the current format."""
    if metadata["format"] == schema.FORMAT_VERSION:
        return arrays, metadata
    templates = run_state.make_templates(arrays, agent, agent_shapes, trajectory_spec)
    templates |= {"replay/layout": replay_layout, "sums/layout": metric_layout}
    converted_arrays = migrate_arrays(arrays, metadata, options, spec, templates)
    # A pytree that is a single array has the name of its prefix.
    prefixes = tuple(f"{prefix}/" for prefix in templates)
    converted_arrays |= {
        name: x for name, x in arrays.items() if not f"{name}/".startswith(prefixes)
    }
    counters = {COUNTER_NAMES.get(key, key): x for key, x in metadata["counters"].items()}
    return run_state.convert_arrays(converted_arrays), metadata | {"counters": counters}
