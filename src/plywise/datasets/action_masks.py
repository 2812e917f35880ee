"""Reads the action masks of a dataset, and checks its actions against them."""

import numpy as np
from numpy.typing import NDArray

from plywise.core.action_codec import ActionCodec
from plywise.core.errors import UsageError
from plywise.datasets.columns import DatasetColumns
from plywise.envs.adapters.gymnasium_env import MASK_KEY

MASK_NAMES = "action_masks", "next_action_masks"
OBSERVED_MASK_NAMES = f"observations/{MASK_KEY}", f"next_observations/{MASK_KEY}"


def read_action_masks(
    columns: DatasetColumns, codec: ActionCodec, actions: NDArray, is_final: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns the masks before and after each step. Without any, every action is legal.

    As in an environment, a Dict observation may contain the mask, and the mask after an `is_final`
    step may allow no action, in which case it allows all.
    """
    source, shape = columns.source, (sum(codec.sizes),)
    names = [name for name in MASK_NAMES if name in source.arrays]
    if len(names) == 1:
        raise UsageError(
            f"{source.name} must contain both action_masks and next_action_masks, or neither"
        )
    if names and not codec.sizes:
        raise UsageError(
            f"{source.name} has action_masks, but {codec.space} has no discrete action"
        )
    if not names and codec.sizes and OBSERVED_MASK_NAMES[0] in source.arrays:
        observed_shape = columns.read_array(OBSERVED_MASK_NAMES[0]).shape[1:]
        names = list(OBSERVED_MASK_NAMES) if observed_shape == shape else []
    if not names:
        return (all_legal := np.ones((len(actions), *shape), bool)), all_legal
    masks = columns.read_flags(names[0], shape)
    next_masks = columns.read_flags(names[1], shape, is_final)
    offsets = np.cumsum((0, *codec.sizes[:-1]))
    is_legal = np.take_along_axis(masks, offsets + codec.split_components(actions)[0], axis=1)
    requirement = "a mask that allows the row's action"
    columns.require_valid(names[0], masks, is_legal.all(1), requirement)
    has_legal_value = np.logical_or.reduceat(next_masks, offsets, axis=1)
    requirement = "a mask that allows any action"
    columns.require_valid(names[1], next_masks, has_legal_value.all(1), requirement, is_final)
    return masks, next_masks | np.repeat(~has_legal_value, codec.sizes, axis=1)
