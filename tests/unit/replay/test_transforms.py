"""Transforms of sampled windows."""

import jax.numpy as jnp

from plywise.replay.ring_storage import RingStorage
from plywise.replay.samplers import ReplayState
from plywise.replay.transforms import stack_frames
from plywise.replay.windows import ReplayRecord, Windows, WindowStarts


def test_stack_frames_zeroes_frames_from_before_the_episode():
    frames, flags = jnp.uint8([[1, 2, 3], [4, 5, 6]])[..., None], jnp.zeros((2, 3), bool)
    rows = ReplayRecord(frames, flags, None, flags, flags, flags)
    windows = Windows(rows, jnp.array([1, 1]), flags[:, 0], jnp.array([[True], [False]]))
    storage = RingStorage(jnp.zeros(8), jnp.array([6]), jnp.array([6]))
    stacked_windows = stack_frames(
        2,
        windows,
        ReplayState(storage, None),
        WindowStarts(jnp.array([0, 0]), jnp.array([4, 1])),
        None,
    )
    assert stacked_windows.rows.observation.tolist() == [[[1, 2], [2, 3]], [[0, 5], [5, 6]]]
    assert (stacked_windows.rows.reward.shape, stacked_windows.same_episode.shape) == (
        (2, 2),
        (2, 0),
    )
    assert stacked_windows.steps.tolist() == [1, 1]
