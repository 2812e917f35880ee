"""Converts Jumanji's specs to Gymnasium spaces."""

import math

import numpy as np
from gymnasium import spaces
from jumanji import specs
from numpy.typing import ArrayLike

from plywise.core.errors import UsageError
from plywise.envs.adapters.gymnasium_env import MASK_KEY


def to_space(spec: specs.Spec) -> spaces.Space:
    """Returns the space of an observation `spec`, or of a continuous action `spec`."""
    if not isinstance(spec, specs.Array):
        return spaces.Dict({name: to_space(field) for name, field in spec._specs.items()})
    shape, dtype = tuple(map(int, spec.shape)), np.dtype(spec.dtype)
    if dtype.kind == "b":
        # A Box with three axes can be encoded as an image.
        is_grid = len(shape) == 3 and spec.name != MASK_KEY
        return spaces.MultiBinary(shape) if shape and not is_grid else spaces.Box(0, 1, shape, bool)
    low: ArrayLike
    high: ArrayLike
    if isinstance(spec, specs.DiscreteArray | specs.MultiDiscreteArray):
        # Not one-hot: these are mostly step counters, which reach `num_values` in the final
        # observation, or indices that are -1 while unset.
        low, high = -(dtype.kind == "i"), np.asarray(spec.num_values)
    elif isinstance(spec, specs.BoundedArray):
        low, high = spec.minimum, spec.maximum
    elif dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    minimum, maximum = (np.broadcast_to(bound, shape).astype(dtype) for bound in (low, high))
    return spaces.Box(minimum, maximum, shape, dtype.type)


def get_mask_shape(observation_spec: specs.Spec) -> tuple[int, ...] | None:
    mask_spec = observation_spec._specs.get(MASK_KEY)
    return None if mask_spec is None else tuple(map(int, mask_spec.shape))


def to_action_space(
    name: str, spec: specs.Spec, mask_shape: tuple[int, ...] | None
) -> tuple[spaces.Space, tuple[int, ...] | None]:
    """Returns the action space of the environment `name`, and the shape that it flattens, if any.

    A mask with one entry per combination of an action's components cannot be factorised, so such
    an action becomes one index into the flattened mask.
    """
    if not isinstance(spec, specs.Array):
        raise UsageError(
            f"{name}'s action_spec is nested, with the fields {', '.join(spec._specs)}; wrap the "
            "environment so that its action is one array"
        )
    shape, dtype = tuple(map(int, spec.shape)), np.dtype(spec.dtype)
    if dtype.kind == "f":
        if mask_shape is not None:
            raise UsageError(f"{name} observes an {MASK_KEY}, but its action is continuous")
        return to_space(spec), None
    if not isinstance(spec, specs.BoundedArray):
        raise UsageError(
            f"{name}'s action_spec is an unbounded array of {dtype}; use a BoundedArray"
        )
    start, last = (np.broadcast_to(x, shape).astype(int) for x in (spec.minimum, spec.maximum))
    sizes = last - start + 1
    if mask_shape is not None:
        is_joint = len(shape) == 1 and mask_shape == tuple(sizes.tolist()) and not start.any()
        # MultiCVRP's spec declares one value more than its mask has.
        is_per_component = (
            len(mask_shape) == len(shape) + 1
            and mask_shape[:-1] == shape
            and np.isin(sizes - mask_shape[-1], (0, 1)).all()
        )
        if is_joint == is_per_component:
            raise UsageError(
                f"{name}'s {MASK_KEY} has shape {mask_shape}, and its action has "
                f"{sizes.tolist()} values; the mask must have either one row per component or one "
                f"axis per component, and this shape matches {'both' if is_joint else 'neither'}"
            )
        if is_joint:
            return spaces.Discrete(math.prod(mask_shape)), mask_shape
        sizes = np.full(shape, mask_shape[-1])
    if not shape:
        return spaces.Discrete(int(sizes), start=int(start)), None
    return spaces.MultiDiscrete(sizes, start=start), None
