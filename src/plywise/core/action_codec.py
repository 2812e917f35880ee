"""Encodes the actions of any space, and their masks, in the single form that agents use.

A Discrete action is a zero-based index. Any other action is a float32 row: an index for each
discrete component, then the values of each Box, scaled so that its bounds are -1 and 1. An action
mask is flat: it concatenates the legal-value masks of the discrete components.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.spaces import LeafSpace, assemble_value, get_leaf_spaces
from plywise.core.types import NumpyOrJaxArray

if TYPE_CHECKING:
    from jaxtyping import Array

UNBOUNDED_FLOAT, UNBOUNDED_INTEGER = 1e30, 2**31 - 1
"""Bounds of this magnitude count as infinite, as a dtype's maximum often denotes no bound."""


class ActionCodec:
    """Converts between raw actions, which are elements of `space`, and encoded actions."""

    def __init__(self, space: spaces.Space):
        self.space = space
        self.is_index = isinstance(space, spaces.Discrete)
        self._start = int(space.start) if isinstance(space, spaces.Discrete) else 0
        is_float_box = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"
        self._is_vector = is_float_box and len(space.shape or ()) == 1
        """Whether the space is a 1-D float Box, which has a fast path in `decode_actions`."""
        self._leaves = get_leaf_spaces(space, "action")
        self._box_leaves = [leaf for leaf in self._leaves if isinstance(leaf.space, spaces.Box)]
        self._discrete_leaves = [
            leaf for leaf in self._leaves if not isinstance(leaf.space, spaces.Box)
        ]
        self.sizes = tuple(
            int(size) for leaf in self._discrete_leaves for size in leaf.discrete_ranges[0]
        )
        """The number of values of each discrete component."""
        self._offsets = np.cumsum((0, *self.sizes))[:-1]
        self.all_legal_mask = np.ones(sum(self.sizes), bool)

        def concatenate_box_values(get_value: Callable[[spaces.Box], NDArray | bool]) -> NDArray:
            parts = [
                np.broadcast_to(get_value(box.space), box.space.shape) for box in self._box_leaves
            ]
            return np.concatenate([np.zeros(0), *map(np.ravel, parts)])

        self._low, self._high = (
            concatenate_box_values(lambda box: box.low),
            concatenate_box_values(lambda box: box.high),
        )
        self.dimensions = len(self._low)
        """The number of continuous values in an action."""
        self.feature_size = sum(self.sizes) + self.dimensions
        """`dimensions` plus the lengths of the one-hot vectors of the discrete components."""
        if not self.feature_size:
            raise UsageError(f"the action space {space} is empty")
        is_integer = concatenate_box_values(lambda box: np.dtype(box.dtype).kind != "f") > 0
        unbounded_threshold = np.where(is_integer, UNBOUNDED_INTEGER, UNBOUNDED_FLOAT)
        has_low, has_high = self._low > -unbounded_threshold, self._high < unbounded_threshold
        self.is_bounded = has_low & has_high
        low, high = np.where(has_low, self._low, 0), np.where(has_high, self._high, 0)
        # The extra 0.5 gives every integer, including both bounds, an equal rounding interval.
        self.radius = np.where(self.is_bounded, (high - low) / 2 + 0.5 * is_integer, 1)
        self.centre = np.where(self.is_bounded, (high + low) / 2, low + high)

    def split_components[Values: (NDArray, Array)](self, action: Values) -> tuple[Values, Values]:
        """Returns the discrete indices and the continuous values of a NumPy or JAX `action`.

        The shapes are [..., len(sizes)] and [..., dimensions].
        """
        rows = action[..., None] if self.is_index else action
        component_count = len(self.sizes)
        return rows[..., :component_count].astype(np.int32), rows[..., component_count:].astype(
            np.float32
        )

    def join_components[Values: (NDArray, Array)](
        self, indices: Values, continuous: Values
    ) -> Values:
        """Encodes `indices` and `continuous` as one action; the inverse of `split_components`."""
        if self.is_index:
            return indices[..., 0].astype(np.int32)
        array_module = continuous.__array_namespace__()
        return array_module.concatenate([indices.astype(np.float32), continuous], axis=-1)

    def _to_env_units(self, continuous_values: NumpyOrJaxArray) -> Any:
        continuous_values = self.centre[None] + self.radius[None] * continuous_values
        return continuous_values.clip(self._low[None], self._high[None])

    def to_leaf_values[Values: (NDArray, Array)](self, actions: Values) -> list[Values]:
        """Returns each leaf's values in environment units, for a NumPy or JAX batch."""
        indices, continuous_values = self.split_components(actions)
        continuous_values, values = self._to_env_units(continuous_values), []
        for leaf in self._leaves:
            shape, dtype = leaf.space.shape, leaf.space.dtype
            leaf_size = int(np.prod(shape))
            if isinstance(leaf.space, spaces.Box):
                value, continuous_values = (
                    continuous_values[:, :leaf_size],
                    continuous_values[:, leaf_size:],
                )
                value = value if dtype.kind == "f" else value.round()
            else:
                value, indices = (
                    indices[:, :leaf_size] + leaf.discrete_ranges[1][None],
                    indices[:, leaf_size:],
                )
            # JAX has no 64-bit dtypes unless `jax_enable_x64` is set.
            needs_downcast = dtype.itemsize == 8 and not isinstance(value, np.ndarray)
            values.append(
                value.astype(f"{dtype.kind}4" if needs_downcast else dtype).reshape(-1, *shape)
            )
        return values

    def decode_actions(self, actions: NDArray) -> list[Any]:
        """Returns the raw action for each encoded action in the batch `actions`."""
        if self.is_index:
            return [self._start + index for index in actions.tolist()]
        if self._is_vector:
            return list(self._to_env_units(actions).astype(self.space.dtype))
        columns = [
            value.tolist()
            if isinstance(leaf.space, spaces.Discrete)
            else list(map(np.array, value))
            for leaf, value in zip(self._leaves, self.to_leaf_values(actions), strict=True)
        ]
        return [assemble_value(self.space, iter(parts)) for parts in zip(*columns, strict=True)]

    def cast_to_space(self, raw_action: object) -> Any:
        """Returns `raw_action` with the dtypes and container types of the space."""
        leaf_arrays = (
            leaf.to_array(leaf.extract_value(raw_action), leaf.space.dtype) for leaf in self._leaves
        )
        return assemble_value(
            self.space, (x if x.ndim or x.dtype.kind == "f" else x.item() for x in leaf_arrays)
        )

    def encode_action(self, raw_action: object) -> NDArray:
        """Returns `raw_action` encoded. Raises `UsageError` if it is outside the space."""
        for leaf in self._discrete_leaves:
            leaf.to_indices(leaf.extract_value(raw_action))
        box_values = [
            leaf.to_array(leaf.extract_value(raw_action), np.float64) for leaf in self._box_leaves
        ]
        for leaf, value in zip(self._box_leaves, box_values, strict=True):
            cast_value = value.astype(leaf.space.dtype)
            # The cast may round a float, but must not overflow or truncate to an integer.
            if not (
                leaf.space.contains(cast_value)
                and (cast_value.dtype.kind == "f" or (cast_value == value).all())
            ):
                raise UsageError(f"{leaf.name} {value} lies outside its space {leaf.space}")
        values = [np.ravel(leaf.extract_value(raw_action))[None] for leaf in self._leaves]
        return self.from_leaf_values(values)[0, ...]

    def from_leaf_values(self, values: list[Any], array_module: ModuleType = np) -> Any:
        """Inverts `to_leaf_values`, for `values` [batch, leaf_size] known to be in the space.

        `array_module` is `numpy` or `jax.numpy`.
        """
        indices, continuous_values = ([np.zeros((len(values[0]), 0))] for _ in range(2))
        for leaf, value in zip(self._leaves, values, strict=True):
            if isinstance(leaf.space, spaces.Box):
                continuous_values.append(value)
            else:
                indices.append(value - leaf.discrete_ranges[1][None])
        radius = np.where(self.radius > 0, self.radius, 1)
        scaled_values = (array_module.hstack(continuous_values) - self.centre[None]) / radius[None]
        return self.join_components(array_module.hstack(indices), scaled_values.astype(np.float32))

    def is_legal(self, mask: NDArray, action: NDArray) -> bool:
        return bool(mask[self._offsets + self.split_components(action)[0]].all())

    def encode_mask(self, mask: object, *, is_final: bool = False) -> NDArray[np.bool_]:
        """Returns `mask` as a boolean vector of length sum(sizes). None allows all actions.

        A component without a legal value raises `UsageError`, unless `is_final` indicates that the
        episode has ended. All of its values are then marked legal.
        """
        if mask is None:
            return self.all_legal_mask
        if not self.sizes:
            raise UsageError(f"got an action mask, but {self.space} has no discrete action")
        if isinstance(self.space, spaces.Dict | spaces.Tuple) and self._is_structured_mask(mask):
            masks = [
                leaf._replace(root="action mask").extract_value(mask)
                for leaf in self._discrete_leaves
            ]
            legal_mask = np.concatenate(
                list(map(_encode_leaf_mask, self._discrete_leaves, masks, strict=True))
            )
        else:
            legal_mask = _parse_flat_mask(mask, sum(self.sizes), "the action mask")
        has_legal_value = np.logical_or.reduceat(legal_mask, self._offsets)
        if has_legal_value.all():
            return legal_mask
        if is_final:
            return legal_mask | np.repeat(~has_legal_value, self.sizes)
        component_suffix = (
            f" for component {has_legal_value.argmin()}" if len(self.sizes) > 1 else ""
        )
        raise UsageError(f"the action mask allows no action{component_suffix}; true means legal")

    def _is_structured_mask(self, mask: object) -> bool:
        """Returns whether `mask` is nested like the space.

        A Dict with several discrete leaves requires this, as their order would be ambiguous.
        """
        is_nested = isinstance(mask, list) and not all(map(np.isscalar, mask))
        if isinstance(mask, dict | tuple) or (is_nested and isinstance(self.space, spaces.Tuple)):
            return True
        if isinstance(self.space, spaces.Dict) and len(self._discrete_leaves) > 1:
            raise UsageError("the action mask must be a dict with the keys of the action space")
        return False


def _encode_leaf_mask(leaf: LeafSpace, mask: object) -> NDArray[np.bool_]:
    size = leaf.discrete_ranges[0].sum()
    return (
        np.ones(size, bool)
        if mask is None
        else _parse_flat_mask(mask, size, f"the mask of {leaf.name}")
    )


def _parse_flat_mask(mask: object, size: int, name: str) -> NDArray[np.bool_]:
    def flatten_mask(part: Any) -> NDArray:
        # Components of different sizes are given as a ragged list of masks.
        is_nested = isinstance(part, list | tuple) and len(part) and not np.isscalar(part[0])
        return np.concatenate(list(map(flatten_mask, part))) if is_nested else np.ravel(part)

    values = flatten_mask(mask)
    legal_mask = values == 1
    if len(values) != size or not (legal_mask | (values == 0)).all():
        raise UsageError(f"{name} must contain {size} booleans, got {mask!r:.200}")
    return legal_mask
