"""Batched networks of a group of homogeneous agents. Inputs are [agents, features, batch]."""

import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from numpy.typing import NDArray

from plywise.agents.multi_agent.options import TeamOptions
from plywise.core.flat_parameters import FlatParameters, Vector
from plywise.networks.cpu_kernels import apply_linear
from plywise.networks.mlp import MLP, apply_layers
from plywise.networks.optimizers import OptimizerOutput
from plywise.networks.parameter_layout import ParameterLayout, declare_parameter


class GroupNetwork(eqx.Module):
    """`ensemble_size` MLPs per agent. A critic's first layer also receives other agents' inputs.

    Those inputs have separate weights, so the whole group projects them in one matrix product,
    which the actor update reuses.
    """

    other_agent_weight: Float[Array, "agents ensemble hidden rows"] | None
    agent_bias: Float[Array, "agents ensemble hidden 1"] | None
    """With shared parameters, a bias of the first layer that identifies each agent."""
    mlp: MLP
    leading_shape: tuple[int, int] = eqx.field(static=True)
    """The agent count and the ensemble size. Shared parameters have an agent axis of length 1."""
    _own_input_mask: tuple[tuple[bool, ...], ...] = eqx.field(static=True)

    def __init__(
        self,
        options: TeamOptions,
        agent_count: int,
        layer_sizes: Sequence[int],
        *,
        ensemble_size: int = 1,
        own_input_mask: NDArray[np.bool_] | None = None,
    ):
        """`own_input_mask`, [agents, rows], marks each agent's own rows of the joint input."""
        self.leading_shape = agent_count, ensemble_size
        stored_shape = (1 if options.share_parameters else agent_count, ensemble_size)
        mask = np.zeros((agent_count, 0), bool) if own_input_mask is None else own_input_mask
        self._own_input_mask, joint_size = tuple(map(tuple, mask.tolist())), mask.shape[1]
        std, hidden_shape = (layer_sizes[0] + joint_size) ** -0.5, (*stored_shape, layer_sizes[1])
        self.mlp = eqx.tree_at(
            lambda mlp: mlp.layers[0].weight,
            MLP(layer_sizes, options.activation, output_scale=0.1, member_shape=stored_shape),
            declare_parameter((*hidden_shape, layer_sizes[0]), std),
        )
        self.other_agent_weight = (
            declare_parameter((*hidden_shape, joint_size), std) if joint_size else None
        )
        self.agent_bias = (
            declare_parameter((*self.leading_shape, layer_sizes[1], 1), std)
            if stored_shape[0] < agent_count
            else None
        )

    def _broadcast_to_agents(self, array: Array) -> Array:
        return jnp.broadcast_to(array, (*self.leading_shape, *array.shape[2:]))

    def project_other_agents(self, joint_input: Float[Array, "rows batch"]) -> Array:
        """Returns the other agents' term of layer 1, [agents, ensemble, hidden, batch]."""
        assert self.other_agent_weight is not None
        is_other_agent = ~np.array(self._own_input_mask)[:, None, None]
        weight = jnp.where(is_other_agent, self._broadcast_to_agents(self.other_agent_weight), 0)
        return apply_linear(weight.reshape(-1, len(joint_input)), joint_input).reshape(
            *weight.shape[:3], -1
        )

    def __call__(
        self,
        own_input: Array,
        other_agent_term: Array | None = None,
        member_count: int | None = None,
    ) -> Float[Array, "agents ensemble outputs batch"]:
        """Applies the first `member_count` ensemble members, or all of them if it is None."""
        agent_bias, (first_layer, *layers) = jax.tree.map(
            lambda x: self._broadcast_to_agents(x)[:, :member_count],
            (self.agent_bias, self.mlp.layers),
        )
        offsets = [x for x in (agent_bias, other_agent_term) if x is not None]
        bias = sum((x[:, :member_count] for x in offsets), first_layer.bias)
        features = jnp.broadcast_to(own_input[:, None], (*bias.shape[:2], *own_input.shape[1:]))
        return apply_layers(
            [lambda x: apply_linear(first_layer.weight, x) + bias, *layers],
            features,
            self.mlp.activation,
        )


type GroupParameters = FlatParameters[GroupNetwork]


class GroupTrainer:
    """The layout and the optimiser of a `GroupNetwork`, which is updated every `delay` updates."""

    def __init__(self, options: TeamOptions, network: GroupNetwork, delay: int = 1):
        self._options, self.layout = options, ParameterLayout(network)
        self.optimizer = options.make_optimizer(delay=delay, clip=False)

    def map_output_layer(
        self,
        convert_layer: Callable[[Array, Array], tuple[Array, Array]],
        parameters: GroupParameters,
    ) -> GroupParameters:
        """Returns `parameters` with `convert_layer` applied to the output weight and bias."""
        layer = self.layout.module.mlp.layers[-1]

        def convert_values(values: Vector) -> Vector:
            weight, bias = jnp.split(values, [math.prod(layer.weight.shape)])
            converted_layer = convert_layer(
                weight.reshape(layer.weight.shape), bias.reshape(layer.bias.shape)
            )
            return jnp.concatenate([x.ravel() for x in converted_layer])

        return parameters.map_slice(
            self.layout.get_slice(lambda network: network.mlp.layers[-1]), convert_values
        )

    def step(
        self, flat_parameters: GroupParameters, gradient: GroupNetwork, state: optax.OptState
    ) -> OptimizerOutput:
        """Applies one optimiser step, clipping each network's gradient separately.

        `gradient` is the unflattened gradient of the loss summed over agents.
        """
        if self._options.share_parameters:
            gradient = jax.tree.map(lambda x: x / gradient.leading_shape[0], gradient)
        if (max_norm := self._options.max_gradient_norm) is not None:
            squared_norms = jax.tree.map(lambda x: (x**2).sum((2, 3), keepdims=True), gradient)
            if self._options.clipping == "global":
                network_count = len(gradient.mlp.layers[0].weight)
                layer_sums = (
                    x.reshape(network_count, -1, *x.shape[1:]).sum(1)
                    for x in jax.tree.leaves(squared_norms)
                )
                total_squared_norm = sum(layer_sums)
                squared_norms = jax.tree.map(lambda _: total_squared_norm, squared_norms)
            gradient = jax.tree.map(
                lambda x, squared_norm: x * jnp.minimum(1, max_norm * jax.lax.rsqrt(squared_norm)),
                gradient,
                squared_norms,
            )
        return self.optimizer.step(flat_parameters, gradient, state)
