"""Parses and serialises environment keyword arguments: Python values in memory, JSON on disk."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import json
import os
import zlib
from collections.abc import Mapping, Set
from typing import Any, TypeGuard

from plywise.core.errors import OptionError
from plywise.core.options import USER_OBJECT_PREFIX, parse_mapping
from plywise.core.types import JsonObject, JsonValue

CHECKSUM_ATTRIBUTE_TYPES = (int, float, str, tuple, enum.Enum, os.PathLike)
"""The attribute types of an arbitrary object that are included in its checksum."""


def parse_env_kwargs(value: object, name: str = "env_kwargs") -> dict[str, Any]:
    """Returns a shallow copy of `value` if it is a mapping, or else decodes it as a JSON string.

    Raises `UsageError` if the JSON contains a placeholder for a value that could not be stored.
    `name` is the option name for error messages.
    """
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise OptionError(name, f"the keys of {name} must be strings, got {key!r}")
        return dict(value)
    kwargs = decode_env_kwargs(value, name)
    if missing_keys := [key for key, item in kwargs.items() if is_object_placeholder(item)]:
        raise OptionError(
            name,
            f"this run's {name} held a Python object for {', '.join(missing_keys)}, which a run "
            f"directory does not store; pass all of them again in Python, as {name}={{...}}",
        )
    return kwargs


def decode_env_kwargs(value: object, name: str) -> JsonObject:
    """Decodes the stored JSON string `value`, keeping any placeholders."""
    return parse_mapping(value, name, '{"gravity": 9.8}')


def serialise_env_kwargs(kwargs: Mapping[str, object]) -> JsonObject:
    """Returns `kwargs` in a JSON-compatible form.

    A value that a JSON round trip would change becomes a placeholder with its type and
    checksum.
    """

    def serialise_value(value: object) -> JsonValue:
        try:
            if is_exact_in_json(value) and not is_object_placeholder(value):
                return json.loads(json.dumps(value))
            checksum = zlib.crc32(ascii(_describe_value(value)).encode())
        except RecursionError:
            checksum = 0
        return f"{USER_OBJECT_PREFIX} {type(value).__name__} {checksum:08x}>"

    return {key: serialise_value(value) for key, value in kwargs.items()}


def is_object_placeholder(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value.startswith(USER_OBJECT_PREFIX)


def is_exact_in_json(value: object) -> bool:
    """Returns whether `value` is unchanged by a JSON round trip."""
    if type(value) is list:
        return all(map(is_exact_in_json, value))
    if type(value) is dict:
        return all(type(key) is str and is_exact_in_json(item) for key, item in value.items())
    return value is None or type(value) in (bool, int, float, str)


def _describe_value(value: Any) -> object:
    """Returns a description of `value` that, unlike its `repr`, is equal in every process."""
    if isinstance(value, int | float | complex | str | bytes | range | enum.Enum | os.PathLike):
        return value
    if isinstance(value, Mapping):
        return [_describe_value(pair) for pair in value.items()]
    if isinstance(value, Set):
        return sorted(ascii(_describe_value(item)) for item in value)
    if isinstance(value, list | tuple):
        return [_describe_value(item) for item in value]
    if isinstance(value, functools.partial):
        return _describe_value((value.func, value.args, value.keywords))
    if isinstance(value, type) or inspect.isfunction(value):
        # Imported lazily, because it imports JAX, which would delay `plywise --help`.
        from plywise.storage.fingerprints import compute_factory_fingerprint

        return value.__qualname__, compute_factory_fingerprint(value)
    if dataclasses.is_dataclass(value):
        return [_describe_value(getattr(value, x.name, None)) for x in dataclasses.fields(value)]
    # Some arrays, such as PRNG keys, cannot be converted to NumPy.
    with contextlib.suppress(AttributeError, TypeError):
        if not (array := value.__array__()).dtype.hasobject:
            return array.dtype.str, array.shape, zlib.crc32(array.tobytes())
    attributes = getattr(value, "__dict__", {}).items()
    checksum_attributes = [
        pair for pair in attributes if isinstance(pair[1], CHECKSUM_ATTRIBUTE_TYPES)
    ]
    return type(value).__qualname__, _describe_value(checksum_attributes)


def is_same_argument(
    stored_value: object, value: object, *, is_stored_as_json: bool, is_strict: bool
) -> bool:
    """Returns whether `value` equals the argument that a run serialised as `stored_value`.

    `is_stored_as_json` indicates that the run converted every value to JSON. Unless `is_strict`,
    objects are compared by type only, because their attributes may include mutable state.
    """
    (serialised_value,) = serialise_env_kwargs({"": value}).values()
    if is_stored_as_json:
        with contextlib.suppress(TypeError, ValueError):
            serialised_value = json.loads(json.dumps(value))
    elif not is_strict and hasattr(value, "__dict__") and not isinstance(value, enum.Enum):
        return (
            is_object_placeholder(stored_value)
            and stored_value.split()[:-1] == str(serialised_value).split()[:-1]
        )
    return [serialised_value] == [stored_value]
