"""Fast deep copies of an environment's Python objects, which a planner needs at every step."""

import copy
import copyreg
import functools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

SHARED_TYPES = (gymnasium.Space, EnvSpec, np.random.Generator, np.random.RandomState, random.Random)
"""The types that clones share.

A copied generator would let a planner predict every random draw, whereas a shared one makes
stochasticity detectable.
"""
IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str, np.int64, np.float32, np.float64})
PICKLE_METHOD_NAMES = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__")
CUSTOM_COPY_METHOD_NAMES = ("__deepcopy__", "__setstate__")


class ObjectSnapshot[Value](NamedTuple):
    """A deep copy, `value`, and the objects that all its clones share, keyed by id."""

    value: Value
    shared_objects: dict[int, object]

    @classmethod
    def from_object(
        cls,
        value: Value,
        owners: Sequence[object],
        extra_shared_objects: dict[int, object] | None = None,
    ) -> ObjectSnapshot[Value]:
        """Returns a snapshot of `value`.

        Clones share `extra_shared_objects`, the pygame attributes of `owners`, and every instance
        of `SHARED_TYPES`. These may be nested at any depth, so a preliminary deep copy finds them.
        """
        shared_objects = {
            id(item): item
            for owner in owners
            for item in vars(owner).values()
            # Rendering objects may be large, or impossible to copy.
            if isinstance(item, SHARED_TYPES) or type(item).__module__.startswith("pygame")
        }
        shared_objects |= extra_shared_objects or {}
        memo: dict[int, Any] = dict(shared_objects)
        copy.deepcopy(value, memo)
        # The memo keeps every object that was copied alive, in a list under its own id.
        shared_objects |= {
            id(item): item for item in memo.get(id(memo), ()) if isinstance(item, SHARED_TYPES)
        }
        return cls(value, shared_objects).clone_value()

    def clone_value(self) -> ObjectSnapshot[Value]:
        return ObjectSnapshot(deep_copy(self.value, dict(self.shared_objects)), self.shared_objects)


def deep_copy(value: Any, memo: dict[int, object]) -> Any:
    """A faster `copy.deepcopy`, which takes several times as long as a small environment's step.

    Common containers are shallow-copied, and only their mutable items are copied recursively.
    """
    if id(value) in memo:
        return memo[id(value)]
    value_type: type = type(value)
    if value_type is list or (value_type is dict and IMMUTABLE_TYPES.issuperset(map(type, value))):
        result = memo[id(value)] = value.copy()
        for key, item in enumerate(value) if value_type is list else value.items():
            if type(item) not in IMMUTABLE_TYPES:
                result[key] = deep_copy(item, memo)
    elif value_type is tuple and IMMUTABLE_TYPES.issuperset(map(type, value)):
        result = value
    elif value_type is np.ndarray and not value.dtype.hasobject:
        result = memo[id(value)] = value.copy("K")
    elif _is_plain_environment(value_type):
        result = memo[id(value)] = object.__new__(value_type)
        result.__dict__.update(deep_copy(vars(value), memo))
    else:
        result = copy.deepcopy(value, memo)
    return result


@functools.cache
def _is_plain_environment(value_type: type) -> bool:
    """Returns whether `value_type` is an environment that copying `__dict__` clones exactly."""
    return (
        issubclass(value_type, gymnasium.Env)
        and value_type not in copyreg.dispatch_table
        and all(getattr(value_type, name) is getattr(object, name) for name in PICKLE_METHOD_NAMES)
        and not any(hasattr(value_type, name) for name in CUSTOM_COPY_METHOD_NAMES)
        and not any(vars(base).get("__slots__") for base in value_type.__mro__)
    )
