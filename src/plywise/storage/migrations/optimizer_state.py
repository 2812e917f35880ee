"""Converts the state of a custom Optax transformation, which is structured like the parameters.

In format 1 the parameters were nested tuples, lists and dictionaries. Now they are one dictionary
of named arrays. Both have the same values in the same order, though not always the same shapes.
"""

import logging
import math
import re
from collections.abc import Mapping

import numpy as np
from jaxtyping import PyTree

from plywise.core.pytree import Arrays, flatten_with_paths, select_by_prefix

FIELD_ORDER = [
    "log_deviation",
    "trunk",
    "heads",
    "encoders",
    "decoders",
    "representation",
    "prediction",
    "dynamics",
    "decoder",
    "projector",
    "predictor",
    "queries",
    "prior",
    "posterior",
    "actor",
    "actor_query",
    "reward",
    "value",
    "from_input",
    "from_state",
    "weight",
    "bias",
    "gain",
]
"""An order that agrees with that of the fields in every named tuple of format 1 parameters."""
DICTIONARY_PATHS = (
    r"(trunk/(?:en|de)coders)/(.+)/(\d+/(?:weight|bias).*)",
    r"(0)/(.*(?:convolution|dense)_\d+)/(.+)",
)
"""The paths before, of and after a dictionary key, in MERLIN and in pi-IW. Keys may contain "/"."""

logger = logging.getLogger("plywise")


def _get_sort_key(path: str) -> list[tuple[int, str]]:
    """Returns a key that sorts the paths of format 1 parameters in the order of their pytree."""
    for pattern in DICTIONARY_PATHS:
        if match := re.fullmatch(pattern, path):
            return [*_get_sort_key(match[1]), (0, match[2]), *_get_sort_key(match[3])]
    return [
        (FIELD_ORDER.index(x), "") if x in FIELD_ORDER else (int(x), "") if x.isdigit() else (0, x)
        for x in path.split("/")
    ]


def convert_parameter_tree(path: str, arrays: Arrays, templates: Mapping[str, PyTree]) -> Arrays:
    """Returns the `arrays` under `path`, keyed by the suffixes of their format 2 names.

    `templates` has the transformation's state for each parameter array, in the vector's order.
    """
    if not (stored_arrays := select_by_prefix(f"{path}/", arrays)):
        return {}
    values = np.concatenate(
        [stored_arrays[name].ravel() for name in sorted(stored_arrays, key=_get_sort_key)]
    )
    leaves = {
        leaf_name: leaf
        for name, template in templates.items()
        for leaf_name, leaf in flatten_with_paths(f"/{name}", template).items()
    }
    offsets = np.cumsum([0, *(math.prod(leaf.shape) for leaf in leaves.values())])
    if offsets[-1] != len(values):
        # Format 1 passed a custom network as one array, whose per-array state cannot be divided.
        logger.warning(
            "the optimiser state %s has %d values, but the optimiser now has %d; reset it to 0",
            path,
            len(values),
            offsets[-1],
        )
        values = np.zeros(offsets[-1], values.dtype)
    parts = zip(leaves.items(), np.split(values, offsets[1:]), strict=False)
    return {name: part.reshape(leaf.shape) for (name, leaf), part in parts}
