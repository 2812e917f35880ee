"""Assigns seeds to the lanes (batch indices) of one vectorised program.

The batch size affects floating-point rounding. A seed's lane therefore depends only on the
requested seeds and the memory capacity, and a resumed seed reuses the lane in its checkpoint.
"""

from collections.abc import Sequence
from typing import NamedTuple

MEMORY_FRACTION = 0.5
STATE_COPIES = 3
"""One copy each for a seed's state, the stacked batch and the checkpoint."""


class Lane(NamedTuple):
    """The index of a seed in a vectorised batch, and the size of that batch."""

    lane_index: int = 0
    lane_count: int = 1


def assign_lane(seed_index: int, seed_count: int, seed_bytes: int, memory_bytes: int) -> Lane:
    """Splits `seed_count` seeds into the fewest batches of equal size that fit in memory."""
    max_lane_count = max(1, int(MEMORY_FRACTION * memory_bytes / (STATE_COPIES * seed_bytes or 1)))
    batch_count = -(-seed_count // max_lane_count)
    lane_count = -(-seed_count // batch_count)
    return Lane(seed_index % lane_count, lane_count)


def select_batch(lanes: Sequence[Lane]) -> list[int]:
    """Returns the indices of the first lane, and of those that can share a program with it."""
    return [
        lanes.index(lane) for lane in dict.fromkeys(lanes) if lane.lane_count == lanes[0].lane_count
    ]
