"""The form to which every dataset format is converted: named arrays with one row per step."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from plywise.core.spec import Spec


def get_root_name(array_name: str) -> str:
    """Returns `observations` for `observations/position`."""
    return array_name.partition("/")[0]


@dataclasses.dataclass(frozen=True)
class SourceArrays:
    """The unvalidated contents of one file or object."""

    name: str
    """Names the source in messages."""
    arrays: Mapping[str, object]
    """The arrays by their names in the NPZ layout, such as `rewards` or `observations/position`."""
    spec: Spec | None = None
    """The spaces, if the source stores them."""
    column_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """For a table, the columns that form each array."""
    row_indices: NDArray | None = None
    """Each row's index in the source, if rows were reordered or removed."""

    def has_root(self, root: str) -> bool:
        return root in map(get_root_name, self.arrays)

    def select_rows(self, indices: NDArray, arrays: Mapping[str, object]) -> Self:
        """Returns a copy with `arrays`, whose rows are the rows `indices` of this source."""
        row_indices = indices if self.row_indices is None else self.row_indices[indices]
        return dataclasses.replace(self, arrays=arrays, row_indices=row_indices)

    def describe_array(self, name: str, component_index: int | None = None) -> str:
        """Names the array `name`, or the table column that holds its `component_index`."""
        if not (columns := self.column_names.get(name)):
            return f"the array {name} in {self.name}"
        if component_index is None and len(columns) > 1:
            return f"the {name} in {self.name} ({', '.join(columns):.200})"
        return f"the column {columns[min(component_index or 0, len(columns) - 1)]} in {self.name}"

    def describe_row(self, index: int | np.integer) -> str:
        """Rows of arrays count from 0, and the rows below a table's header from 1."""
        source_index = index if self.row_indices is None else self.row_indices[index]
        return f"data row {source_index + 1}" if self.column_names else f"row {source_index}"
