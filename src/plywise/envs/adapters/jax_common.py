"""Conversions shared by the adapters of JAX environments."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PyTree

from plywise.core.action_codec import ActionCodec
from plywise.core.errors import UsageError
from plywise.core.spaces import assemble_value
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.core.types import NumpyOrJaxArray
from plywise.envs.adapters.gymnasium_env import get_observation_mask


def to_gymnasium_space(space: Any) -> spaces.Space:
    """Converts a gymnax, Craftax or JaxMARL `space`, which is recognised by its class name."""
    if isinstance(space, spaces.Space):
        return space
    class_names = {base.__name__ for base in type(space).__mro__}
    if "Discrete" in class_names:
        return spaces.Discrete(int(space.n))
    if "MultiDiscrete" in class_names:
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    if "Box" in class_names:
        shape, dtype = tuple(np.ravel(space.shape).astype(int).tolist()), np.dtype(space.dtype)
        bounds = [np.broadcast_to(x, shape) for x in (space.low, space.high)]
        if dtype.kind in "iu":
            # A bound beyond the dtype's range would wrap around.
            limits = np.iinfo(dtype)
            bounds = [x.clip(limits.min, limits.max) if x.dtype.kind == "f" else x for x in bounds]
        low, high = (np.asarray(x).astype(dtype) for x in bounds)
        return spaces.Box(low, high, shape, dtype.type)
    if isinstance(space, Mapping):
        return spaces.Dict({key: to_gymnasium_space(subspace) for key, subspace in space.items()})
    if "Dict" in class_names:
        return spaces.Dict(
            {key: to_gymnasium_space(subspace) for key, subspace in space.spaces.items()}
        )
    if "Tuple" in class_names:
        return spaces.Tuple([to_gymnasium_space(subspace) for subspace in space.spaces])
    raise UsageError(f"the space {space} must be a Box, Discrete, MultiDiscrete, Dict or Tuple")


def decode_action(codec: ActionCodec, action: Array) -> PyTree:
    """Converts one encoded `action` to an element of the environment's action space."""
    return assemble_value(codec.space, (value[0] for value in codec.to_leaf_values(action[None])))


@contextlib.contextmanager
def override_attributes(target: object, **values: object) -> Iterator[None]:
    """Sets the existing attributes `values` of `target`, and restores them on exit."""
    previous_values = {name: getattr(target, name) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in previous_values.items():
            setattr(target, name, value)


def apply_time_limit(time_step: TimeStep, step_count: Array, time_limit: int | None) -> TimeStep:
    """Truncates `time_step` if `step_count` has reached `time_limit`, unless it is terminated."""
    if not time_limit:
        return time_step
    return time_step._replace(truncated=(step_count >= time_limit) & ~time_step.terminated)


def make_time_step(
    spec: Spec,
    info_keys: Sequence[str],
    observation: PyTree,
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    info: Mapping[str, ArrayLike],
) -> TimeStep:
    """Returns the traced `TimeStep` of a single-agent environment."""

    def to_scalar(value: ArrayLike, name: str, dtype: DTypeLike = jnp.float32) -> Array:
        if np.size(value) != 1:
            raise UsageError(f"{name} must be a scalar, got shape {np.shape(value)}")
        return jnp.asarray(value, dtype).reshape(())

    action_mask: NumpyOrJaxArray = spec.actions.all_legal_mask
    raw_mask = get_observation_mask(observation)
    if raw_mask is not None and np.size(raw_mask) != len(action_mask):
        raise UsageError(f"the action mask must have {len(action_mask)} boolean values")
    terminated = to_scalar(terminated, "terminated", bool)
    info_values = [to_scalar(info.get(key, np.nan), f"info[{key!r}]") for key in info_keys]
    if raw_mask is not None:
        # The mask is part of the observation, which is arbitrary after termination.
        action_mask = jnp.asarray(raw_mask, bool).ravel() | terminated
    return TimeStep(
        observation=spec.observations.encode_traced(jnp, observation),
        action_mask=jnp.asarray(action_mask),
        player=jnp.int32(0),
        rewards=to_scalar(reward, "the reward")[None],
        terminated=terminated,
        truncated=to_scalar(truncated, "truncated", bool) & ~terminated,
        info=jnp.stack(info_values) if info_values else None,
    )
