"""Linear layers and multilayer perceptrons.

Activations are stored as [features, batch], so that a CPU vectorises along the batch axis, even in
the narrow input and output layers.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import equinox as eqx
import jax
from jaxtyping import Array, Float

from plywise.networks.cpu_kernels import apply_linear
from plywise.networks.normalisation import LayerNorm
from plywise.networks.parameter_layout import declare_parameter

Activation = Literal["relu", "tanh"]
Features = Float[Array, "*members features batch"]


class Linear(eqx.Module):
    """`weight @ x + bias`, with the leading ensemble axes `member_shape`."""

    weight: Float[Array, "*members outputs inputs"]
    bias: Float[Array, "*members outputs 1"]

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        scale: float = 1.0,
        initial_bias: float = 0.0,
        member_shape: tuple[int, ...] = (),
    ):
        """The initial weights have the standard deviation `scale / sqrt(input_size)`."""
        shape = (*member_shape, output_size)
        self.weight = declare_parameter((*shape, input_size), scale / input_size**0.5)
        self.bias = declare_parameter((*shape, 1), mean=initial_bias)

    def __call__(self, x: Features) -> Features:
        return apply_linear(self.weight, x) + self.bias


def apply_layers(
    layers: Sequence[Callable[[Features], Features]],
    x: Features,
    activation: str,
    norms: Sequence[LayerNorm] = (),
) -> Features:
    """Applies `layers` to `x`, with any `norms` and then `activation` between layers."""
    x = layers[0](x)
    for index, layer in enumerate(layers[1:]):
        x = layer(getattr(jax.nn, activation)(norms[index](x) if norms else x))
    return x


class MLP(eqx.Module):
    """A multilayer perceptron, whose output layer has no activation."""

    layers: tuple[Linear, ...]
    norms: tuple[LayerNorm, ...]
    """One per hidden layer, applied before its activation, or empty without `layer_norm`."""
    activation: str = eqx.field(static=True)

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation | Literal["hard_swish"],
        *,
        output_scale: float = 1.0,
        member_shape: tuple[int, ...] = (),
        layer_norm: bool = False,
    ):
        """`sizes` runs from input to output. `output_scale` is the `scale` of the last layer."""
        scales = [1.0] * (len(sizes) - 2) + [output_scale]
        self.layers = tuple(
            Linear(*layer_sizes, scale=scale, member_shape=member_shape)
            for layer_sizes, scale in zip(itertools.pairwise(sizes), scales, strict=True)
        )
        self.norms = tuple(LayerNorm(size, member_shape) for size in sizes[1:-1] if layer_norm)
        self.activation = activation

    def __call__(self, x: Features) -> Features:
        return apply_layers(self.layers, x, self.activation, self.norms)

    def apply_to_rows(self, rows: Float[Array, "batch inputs"]) -> Float[Array, "batch outputs"]:
        return self(rows.T).T

    def apply_hidden_layers(self, x: Features) -> Features:
        """Returns the input of the output layer, which further heads can share."""
        return apply_layers([*self.layers[:-1], lambda x: x], x, self.activation, self.norms)
