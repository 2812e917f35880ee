"""Encodes an observation of any space as one flat row, the only form that other layers handle.

A row is float32: the values of each Box and MultiBinary, and a one-hot vector for each discrete
component. If the space contains uint8 images, the row is uint8 instead, so that each pixel takes
one byte: the raw bytes of the floats come first, followed by the images.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.finite_checks import is_all_finite, require_finite
from plywise.core.spaces import LeafSpace, assemble_value, get_leaf_spaces

if TYPE_CHECKING:
    from jaxtyping import Array

MAX_TERMINAL_MAGNITUDE = 1e15
"""A larger terminal value is treated as a sentinel: sums of its square would overflow float32."""


class ObservationField(NamedTuple):
    """The encoding of one leaf space, and its location in a row."""

    leaf: LeafSpace
    one_hot: bool
    in_bytes: bool
    """Whether the leaf is a uint8 image, which is stored in the row's byte region."""
    field_slice: slice
    """The slice of the byte region if `in_bytes`, and otherwise of the float region."""


class ObservationCodec:
    """Converts between observations of `space` and flat rows of shape [width]."""

    def __init__(self, space: spaces.Space):
        self.space = space
        self.fields: list[ObservationField] = []
        region_sizes = [0, 0]
        for leaf in get_leaf_spaces(space, "observation"):
            leaf_space = leaf.space
            one_hot = isinstance(leaf_space, spaces.Discrete | spaces.MultiDiscrete)
            in_bytes = not one_hot and leaf_space.dtype == np.uint8 and len(leaf_space.shape) > 1
            start = region_sizes[in_bytes]
            region_sizes[in_bytes] += spaces.flatdim(leaf_space)
            self.fields.append(
                ObservationField(leaf, one_hot, in_bytes, slice(start, region_sizes[in_bytes]))
            )
        self._float_count, self._byte_count = region_sizes
        self.size = sum(region_sizes)
        """The number of scalar values in an encoded observation."""
        self.dtype = np.uint8 if self._byte_count else np.float32
        self.width = (
            4 * self._float_count + self._byte_count if self._byte_count else self._float_count
        )
        """The length of a row. It exceeds `size` if floats are stored as bytes."""
        if not self.size:
            raise UsageError(f"the observation space {space} is empty")
        is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        self._vector_shape = space.shape if is_vector else None
        """The shape of a one-dimensional Box, which enables a fast path in `encode_observation`."""
        self._bounds = np.full((2, self._float_count), [[-np.inf], [np.inf]], np.float32)
        for leaf, _, in_bytes, field_slice in self.fields:
            if isinstance(leaf.space, spaces.Box) and not in_bytes:
                with np.errstate(over="ignore"):
                    self._bounds[:, field_slice] = leaf.space.low.ravel(), leaf.space.high.ravel()

    def encode_observation(self, value: object) -> NDArray:
        """Returns `value` as a new row.

        Unlike `gymnasium.spaces.flatten`, it raises `UsageError` if `value` does not match the
        space.
        """
        if (
            type(value) is np.ndarray
            and value.shape == self._vector_shape
            and value.dtype.kind == "f"
        ):
            return value.astype(np.float32)
        if len(self.fields) == 1:
            return _encode_field(self.fields[0], value)
        return self._concatenate_parts(
            np, [_encode_field(field, value) for field in self.fields], self.dtype
        )

    def encode_batch(self, values: object, batch_size: int) -> NDArray:
        """Returns `values` as new rows [batch_size, width], without a loop over the batch.

        `values` is nested like the space, and each leaf has a leading axis of `batch_size`, as in a
        Gymnasium `VectorEnv`. A leaf may also be a list of `batch_size` values.
        """
        parts = [_encode_field(field, values, (batch_size,)) for field in self.fields]
        return parts[0] if len(parts) == 1 else self._concatenate_parts(np, parts, self.dtype)

    def encode_terminal(self, value: object, previous_row: NDArray | None = None) -> NDArray:
        """Encodes the observation of a terminated step, for which any `value` is accepted.

        An unusable `value` is replaced by `previous_row` (not a copy), or else by
        `placeholder_row`.
        """
        replacement = self.placeholder_row if previous_row is None else previous_row
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                row = self.encode_observation(value)
        except UsageError, OverflowError:
            return replacement
        return row if self.is_usable_terminal(row, replacement) else replacement

    def is_usable_terminal[Values: (NDArray, Array)](
        self, rows: Values, previous_rows: Values
    ) -> Any:
        """Returns for each row whether it is finite and is not a sentinel far outside its Box.

        Crossing a bound is a common cause of termination, which a dynamics model must see, so
        bounds are widened by the Box's width. A bound that `previous_rows` violate is ignored.
        """
        values, (low, high) = self.get_floats(rows), self._terminal_bounds
        is_traced, bounds = not isinstance(rows, np.ndarray), self._bounds
        if is_traced:
            # JAX may be set to reject implicit rank promotion.
            index: Any = (None,) * (values.ndim - 1)
            low, high, bounds = low[index], high[index], bounds[:, *index]
        is_usable = (values >= low) & (values <= high)
        if is_traced or np.count_nonzero(is_usable) < is_usable.size:
            previous_values = self.get_floats(previous_rows)
            is_unenforced = (previous_values < bounds[0]) | (previous_values > bounds[1])
            is_usable |= is_unenforced & (abs(values) <= MAX_TERMINAL_MAGNITUDE)
        return is_usable.all(-1)

    def replace_unusable_terminals[Values: (NDArray, Array)](
        self, rows: Values, previous_rows: Values, terminated: Values
    ) -> Values:
        """Applies the replacement of `encode_terminal` to a NumPy or JAX batch of `rows`."""
        is_replaced = terminated & ~self.is_usable_terminal(rows, previous_rows)
        return rows.__array_namespace__().where(is_replaced[..., None], previous_rows, rows)

    @functools.cached_property
    def _terminal_bounds(self) -> tuple[NDArray, NDArray]:
        bounds = self._bounds.clip(-MAX_TERMINAL_MAGNITUDE, MAX_TERMINAL_MAGNITUDE)
        is_bounded = (np.abs(bounds) < MAX_TERMINAL_MAGNITUDE).all(0)
        margin = np.where(is_bounded, bounds[1] - bounds[0], np.maximum(np.abs(bounds), 1))
        low, high = bounds[0] - margin[0], bounds[1] + margin[1]
        return low.clip(min=-MAX_TERMINAL_MAGNITUDE), high.clip(max=MAX_TERMINAL_MAGNITUDE)

    @functools.cached_property
    def placeholder_row(self) -> NDArray:
        """The encoding of a fixed element of the space. Callers must not modify it."""

        def get_value(leaf: LeafSpace) -> NDArray:
            if isinstance(leaf.space, spaces.Box):
                return np.zeros_like(leaf.space.low).clip(leaf.space.low, leaf.space.high)
            return leaf.discrete_ranges[1].reshape(leaf.space.shape)

        return self.encode_observation(
            assemble_value(self.space, (get_value(field.leaf) for field in self.fields))
        )

    def encode_traced(
        self, array_module: ModuleType, value: object, *, as_floats: bool = False
    ) -> "Array":
        """Encodes `value` in traced code, where `array_module` is `jax.numpy`.

        With `as_floats`, images are float32 too, for runtimes that cannot reinterpret bytes.
        """
        parts = []
        for leaf, one_hot, in_bytes, _ in self.fields:
            part = array_module.asarray(leaf.extract_value(value))
            if part.size != np.prod(leaf.space.shape):
                leaf.to_array(np.zeros(part.shape), None)
            part = part.ravel()
            if one_hot:
                sizes, start = leaf.discrete_ranges
                categories = [low + np.arange(size) for low, size in zip(start, sizes, strict=True)]
                part = array_module.repeat(part, sizes) == np.concatenate(categories)
                # Traced code cannot raise, so an out-of-range value becomes NaN, which a later
                # finiteness check reports.
                part = array_module.where(part.sum() == len(sizes), part, np.nan)
            parts.append(part.astype(np.uint8 if in_bytes and not as_floats else np.float32))
        return self._concatenate_parts(array_module, parts, np.float32 if as_floats else self.dtype)

    def _concatenate_parts[Values: (NDArray, Array)](
        self, array_module: ModuleType, parts: list[Values], dtype: type[np.generic]
    ) -> Values:
        ordered_parts = sorted(
            zip(self.fields, parts, strict=True), key=lambda pair: pair[0].in_bytes
        )
        return array_module.concatenate([part.view(dtype) for _, part in ordered_parts], axis=-1)

    def get_floats[Values: (NDArray, Array)](self, rows: Values) -> Values:
        """Returns the float32 region of NumPy or JAX `rows`: all fields except uint8 images."""
        return rows[..., : -self._byte_count].view(np.float32) if self._byte_count else rows

    def split_fields[Values: (NDArray, Array)](
        self, rows: Values
    ) -> Iterator[tuple[ObservationField, Values]]:
        """Yields each field with its flattened values in NumPy or JAX `rows`."""
        for field in self.fields:
            region = rows[..., -self._byte_count :] if field.in_bytes else self.get_floats(rows)
            yield field, region[..., field.field_slice]

    def as_vector[Values: (NDArray, Array)](self, rows: Values) -> Values:
        """Returns `rows` as float32 of shape [..., size], including any images."""
        if not self._byte_count:
            return rows
        parts = [part.astype(np.float32) for _, part in self.split_fields(rows)]
        return rows.__array_namespace__().concatenate(parts, axis=-1)

    def decode_row(self, row: NDArray) -> Any:
        return self._decode_fields(self.split_fields(row))

    def decode_vector(self, vector: NDArray) -> Any:
        """Returns the observation for `vector`, an output of `as_vector`."""
        ends = np.cumsum(
            [field.field_slice.stop - field.field_slice.start for field in self.fields]
        )
        return self._decode_fields(zip(self.fields, np.split(vector, ends[:-1]), strict=True))

    def _decode_fields(self, parts: Iterator[tuple[ObservationField, NDArray]]) -> object:
        def decode_field(field: ObservationField, part: NDArray) -> NDArray:
            if field.one_hot:
                sizes, start = field.leaf.discrete_ranges
                part = np.flatnonzero(part) - (np.cumsum(sizes) - sizes) + start
            return part.astype(field.leaf.space.dtype).reshape(field.leaf.space.shape)[()]

        return assemble_value(self.space, (decode_field(*pair) for pair in parts))

    def require_finite(self, rows: NDArray, error_context: str) -> None:
        """Raises `RunError` naming the first field of `rows` that contains NaN or infinity."""
        if is_all_finite(self.get_floats(rows)):
            return
        for field, part in self.split_fields(rows):
            if not field.in_bytes:
                require_finite(field.leaf.name, part, error_context)

    def describe_bounds_violation(
        self, rows: NDArray, row_mask: NDArray | None = None
    ) -> str | None:
        """Describes the first value in `rows` outside its Box, or returns None if there is none.

        If `row_mask` is given, only the rows where it is true are checked.
        """
        floats, (low, high) = self.get_floats(rows), self._bounds
        is_out_of_bounds = (floats < low) | (floats > high)
        if not np.count_nonzero(is_out_of_bounds):
            return None
        if (
            row_mask is not None
            and not (is_out_of_bounds := is_out_of_bounds & row_mask[..., None]).any()
        ):
            return None
        *row, column = np.argwhere(is_out_of_bounds)[0]
        field = next(f for f in self.fields if not f.in_bytes and column < f.field_slice.stop)
        return (
            f"{field.leaf.name} contains {floats[*row, column]:g} at index "
            f"{column - field.field_slice.start}, outside its bounds "
            f"{low[column]:g} to {high[column]:g}"
        )


def _encode_field(
    field: ObservationField, observation: object, batch_shape: tuple[int, ...] = ()
) -> NDArray:
    """Returns the field's part of `observation` as a new array [*batch_shape, field size]."""
    leaf = field.leaf
    value = leaf.extract_value(observation) if leaf.path else observation
    if field.one_hot:
        sizes, _ = leaf.discrete_ranges
        one_hots = np.zeros((*batch_shape, sizes.sum()), np.float32)
        columns = np.cumsum(sizes) - sizes + leaf.to_indices(value, batch_shape)
        one_hots[(np.arange(*batch_shape)[:, None], columns) if batch_shape else columns] = 1
        return one_hots
    is_uint8 = field.in_bytes and getattr(value, "dtype", None) == np.uint8
    values = leaf.to_array(value, np.uint8 if is_uint8 else np.float32, batch_shape)
    values = values.ravel().reshape(*batch_shape, -1)
    if is_uint8 or not field.in_bytes:
        return values
    # A plain cast would silently turn an image scaled to [0, 1] into zeros.
    is_invalid = values != values.clip(0, 255).round()
    if is_invalid.any():
        raise UsageError(f"{leaf.name} is declared uint8, but contains {values[is_invalid][0]:g}")
    return values.astype(np.uint8)
