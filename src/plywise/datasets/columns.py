"""Validates named arrays with one row per step."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plywise.core.errors import UsageError
from plywise.core.spaces import LeafSpace, get_leaf_spaces
from plywise.core.spec import Spec
from plywise.datasets.source_arrays import SourceArrays

MAX_FLOAT32 = float(np.finfo(np.float32).max)
CHUNK_VALUES = 2**18


def get_array_name(leaf: LeafSpace) -> str:
    return "/".join([leaf.root, *map(str, leaf.path)])


def list_leaf_names(spec: Spec) -> list[str]:
    """Returns the names of the arrays that hold the observations and the actions of `spec`."""
    spaces = dict.fromkeys(("observations", "next_observations"), spec.observation_space)
    spaces["actions"] = spec.action_space
    return [
        get_array_name(x) for root, space in spaces.items() for x in get_leaf_spaces(space, root)
    ]


def flatten_columns(values: Mapping[str, object], spec: Spec | None = None) -> dict[str, object]:
    """Flattens the nested dicts and tuples in `values` to names such as observations/position.

    A tuple holds subspaces if `spec` has them there, or if its length is not that of the rewards.
    Otherwise it is a sequence of rows, as `zip` returns.
    """
    leaf_names = list_leaf_names(spec) if spec else []
    rewards: Any = values.get("rewards")
    row_count = np.size(rewards) if isinstance(rewards, np.ndarray | list | tuple) else None

    def has_subspaces(name: str, value: tuple[object, ...]) -> bool:
        if row_count not in (None, len(value)) and all(map(has_all_rows, value)):
            return True
        return any(leaf_name.startswith(f"{name}/") for leaf_name in leaf_names)

    def has_all_rows(part: object) -> bool:
        is_nested = isinstance(part, Mapping | tuple)
        return is_nested or _count_rows(part) == row_count

    def flatten_value(name: str, value: object) -> Iterator[tuple[str, object]]:
        if isinstance(value, tuple) and has_subspaces(name, value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            for key, child in value.items():
                yield from flatten_value(f"{name}/{key}", child)
        else:
            yield name, value

    return dict(pair for name, value in values.items() for pair in flatten_value(str(name), value))


def _count_rows(values: Any) -> int | None:
    try:
        return len(values)
    except TypeError:
        return None


def split_rows(row_count: int, row_size: int) -> list[slice]:
    """Returns consecutive slices of the rows, short enough that temporary arrays stay small."""
    length = max(1, CHUNK_VALUES // max(1, row_size))
    return [slice(start, start + length) for start in range(0, row_count, length)]


def _replace_none(rows: Any) -> object:
    """Replaces each None in `rows` by NaNs in the shape of the other rows."""
    is_object_array = getattr(rows, "dtype", None) == np.object_ and rows.ndim
    if not (isinstance(rows, list | tuple) or is_object_array):
        return rows
    shape = next((np.shape(row) for row in rows if row is not None), ())
    return [np.full(shape, np.nan) if row is None else row for row in rows]


class DatasetColumns:
    """Reads the arrays of `source`. Every error names its array and, if it has one, its row."""

    def __init__(self, source: SourceArrays):
        self.source = source
        self._first_column: tuple[str, int] | None = None

    def make_error(self, name: str, reason: str) -> UsageError:
        return UsageError(f"{self.source.describe_array(name)} {reason}")

    def read_array(self, name: str, kinds: str = "biuf") -> NDArray:
        """Returns the array `name`, whose dtype has one of `kinds`. None becomes NaN."""
        if name not in (arrays := self.source.arrays):
            hint = (
                ". To join columns into one vector, list them in order in observation_columns or "
                "action_columns"
            )
            raise self.make_error(
                name,
                f"is missing; available arrays: {', '.join(arrays) or 'none'}"
                + hint * bool(self.source.column_names),
            )
        try:
            array = np.asarray(_replace_none(arrays[name]))
        except ValueError as error:
            raise self.make_error(name, f"cannot be read as a numeric array: {error}") from error
        if array.dtype.kind not in kinds or not array.ndim or not array.size:
            raise self.make_error(
                name, f"must be numeric, with one row per step; got {array.dtype}{array.shape}"
            )
        self.require_row_count(name, len(array))
        return array

    def require_row_count(self, name: str, row_count: int) -> None:
        self._first_column = self._first_column or (name, row_count)
        if row_count != self._first_column[1]:
            raise self.make_error(
                name, "has {} rows, but {} has {}".format(row_count, *self._first_column)
            )

    def read_column(
        self, name: str, shape: tuple[int, ...] | None = None, exempt_mask: NDArray | None = None
    ) -> NDArray:
        """Returns the array `name` as [steps, *shape]. Its values are finite in float32.

        `shape` defaults to the array's own. The rows in `exempt_mask` may have any values.
        """
        array = self.read_array(name)
        shape = array.shape[1:] if shape is None else shape
        # Extra or missing axes of length 1 are unambiguous, so they are accepted.
        if [size for size in array.shape[1:] if size != 1] != [size for size in shape if size != 1]:
            raise self.make_error(
                name, f"has shape {array.shape}; expected one row of shape {shape} per step"
            )
        # The extremes are NaN if any value is.
        if array.dtype.kind == "f" and not (
            float(array.min()) > -MAX_FLOAT32 and float(array.max()) < MAX_FLOAT32
        ):
            is_finite = np.abs(array) < np.float32(MAX_FLOAT32)
            self.require_valid(name, array, is_finite, "finite", exempt_mask)
        return array.reshape(len(array), *shape)

    def read_flags(
        self, name: str, shape: tuple[int, ...] | None = (), exempt_mask: NDArray | None = None
    ) -> NDArray[np.bool_]:
        """Returns the boolean array `name`. In `exempt_mask`, any value other than 1 is false."""
        values = self.read_column(name, shape, exempt_mask)
        is_true = values == 1
        self.require_valid(name, values, is_true | (values == 0), "true or false", exempt_mask)
        return is_true

    def require_valid(
        self,
        name: str,
        values: NDArray,
        is_valid: NDArray,
        requirement: str,
        exempt_mask: NDArray | None = None,
    ) -> None:
        """Raises `UsageError` for the first of `values` at which `is_valid` is false."""
        is_valid = is_valid.reshape(len(values), -1)
        is_valid_row = is_valid.all(1) if exempt_mask is None else is_valid.all(1) | exempt_mask
        if is_valid_row.all():
            return
        row_index = is_valid_row.argmin()
        component_index = int(is_valid[row_index].argmin())
        is_per_row = is_valid.size < values.size
        value = values[row_index] if is_per_row else np.ravel(values[row_index])[component_index]
        subject = self.source.describe_array(name, None if is_per_row else component_index)
        is_empty = self.source.column_names and str(value) in ("", "nan")
        raise UsageError(
            f"{subject} contains {'an empty cell or nan' if is_empty else str(value)} in "
            f"{self.source.describe_row(row_index)}, which is not {requirement}"
        )
