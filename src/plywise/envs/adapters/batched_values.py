"""Reads the batched observations, masks and info dicts of Gymnasium vector environments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from plywise.core.action_codec import ActionCodec
from plywise.core.errors import UsageError

type BatchedInfo = Mapping[str, Any]
"""Maps each key to one value per instance, and optionally `_key` to whether that has one."""


def select_rows(batch: Any, index: int | NDArray) -> Any:
    """Returns row `index` of each leaf of `batch`, which may be nested in dicts and tuples."""
    if isinstance(batch, Mapping):
        return {key: select_rows(value, index) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(select_rows(value, index) for value in batch)
    if isinstance(batch, list) and isinstance(index, int):
        return batch[index]
    return np.asarray(batch)[index]


def convert_to_vector(values: object, dtype: DTypeLike, num_envs: int, name: str) -> NDArray:
    """Returns `values` as a new array [num_envs], or raises a `UsageError` that names them."""
    try:
        return np.array(values, dtype).reshape(num_envs)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name} must have one scalar for each of the {num_envs} instances, got {values!r:.200}"
        ) from error


def get_presence_mask(info: BatchedInfo, key: str, num_envs: int) -> NDArray[np.bool_]:
    """Returns which instances have a value for `key` in `info`."""
    if (presence_mask := info.get(f"_{key}")) is None:
        return np.full(num_envs, key in info)
    return np.asarray(presence_mask, bool)


def extract_info_batch(info: BatchedInfo, keys: Sequence[str], num_envs: int) -> NDArray | None:
    """Returns the values of `keys` [num_envs, len(keys)], NaN where missing; None without keys."""
    if not keys:
        return None
    values = np.full((num_envs, len(keys)), np.nan, np.float32)
    for column, key in enumerate(keys):
        if key in info:
            name = f"for log_info, info[{key!r}]"
            key_values = convert_to_vector(info[key], np.float32, num_envs, name)
            np.copyto(values[:, column], key_values, where=get_presence_mask(info, key, num_envs))
    return values


def encode_mask_batch(
    codec: ActionCodec, raw_masks: object, row_mask: NDArray[np.bool_], is_final: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Returns `ActionCodec.encode_mask` of the rows in `row_mask`, and all true in the others."""
    masks = np.ones((len(row_mask), sum(codec.sizes)), bool)
    remaining_rows = row_mask
    is_flat = hasattr(raw_masks, "__array__") and not isinstance(codec.space, spaces.Dict)
    values = np.asarray(raw_masks if is_flat else None)
    if values.dtype != object and (values.shape[:1], values.size) == (masks.shape[:1], masks.size):
        values = values.reshape(masks.shape)
        is_legal = values == 1
        has_legal_values = np.logical_or.reduceat(is_legal, np.cumsum((0, *codec.sizes[:-1])), 1)
        is_valid = has_legal_values.all(1) & (is_legal | (values == 0)).all(1)
        np.copyto(masks, is_legal, where=(row_mask & is_valid)[:, None])
        remaining_rows = row_mask & ~is_valid
    for index in np.flatnonzero(remaining_rows).tolist():
        try:
            raw_mask = select_rows(raw_masks, index)
        except IndexError as error:
            raise UsageError(
                f"the action mask must have one row for each of the {len(masks)} instances, got "
                f"{raw_masks!r:.200}"
            ) from error
        masks[index] = codec.encode_mask(raw_mask, is_final=is_final[index])
    return masks


def replace_inactive_actions(
    codec: ActionCodec, actions: NDArray, action_masks: NDArray, active_mask: NDArray[np.bool_]
) -> NDArray:
    """Returns `actions` with a legal placeholder outside `active_mask`.

    The placeholder has the first legal value of each discrete component, and each Box's centre.
    """
    indices = np.zeros((len(actions), len(codec.sizes)), np.int32)
    for column, start in enumerate(np.cumsum((0, *codec.sizes))[:-1]):
        indices[:, column] = action_masks[:, start:].argmax(1)
    placeholders = codec.join_components(
        indices, np.zeros((len(actions), codec.dimensions), np.float32)
    )
    return np.where(active_mask if codec.is_index else active_mask[:, None], actions, placeholders)
