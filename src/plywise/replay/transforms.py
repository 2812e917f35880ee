"""Transforms, which a replay buffer applies in order to the windows of its sampler."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from plywise.replay.samplers import ReplayState
from plywise.replay.windows import Windows, WindowStarts

type Transform = Callable[[Windows, ReplayState, WindowStarts, PRNGKeyArray], Windows]


def stack_frames(
    frame_count: int, windows: Windows, replay: ReplayState, starts: WindowStarts, key: PRNGKeyArray
) -> Windows:
    """Rebuilds stacks of `frame_count` frames, which consumes `frame_count - 1` history rows.

    Frames from before the episode are zero.
    """
    (rows, steps, terminal, same_episode, weight, _), storage = windows, replay.storage
    overlap, row_count = frame_count - 1, rows.observation.shape[1]
    padding = (0, 0), (0, row_count - same_episode.shape[1])
    frame_mask = jnp.pad(same_episode, padding, constant_values=True)
    frames = jnp.where(frame_mask[..., None], rows.observation, 0)
    stacks = jnp.concatenate(
        [frames[:, index : index + row_count - overlap] for index in range(frame_count)], axis=-1
    )
    rows = jax.tree.map(lambda x: x[:, overlap:], rows)._replace(observation=stacks)
    # In a full ring, the earlier frames of the oldest rows have been overwritten.
    is_full = storage.size[starts.env_index] == storage.ring_capacity
    is_valid = ~is_full | (starts.count_older_rows(storage) >= overlap)
    return Windows(rows, steps * is_valid, terminal & is_valid, same_episode[:, overlap:], weight)
