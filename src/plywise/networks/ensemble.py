"""Ensembles of MLPs with identical shapes, such as an actor and a critic, or twin critics."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from plywise.core.flat_parameters import FlatParameters
from plywise.networks.cpu_kernels import MAX_BATCHED_WIDTH, apply_linear
from plywise.networks.mlp import MLP, Activation, Linear, apply_layers
from plywise.networks.normalisation import LayerNorm
from plywise.networks.parameter_layout import ParameterLayout

MIN_SHARED_INPUT_SIZE = 32
"""From this size, an input gets a separate matmul, which is reused and needs no input gradient."""


class Ensemble(eqx.Module):
    """MLPs that run as one batched group if they are narrow, and otherwise one member per group."""

    layers: tuple[tuple[Linear, ...], ...]
    """Indexed by depth, then by group."""
    norms: tuple[tuple[LayerNorm, ...], ...]
    """Indexed by group, then by hidden layer. Each group's tuple is empty without `layer_norm`."""
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        sizes: Sequence[int],
        member_count: int,
        activation: Activation,
        *,
        output_scale: float,
        layer_norm: bool = False,
    ):
        """Declares `member_count` MLPs with layer `sizes`, from input to output."""
        group_size = member_count if max(sizes[1:]) <= MAX_BATCHED_WIDTH else 1
        member_shape = (group_size,) if group_size > 1 else ()
        group = MLP(
            sizes,
            activation,
            output_scale=output_scale,
            member_shape=member_shape,
            layer_norm=layer_norm,
        )
        self.layers = tuple((layer,) * (member_count // group_size) for layer in group.layers)
        self.norms = (group.norms,) * (member_count // group_size)
        self.activation = activation

    @property
    def member_count(self) -> int:
        return len(self.layers[0]) * math.prod(self.layers[0][0].weight.shape[:-2])

    def get_member(self, index: int) -> Self:
        """Returns an ensemble of the member `index` alone, which computes none of the others."""
        group_index, member_index = divmod(index, self.member_count // len(self.layers[0]))
        layers = tuple((groups[group_index],) for groups in self.layers)
        parts = layers, (self.norms[group_index],)
        if len(self.layers[0]) < self.member_count:
            parts = jax.tree.map(itemgetter(member_index), parts)
        return eqx.tree_at(lambda x: (x.layers, x.norms), self, parts)

    def __call__(
        self, x: Float[Array, "batch inputs"], extra_inputs: Array | None = None
    ) -> Float[Array, "members batch outputs"]:
        """Returns each member's outputs for the concatenation of `x` and `extra_inputs`.

        Calls that differ only in `extra_inputs` share the first layer's computation on `x`.
        """
        if extra_inputs is not None and (
            x.shape[1] < MIN_SHARED_INPUT_SIZE or not extra_inputs.size
        ):
            x, extra_inputs = jnp.concatenate([x, extra_inputs], axis=1), None

        def apply_group(
            norms: Sequence[LayerNorm], first_layer: Linear, *other_layers: Linear
        ) -> Array:
            def broadcast_inputs(rows: Array) -> Array:
                return jnp.broadcast_to(rows.T, (*first_layer.weight.shape[:-2], *rows.T.shape))

            weight, bias = first_layer.weight, first_layer.bias
            if extra_inputs is not None:
                weight, extra_weight = jnp.split(weight, [x.shape[1]], axis=-1)
                bias = bias + apply_linear(extra_weight, broadcast_inputs(extra_inputs))
            outputs = apply_layers(
                [lambda inputs: apply_linear(weight, inputs) + bias, *other_layers],
                broadcast_inputs(x),
                self.activation,
                norms,
            )
            return outputs.reshape(self.member_count // len(self.layers[0]), *outputs.shape[-2:])

        outputs = map(apply_group, self.norms, *self.layers, strict=True)
        return jnp.concatenate(list(outputs)).swapaxes(1, 2)


def rescale_ensemble[Module](
    layout: ParameterLayout[Module],
    parameters: FlatParameters[Module],
    where: Callable[[Module], Ensemble],
    factors: Float[Array, " members"],
    shifts: Float[Array, " members"],
) -> FlatParameters[Module]:
    """Returns `parameters` with each output of `where(module)` changed to factor * x + shift."""
    groups = where(layout.module).layers[-1]

    def expand_parameter_values(weight_values: Array, bias_values: Array) -> Array:
        rows = [
            values.reshape(len(groups), -1).repeat(math.prod(spec.shape[-2:]), axis=1)
            for values, spec in ((weight_values, groups[0].weight), (bias_values, groups[0].bias))
        ]
        return jnp.concatenate(rows, axis=1).ravel()

    offsets = expand_parameter_values(jnp.zeros_like(shifts), shifts)
    return parameters.map_slice(
        layout.get_slice(lambda module: where(module).layers[-1]),
        lambda x: x * expand_parameter_values(factors, factors) + offsets,
    )
