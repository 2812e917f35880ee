"""Prepares the arguments of an environment's factory."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any

import numpy as np

MAX_COPIED_ARRAY_BYTES = 2**20
"""A larger array is shared, as it is probably a dataset and would be held once per instance."""


def find_num_envs_parameter(factory: Callable[..., object]) -> inspect.Parameter | None:
    """Returns the parameter `num_envs` of `factory`, if a keyword argument can set it."""
    try:
        signature = inspect.signature(factory, annotation_format=Format.FORWARDREF)
    except TypeError, ValueError:
        return None
    parameter = signature.parameters.get("num_envs")
    return parameter if parameter and parameter.kind is not parameter.POSITIONAL_ONLY else None


def copy_containers(value: Any, copies: dict[int, object] | None = None) -> Any:
    """Copies built-in containers and small arrays at any depth. Other objects keep their identity.

    `copies` maps the id of each original to its copy, which preserves aliases and cycles.
    """
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is tuple:
        return tuple(copy_containers(item, copies) for item in value)
    if type(value) in (list, dict):
        result = copies[id(value)] = value.copy()
        for key, item in value.items() if type(value) is dict else enumerate(value):
            result[key] = copy_containers(item, copies)
    elif type(value) is set:
        copies[id(value)] = value.copy()
    elif type(value) is np.ndarray and value.flags.writeable:
        copies[id(value)] = value.copy("K") if value.nbytes <= MAX_COPIED_ARRAY_BYTES else value
    return copies.get(id(value), value)
