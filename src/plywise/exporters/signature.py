"""The named inputs and outputs of an export, one array per leaf space, and their encoding."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PyTree

from plywise.core.action_codec import ActionCodec
from plywise.core.errors import UsageError
from plywise.core.observation_codec import ObservationCodec
from plywise.core.spaces import LeafSpace, assemble_value, get_leaf_spaces
from plywise.core.spec import Spec
from plywise.envs.adapters.gymnasium_env import MASK_KEY

type NamedArrays = dict[str, Array]
type NamedShapes = dict[str, jax.ShapeDtypeStruct]


def get_named_leaves(space: spaces.Space, root_name: str) -> dict[str, LeafSpace]:
    """Returns the leaves of `space` by name under `root_name`, such as `observation.arm.0`."""
    leaves = get_leaf_spaces(space, root_name)
    named_leaves = {".".join(map(str, (root_name, *leaf.path))): leaf for leaf in leaves}
    if len(named_leaves) < len(leaves):
        raise UsageError(f"two subspaces of {space} have the same dotted name; rename one")
    return named_leaves


def get_leaf_shapes(space: spaces.Space, root_name: str) -> NamedShapes:
    """Returns each leaf's shape and dtype, with 64-bit types narrowed to JAX's default 32 bits."""

    def get_shape(leaf: LeafSpace) -> jax.ShapeDtypeStruct:
        narrow_dtype = np.float32 if isinstance(leaf.space, spaces.Box) else np.int32
        return jax.ShapeDtypeStruct(
            leaf.space.shape, narrow_dtype if leaf.space.dtype.itemsize == 8 else leaf.space.dtype
        )

    return {name: get_shape(leaf) for name, leaf in get_named_leaves(space, root_name).items()}


def assemble_space_value(
    space: spaces.Space, root_name: str, arrays: Mapping[str, object]
) -> PyTree:
    return assemble_value(space, (arrays[name] for name in get_named_leaves(space, root_name)))


def to_named_action(codec: ActionCodec, root_name: str, action: Array) -> NamedArrays:
    arrays = {}
    values = codec.to_leaf_values(action[None])
    for (name, leaf), value in zip(
        get_named_leaves(codec.space, root_name).items(), values, strict=True
    ):
        if leaf.space.dtype == np.float64:
            # The float32 nearest to a bound may lie outside it.
            value = value.clip(
                _round_bound_inward(leaf.space.low, 1)[None],
                _round_bound_inward(leaf.space.high, -1)[None],
            )
        arrays[name] = value[0]
    return arrays


def _round_bound_inward(bound: np.ndarray, sign: int) -> np.ndarray:
    """Rounds `bound` to float32: upwards if `sign` is 1, and downwards if it is -1."""
    with np.errstate(over="ignore"):
        rounded_bound = bound.astype(np.float32)
    return np.where(
        sign * rounded_bound < sign * bound,
        np.nextafter(rounded_bound, np.float32(sign * np.inf)),
        rounded_bound,
    )


def encode_action(codec: ActionCodec, arrays: NamedArrays) -> Array:
    values = [arrays[name].reshape(1, -1) for name in get_named_leaves(codec.space, "action")]
    return codec.from_leaf_values(values, jnp)[0]


class AgentSignature:
    """The input and output names and encodings of one agent, in a single- or multi-agent task."""

    def __init__(
        self,
        agent: str | None,
        observations: ObservationCodec,
        actions: ActionCodec,
        needs_mask: bool,
    ):
        self.agent, self.observations, self.actions = agent, observations, actions
        self.observation_name, self.action_name, self.mask_name, self.present_name = (
            root if agent is None else f"{root}.{agent}"
            for root in ("observation", "action", MASK_KEY, "present")
        )
        self._discrete_leaves = {
            name: leaf
            for name, leaf in get_named_leaves(actions.space, self.mask_name).items()
            if not isinstance(leaf.space, spaces.Box)
        }
        self.has_mask_in_observation = (
            isinstance(observations.space, spaces.Dict) and MASK_KEY in observations.space.spaces
        )
        self.mask_shapes = {
            name: jax.ShapeDtypeStruct((int(leaf.discrete_ranges[0].sum()),), bool)
            for name, leaf in self._discrete_leaves.items()
            if needs_mask and not self.has_mask_in_observation
        }

    def encode_observation(self, inputs: NamedArrays) -> Array:
        value = assemble_space_value(self.observations.space, self.observation_name, inputs)
        return self.observations.encode_traced(jnp, value, as_floats=True)

    def encode_mask(self, inputs: NamedArrays) -> Array:
        if self.has_mask_in_observation:
            observed_mask = assemble_space_value(
                self.observations.space, self.observation_name, inputs
            )[MASK_KEY]
            is_nested = isinstance(observed_mask, dict | tuple)
            parts = (
                [leaf.extract_value(observed_mask) for leaf in self._discrete_leaves.values()]
                if is_nested
                else [observed_mask]
            )
        else:
            parts = [inputs[name] for name in self.mask_shapes]
        flat_masks = [part.ravel() != 0 for part in jax.tree.leaves(parts)]
        return (
            jnp.concatenate(flat_masks) if flat_masks else jnp.asarray(self.actions.all_legal_mask)
        )

    def has_legal_action(self, action_mask: Array) -> Array:
        """Returns whether `action_mask` allows some value of every discrete component."""
        component_indices = np.repeat(np.arange(len(self.actions.sizes)), self.actions.sizes)
        is_in_component = component_indices[None] == np.arange(len(self.actions.sizes))[:, None]
        return (action_mask[None] & is_in_component).any(1).all()


def make_agent_signatures(spec: Spec, masked_actions: Sequence[int]) -> list[AgentSignature]:
    """Returns one signature per agent, with a mask input wherever `Policy.act` requires one."""
    if not spec.agents:
        return [
            AgentSignature(
                None,
                spec.actor_observations,
                spec.actions,
                len(masked_actions) > 0 or spec.players > 1,
            )
        ]
    codec = spec.multi_agent_codec
    needs_masks = (bool(np.isin(columns, masked_actions).any()) for columns in codec.mask_columns)
    return list(
        map(
            AgentSignature, codec.names, codec.observations, codec.actions, needs_masks, strict=True
        )
    )
