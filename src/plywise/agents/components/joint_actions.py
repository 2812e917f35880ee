"""Enumerates the combinations of an action's discrete components, each as one joint action."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from plywise.core.action_codec import ActionCodec
from plywise.core.errors import UsageError

MAX_JOINT_ACTIONS = 4096


class JointActions:
    """The `count` joint actions of `codec`, in row-major order of the components."""

    def __init__(self, codec: ActionCodec, algorithm_name: str):
        """Raises `UsageError`, naming `algorithm_name`, unless the actions can be enumerated."""
        if codec.dimensions:
            suggestion = "sac" if codec.is_bounded.all() and not codec.sizes else "ppo"
            raise UsageError(
                f"{algorithm_name} requires discrete actions, got {codec.space}; use {suggestion}"
            )
        self._codec, self.count = codec, math.prod(codec.sizes)
        self._has_one_component = len(codec.sizes) == 1
        if self.count > MAX_JOINT_ACTIONS and not self._has_one_component:
            raise UsageError(
                f"{algorithm_name} enumerates at most {MAX_JOINT_ACTIONS:,} joint actions, "
                f"but {codec.space} has {self.count:,}; use ppo"
            )
        self._components = np.array(list(itertools.product(*map(range, codec.sizes))), np.int32)
        self._mask_columns = self._components + np.cumsum((0, *codec.sizes[:-1]))

    def expand_mask(self, mask: Bool[Array, "batch values"]) -> Bool[Array, "batch count"]:
        """Returns the joint actions whose components are all legal in the action mask `mask`."""
        return mask if self._has_one_component else mask[:, self._mask_columns].all(-1)

    def decode_indices(self, indices: Int[Array, " batch"]) -> Array:
        """Returns the encoded actions of the joint actions at `indices`."""
        components = (
            indices[:, None] if self._has_one_component else jnp.asarray(self._components)[indices]
        )
        return self._codec.join_components(components, jnp.zeros((len(indices), 0)))

    def encode_one_hot(self, action: Array) -> Bool[Array, "batch count"]:
        """Returns a mask that is true at the joint action of each encoded `action`."""
        components, _ = self._codec.split_components(action)
        return (components[:, None] == self._components[None]).all(-1)
