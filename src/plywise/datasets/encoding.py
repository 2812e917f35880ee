"""Checks the observations and actions of a dataset against a `Spec`, and encodes them."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plywise.core.observation_codec import ObservationField
from plywise.core.spaces import LeafSpace, assemble_value, get_leaf_spaces
from plywise.core.spec import Spec
from plywise.datasets.columns import (
    DatasetColumns,
    flatten_columns,
    get_array_name,
    list_leaf_names,
    split_rows,
)
from plywise.datasets.source_arrays import SourceArrays
from plywise.datasets.table_columns import normalise_column_name
from plywise.envs.guards.precision import check_recorded_field

BOUND_TOLERANCE = 1e-6
"""Relative. An action or its bound may have been rounded to float32."""

logger = logging.getLogger("plywise")


def _find_integers_in_range(rows: NDArray, low: NDArray | int, high: NDArray | int) -> NDArray:
    """Returns where `rows` [steps, components] are integers from `low` to `high`, inclusive."""
    is_in_range = (rows >= low) & (rows <= high)
    return is_in_range & (rows == rows.round()) if rows.dtype.kind == "f" else is_in_range


def _find_categories(leaf: LeafSpace, column: NDArray) -> NDArray:
    sizes, start = leaf.discrete_ranges
    return _find_integers_in_range(column.reshape(len(column), -1), start, start + sizes - 1)


def _find_encodable_values(field: ObservationField, column: NDArray) -> NDArray | None:
    """Returns where `column` has an encoding, or None if every finite value has one."""
    if field.one_hot:
        return _find_categories(field.leaf, column)
    if field.in_bytes and column.dtype != np.uint8:
        return _find_integers_in_range(column.reshape(len(column), -1), 0, 255)
    return None


class DatasetEncoder(DatasetColumns):
    def __init__(self, source: SourceArrays, spec: Spec):
        arrays, column_names = flatten_columns(source.arrays, spec), source.column_names
        if column_names:
            # The keys that come from column names are normalised, unlike those of a Dict space.
            names = {normalise_column_name(name): name for name in list_leaf_names(spec)}
            arrays = {names.get(name, name): x for name, x in arrays.items()}
            column_names = {names.get(name, name): x for name, x in column_names.items()}
        super().__init__(dataclasses.replace(source, arrays=arrays, column_names=column_names))
        self._spec, self._codec = spec, spec.observations

    def _read_fields(
        self, root: str, exempt_mask: NDArray | None = None
    ) -> tuple[list[NDArray], NDArray[np.bool_]]:
        """Returns the column of each leaf space, and the rows in `exempt_mask` with no encoding."""
        columns, invalid_masks = [], []
        for field in self._codec.fields:
            name, space = get_array_name(field.leaf._replace(root=root)), field.leaf.space
            columns.append(column := self.read_column(name, space.shape, exempt_mask))
            if (is_valid := _find_encodable_values(field, column)) is not None:
                requirement = f"in the observation space {space}"
                self.require_valid(name, column, is_valid, requirement, exempt_mask)
                invalid_masks.append(~is_valid.all(1))
        return columns, np.any([np.zeros(len(columns[0]), bool), *invalid_masks], axis=0)

    def _encode_rows(self, columns: Sequence[NDArray]) -> NDArray:
        """Returns [steps, width], which is a view of a single column that is already encoded."""
        codec, row_count = self._codec, len(columns[0])
        if len(columns) == 1 and not codec.fields[0].one_hot and columns[0].dtype == codec.dtype:
            return np.ascontiguousarray(columns[0].reshape(row_count, -1))
        rows = np.empty((row_count, codec.width), codec.dtype)
        with np.errstate(over="ignore"):
            for chunk in split_rows(row_count, codec.width):
                values = assemble_value(codec.space, (column[chunk] for column in columns))
                rows[chunk] = codec.encode_batch(values, len(rows[chunk]))
        return rows

    def read_observations(self) -> NDArray:
        return self._encode_rows(self._read_fields("observations")[0])

    def read_next_observations(self, observations: NDArray, terminated: NDArray) -> NDArray:
        """Returns the encoded next observations.

        An unusable terminal observation is replaced by the same step's row of `observations`.
        """
        columns, is_unusable = self._read_fields("next_observations", terminated)
        if is_unusable.any():
            pairs = zip(self._read_fields("observations")[0], columns, strict=True)
            columns = [np.where(is_unusable, old.T, new.T).T for old, new in pairs]
        rows = self._encode_rows(columns)
        is_unusable[terminated] |= ~self._codec.is_usable_terminal(
            rows[terminated], observations[terminated]
        )
        return np.where(is_unusable[:, None], observations, rows) if is_unusable.any() else rows

    def check_precision(self, episodes: NDArray | None) -> None:
        """Rejects or reports observation features whose variation float32 cannot represent."""
        for leaf in get_leaf_spaces(self._codec.space, "observations"):
            name = get_array_name(leaf)
            subject, column = f"in {self.source.name}, {name}", self.read_array(name)
            if warning := check_recorded_field(leaf, subject, self._codec.size, column, episodes):
                logger.warning("%s", warning)

    def read_actions(self) -> NDArray:
        """Returns the encoded actions, after checking that they lie in the action space."""
        codec, columns = self._spec.actions, []
        for leaf in get_leaf_spaces(codec.space, "actions"):
            column = self.read_column(name := get_array_name(leaf), leaf.space.shape)
            columns.append(rows := column.reshape(len(column), -1))
            if len(leaf.discrete_ranges[0]):
                is_in_space = _find_categories(leaf, rows)
            else:
                low, high = (
                    x.ravel().astype(np.float64) for x in (leaf.space.low, leaf.space.high)
                )
                is_in_space = rows >= low - BOUND_TOLERANCE * np.abs(low)
                is_in_space &= rows <= high + BOUND_TOLERANCE * np.abs(high)
            self.require_valid(name, rows, is_in_space, f"in the action space {leaf.space}")
        template = codec.from_leaf_values([rows[:1] for rows in columns])
        actions = np.empty((len(columns[0]), *template.shape[1:]), template.dtype)
        for chunk in split_rows(len(actions), template.size):
            actions[chunk] = codec.from_leaf_values([rows[chunk] for rows in columns])
        return actions
