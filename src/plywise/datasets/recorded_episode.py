"""An encoded episode, and its conversion to the arrays that a dataset stores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plywise.core.observation_codec import ObservationCodec


class RecordedEpisode(NamedTuple):
    observations: NDArray
    """Encoded, [steps + 1, width]. The last row is the final observation."""
    action_masks: NDArray
    """[steps + 1, mask size]."""
    actions: NDArray
    """Encoded, [steps, ...]."""
    rewards: NDArray
    is_terminated: bool
    """Whether the last step is a termination. Otherwise it is a truncation."""

    def make_end_flags(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Returns the terminations and the truncations, each [steps]."""
        is_last = np.arange(1, len(self.rewards) + 1) == len(self.rewards)
        return is_last & self.is_terminated, is_last & (not self.is_terminated)


def has_action_masks(episodes: Sequence[RecordedEpisode]) -> bool:
    return not all(episode.action_masks.all() for episode in episodes)


def decode_observations(codec: ObservationCodec, rows: NDArray) -> list[NDArray]:
    """Returns the values in `rows` for each leaf space. Floats stay float32."""
    columns = []
    for field, values in codec.split_fields(rows):
        space = field.leaf.space
        if field.one_hot:
            sizes, start = field.leaf.discrete_ranges
            indices = values.nonzero()[1].reshape(len(rows), -1)
            values = indices - (np.cumsum(sizes) - sizes) + start
        dtype = np.float32 if space.dtype.kind == "f" else space.dtype
        columns.append(values.astype(dtype, copy=False).reshape(len(rows), *space.shape))
    return columns
