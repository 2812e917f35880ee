"""Serialises Gymnasium spaces to JSON, and flattens nested spaces into their leaves."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from plywise.core.errors import UsageError
from plywise.core.types import JsonObject, JsonValue

LEAF_SPACE_TYPES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def _get_subspaces(space: spaces.Space) -> list[tuple[str | int, spaces.Space]]:
    """Returns (key, subspace) pairs. Dict keys are sorted, so insertion order has no effect."""
    if isinstance(space, spaces.Dict):
        return [(key, space[key]) for key in sorted(space.spaces, key=str)]
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    raise UsageError(
        f"the space {space} has no fixed size; wrap the environment so that it uses Box, Discrete, "
        "MultiDiscrete, MultiBinary, Tuple or Dict"
    )


def serialise_space(space: spaces.Space, *, include_bounds: bool) -> JsonObject:
    """Returns `space` as JSON, from which `deserialise_space` builds one with the same encoding."""
    match space:
        case spaces.Box():
            description: JsonObject = {
                "kind": "Box",
                "shape": list(space.shape),
                "dtype": str(space.dtype),
            }
            # Bounds are stored as strings, because JSON cannot represent infinity.
            bounds = {"low": space.low, "high": space.high} if include_bounds else {}
            return description | {name: list(map(str, x.ravel())) for name, x in bounds.items()}
        case spaces.Discrete():
            return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            sizes, start, dtype = space.nvec.tolist(), space.start.tolist(), str(space.dtype)
            return {"kind": "MultiDiscrete", "sizes": sizes, "start": start, "dtype": dtype}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "shape": list(space.shape)}
    subspace_descriptions: list[JsonValue] = [
        [key, serialise_space(subspace, include_bounds=include_bounds)]
        for key, subspace in _get_subspaces(space)
    ]
    return {
        "kind": "Dict" if isinstance(space, spaces.Dict) else "Tuple",
        "parts": subspace_descriptions,
    }


def deserialise_space(description: dict[str, Any]) -> spaces.Space:
    """Inverts `serialise_space`. A Box that was stored without bounds gets the bounds [0, 1]."""
    match description["kind"]:
        case "Box":
            shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
            if "low" not in description:
                return spaces.Box(0, 1, shape, dtype.type)
            bound_strings = np.array([description["low"], description["high"]]).reshape(2, *shape)
            bounds: NDArray = (
                bound_strings == "True" if dtype.kind == "b" else bound_strings.astype(dtype)
            )
            return spaces.Box(bounds[0, ...], bounds[1, ...], shape, dtype.type)
        case "Discrete":
            return spaces.Discrete(description["n"], start=description["start"])
        case "MultiDiscrete":
            sizes, start = description["sizes"], description["start"]
            return spaces.MultiDiscrete(sizes, description["dtype"], start=start)
        case "MultiBinary":
            return spaces.MultiBinary(description["shape"])
        case "Tuple":
            return spaces.Tuple(
                [
                    deserialise_space(part_description)
                    for _, part_description in description["parts"]
                ]
            )
        case "Dict":
            return spaces.Dict(
                [
                    (key, deserialise_space(part_description))
                    for key, part_description in description["parts"]
                ]
            )
    raise UsageError(f"unknown space type {description['kind']!r}")


def _has_fields(value: object) -> bool:
    return hasattr(value, "_fields") or dataclasses.is_dataclass(value)


class LeafSpace(NamedTuple):
    """A non-composite space, and its `path` of keys within the enclosing space named `root`."""

    root: str
    path: tuple[str | int, ...]
    space: Any

    @property
    def name(self) -> str:
        return self.root + "".join(f"[{key!r}]" for key in self.path)

    @property
    def discrete_ranges(self) -> tuple[NDArray, NDArray]:
        """The size and the lowest value of each discrete component. Both are empty for a Box."""
        match space := self.space:
            case spaces.Discrete():
                return np.ravel(space.n).astype(int), np.ravel(space.start).astype(int)
            case spaces.MultiDiscrete():
                return space.nvec.ravel().astype(int), space.start.ravel().astype(int)
        component_count = int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else 0
        return np.full(component_count, 2), np.zeros(component_count, int)

    def extract_value(self, nested_value: Any) -> Any:
        """Returns the element at `path` in `nested_value`, a value of the enclosing space.

        The value of a Dict may also be a named tuple or a dataclass, as in Jumanji.
        """
        value = nested_value
        try:
            for key in self.path:
                if type(value) is not dict and isinstance(key, str) and _has_fields(value):
                    value = getattr(value, key)
                else:
                    value = value[key]
        except (AttributeError, LookupError, TypeError) as error:
            raise UsageError(f"{self.name} is missing from {nested_value!r:.200}") from error
        return value

    def to_array(
        self, value: object, dtype: DTypeLike | None, batch_shape: tuple[int, ...] = ()
    ) -> NDArray:
        """Returns `value` as a new array of `dtype`, of shape [*batch_shape, *space.shape]."""
        try:
            array: NDArray = np.array(value, dtype)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.name} must be numeric, got {value!r:.200}") from error
        if array.shape != (expected_shape := batch_shape + self.space.shape):
            subject = f"a batch of {batch_shape[0]}" if batch_shape else "its space"
            raise UsageError(
                f"{self.name} has shape {array.shape}, but {subject} has shape {expected_shape}"
            )
        return array

    def to_indices(self, value: object, batch_shape: tuple[int, ...] = ()) -> NDArray:
        """Returns the zero-based indices of `value`, of shape [*batch_shape, components]."""
        sizes, start = self.discrete_ranges
        indices = self.to_array(value, np.float64, batch_shape).reshape(*batch_shape, -1) - start
        if not ((indices >= 0) & (indices < sizes) & (indices == np.floor(indices))).all():
            value = np.asarray(value).tolist()
            raise UsageError(f"{self.name} {value!r:.200} lies outside its space {self.space}")
        return indices.astype(int)


def get_leaf_spaces(
    space: spaces.Space, root: str, path: tuple[str | int, ...] = ()
) -> list[LeafSpace]:
    """Returns the leaves of `space`, depth first. `root` names the space in error messages."""
    if isinstance(space, LEAF_SPACE_TYPES):
        return [LeafSpace(root, path, space)]
    return [
        leaf
        for key, subspace in _get_subspaces(space)
        for leaf in get_leaf_spaces(subspace, root, (*path, key))
    ]


def assemble_value(space: spaces.Space, values: Iterator[object]) -> Any:
    """Returns a value of `space` from its leaves' `values`, in the order of `get_leaf_spaces`."""
    if isinstance(space, LEAF_SPACE_TYPES):
        return next(values)
    values_by_key = {
        key: assemble_value(subspace, values) for key, subspace in _get_subspaces(space)
    }
    return values_by_key if isinstance(space, spaces.Dict) else tuple(values_by_key.values())
