"""Locates the achieved and the desired goal in the rows of a goal-conditioned observation."""

from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from plywise.core.observation_codec import ObservationCodec, ObservationField
from plywise.core.spaces import assemble_value, get_leaf_spaces

if TYPE_CHECKING:
    from jaxtyping import Array

GOAL_KEYS = ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"


def list_missing_goal_keys(space: spaces.Space) -> list[str]:
    return [
        key for key in GOAL_KEYS if not (isinstance(space, spaces.Dict) and key in space.spaces)
    ]


def has_matching_goal_spaces(space: spaces.Dict) -> bool:
    """Returns whether the two goals in `space` are encoded alike, so one can replace the other."""

    def describe_encoding(key: str) -> list[object]:
        return [
            (
                leaf.path,
                leaf.space.shape,
                in_bytes,
                one_hot and np.stack(leaf.discrete_ranges).tolist(),
            )
            for leaf, one_hot, in_bytes, _ in ObservationCodec(space[key]).fields
        ]

    return describe_encoding(ACHIEVED_GOAL) == describe_encoding(DESIRED_GOAL)


class GoalCodec:
    """Reads goals from observation rows as float32 vectors, with discrete components one-hot."""

    def __init__(self, observations: ObservationCodec):
        """The space of `observations` must satisfy `has_matching_goal_spaces`."""
        assert isinstance(observations.space, spaces.Dict)
        self._observations, self._space = observations, observations.space
        self._fields = {
            key: [field for field in observations.fields if field.leaf.path[0] == key]
            for key in GOAL_KEYS
        }
        leaves = get_leaf_spaces(self._space[ACHIEVED_GOAL], ACHIEVED_GOAL)
        self.is_continuous: NDArray[np.bool_] = np.repeat(
            [leaf.space.dtype.kind == "f" for leaf in leaves],
            [spaces.flatdim(leaf.space) for leaf in leaves],
        )
        """For each entry of a goal vector, whether its space has a floating-point dtype."""

    def read_goals[Values: (NDArray, Array)](self, rows: Values, key: str) -> Values:
        """Returns the goal named `key` in NumPy or JAX `rows`, as vectors [..., goal size]."""
        parts = [
            part.astype(np.float32)
            for field, part in self._observations.split_fields(rows)
            if field.leaf.path[0] == key
        ]
        return parts[0] if len(parts) == 1 else rows.__array_namespace__().concat(parts, axis=-1)

    def replace_desired_goals(self, rows: Array, source_rows: Array, mask: Array) -> Array:
        """Returns `rows` with the achieved goals of `source_rows` as desired goals, where `mask`.

        `source_rows` and `mask` have the rank of `rows`, and are broadcast to its shape.
        """
        xp = rows.__array_namespace__()
        for fields in zip(*self._fields.values(), strict=True):
            source, target = map(self._get_row_slice, fields)
            goals = xp.where(mask, source_rows[..., source], rows[..., target])
            rows = xp.concat([rows[..., : target.start], goals, rows[..., target.stop :]], axis=-1)
        return rows

    def _get_row_slice(self, field: ObservationField) -> slice:
        codec, start, stop = self._observations, field.field_slice.start, field.field_slice.stop
        if field.in_bytes:
            offset = codec.get_floats(codec.placeholder_row).nbytes
            return slice(offset + start, offset + stop)
        columns_per_float = 4 // codec.dtype().itemsize
        return slice(columns_per_float * start, columns_per_float * stop)

    def decode_goals[Values: (NDArray, Array)](self, vectors: Values, key: str) -> object:
        """Returns `vectors` [batch, goal size] as new arrays, nested like the space of `key`."""
        xp, values, offset = vectors.__array_namespace__(), [], 0
        for leaf, one_hot, _, field_slice in self._fields[key]:
            part = vectors[:, offset : (offset := offset + field_slice.stop - field_slice.start)]
            if one_hot:
                sizes, starts = leaf.discrete_ranges
                one_hots = xp.split(part, np.cumsum(sizes)[:-1], axis=1)
                part = xp.stack([x.argmax(1) for x in one_hots], axis=1) + starts[None]
            dtype = leaf.space.dtype if xp is np else xp.result_type(leaf.space.dtype)
            values.append(part.astype(dtype).reshape(len(part), *leaf.space.shape))
        return assemble_value(self._space[key], iter(values))
