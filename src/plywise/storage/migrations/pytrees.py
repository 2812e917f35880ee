"""Converts the format 1 arrays of a pytree, by traversing the current template of that pytree.

Every rule is keyed by one of plywise's own classes. So it also applies within the state of a custom
algorithm that wraps a built-in one, and never to a user's class with the same field names.
"""

from collections.abc import Mapping

import jax
from jaxtyping import PyTree

from plywise.core.flat_parameters import FlatParameters
from plywise.core.pytree import (
    Arrays,
    PackedLayout,
    flatten_to_arrays,
    flatten_with_paths,
    select_by_prefix,
)
from plywise.core.spec import Spec
from plywise.core.types import OptionValues
from plywise.storage.migrations.new_fields import FIELD_INITIALISERS, StoredNode
from plywise.storage.migrations.optimizer_state import convert_parameter_tree

FORMAT_1_FIELDS = {
    "CuriosityLearnerState": {"inner": "0", "curiosity": "1"},
    "DataStatistics": {
        "max_magnitudes": "largest",
        "min_reward": "worst_reward",
        "has_terminated": "termination",
    },
    "EncoderStatistics": {"vector": "numbers", "images": "pictures"},
    "GroupActorState": {"behaviour_weights": "collecting"},
    "LagrangeMultiplier": {"log_value": "logarithm"},
    "LatentPrior": {"mean": "expected", "is_missing": "missing"},
    "ModelBasedCarry": {"is_first": "0", "actor": "1"},
    "ModelBasedLearnerState": {
        "real_storage": "real",
        "inner": "inner/0",
        "model_storage": "inner/1",
        "origin_step": "origin",
    },
    "ModelState": {"components": "learned", "data_statistics": "seen"},
    "Normaliser": {"sample_count": "seen"},
    "OffPolicyCarry": {"recurrent": "0", "noise": "1"},
    "OnPolicyActorState": {"networks": "towers"},
    "PolicyExtras": {
        "continuous_actions": "numbers",
        "carries": "before",
        "next_critic_carry": "after",
    },
    "RPCLearnerState": {"inner": "0", "multiplier": "1"},
    "SearchResult": {"is_random_action": "by_chance"},
    "TemperatureState": {"log_value": "logarithm"},
    "WidthActorState": {"reward_scale": "unit"},
}
"""The format 1 name of each renamed field, by class name."""


class PytreeConverter:
    """Converts `arrays`, which were stored with `options` and `spec`, for the `templates`."""

    def __init__(
        self, arrays: Arrays, options: OptionValues, spec: Spec, templates: Mapping[str, PyTree]
    ):
        self._arrays, self._options, self._spec = arrays, options, spec
        self._latest_nodes: dict[str, Arrays] = {}
        nodes = flatten_with_paths("", list(templates.values())).values()
        self._parameter_names = [
            [name for name, _ in node.shapes] for node in nodes if isinstance(node, FlatParameters)
        ]

    def convert_node(self, path: str, template: PyTree) -> Arrays:
        """Returns the arrays stored under `path`, keyed by the suffixes of their format 2 names.

        An array that is missing or has an incompatible shape is omitted, so loading reports it.
        """
        if isinstance(template, PackedLayout):
            # Format 1 stored no layouts. Its columns are in the order of the current ones.
            return flatten_to_arrays("", template)
        if isinstance(template, FlatParameters):
            # Likewise, a format 1 vector has its arrays in the order of `template.shapes`.
            vector = self._arrays.get(path)
            if vector is None or vector.shape != template.vector.shape:
                return {}
            return flatten_to_arrays("", template.replace_vector(vector))  # type: ignore[arg-type]
        children = jax.tree.leaves_with_path(template, lambda node: node is not template)
        if children and not children[0][0]:
            return {"": self._arrays[path]} if path in self._arrays else {}
        for names in self._parameter_names if isinstance(template, dict) else ():
            if template.keys() == set(names):
                return convert_parameter_tree(path, self._arrays, {x: template[x] for x in names})
        is_builtin = type(template).__module__.startswith("plywise.")
        class_name = type(template).__name__ if is_builtin else ""
        converted_arrays: Arrays = {}
        for key_path, child in children:
            field = jax.tree_util.keystr(key_path, simple=True)
            child_path = f"{path}/{FORMAT_1_FIELDS.get(class_name, {}).get(field, field)}"
            converted_arrays |= {
                f"/{field}{name}": x for name, x in self.convert_node(child_path, child).items()
            }
        self._latest_nodes[class_name] = converted_arrays
        # An on-policy learner state can be empty in format 1, as with SGD.
        can_initialise = converted_arrays or class_name == "OnPolicyLearnerState"
        if can_initialise and (initialise_fields := FIELD_INITIALISERS.get(class_name)):
            stored_arrays = select_by_prefix(path, self._arrays)
            node = StoredNode(
                converted_arrays, stored_arrays, self._latest_nodes, self._options, self._spec
            )
            return converted_arrays | initialise_fields(node)
        return converted_arrays
