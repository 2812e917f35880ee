"""The batch-normalised networks of FlashSAC, whose parameters are projected to a fixed norm.

Activations are [features, batch], as in `networks.mlp`.
"""

import itertools
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from plywise.core.devices import prevent_fusion
from plywise.networks.cpu_kernels import apply_linear
from plywise.networks.mlp import Activation, Features, Linear
from plywise.networks.parameter_layout import declare_parameter

EPSILON, RMS_EPSILON = 1e-5, 1e-6
BLOCK_EXPANSION = 4
"""The ratio of a residual block's inner width to its input width."""

type Moments = tuple[Float[Array, "2 _"], ...]
"""The mean and the variance of each feature, for each `BatchNormLayer` of a network."""


def _project_rows(weight: Float[Array, "outputs inputs"]) -> Array:
    return weight * prevent_fusion(jax.lax.rsqrt((weight**2).sum(1)))[:, None]


class BatchNormLayer(eqx.Module):
    """A linear layer without a bias, then batch normalisation with a learned scale and offset."""

    weight: Float[Array, "outputs inputs"]
    scale: Float[Array, " outputs"]
    offset: Float[Array, " outputs"]

    def __init__(self, input_size: int, output_size: int):
        self.weight = declare_parameter((output_size, input_size), input_size**-0.5)
        self.scale = declare_parameter((output_size,), mean=1.0)
        self.offset = declare_parameter((output_size,))

    def __call__(self, x: Features, moments: Array | None) -> tuple[Features, Array]:
        """Normalises by `moments`, or by those of the batch if None. Returns the moments used."""
        x = apply_linear(self.weight, x)
        if moments is None:
            mean = x.mean(1)
            moments = jnp.stack([mean, ((x * x).mean(1) - mean**2).clip(0)])
        factor = self.scale / jnp.sqrt(moments[1] + EPSILON)
        factor, shift = prevent_fusion((factor, self.offset - factor * moments[0]))
        return x * factor[:, None] + shift[:, None], moments

    def project_parameters(self) -> Self:
        factor = jax.lax.rsqrt((self.scale**2 + self.offset**2).mean())
        arrays = _project_rows(self.weight), factor * self.scale, factor * self.offset
        return jax.tree.unflatten(jax.tree.structure(self), arrays)


class BatchNormMLP(eqx.Module):
    """Batch-normalised hidden layers, optional residual blocks, and a linear output layer.

    With blocks, the last hidden layer is a plain `embedding` that starts the residual stream, and
    RMS normalisation ends it. A block is x + f(BN(W2 f(BN(W1 x)))), for the activation f.
    """

    layers: tuple[BatchNormLayer, ...]
    embedding: Float[Array, "width inputs"] | None
    blocks: tuple[tuple[BatchNormLayer, BatchNormLayer], ...]
    rms_scale: Float[Array, "width 1"] | None
    output: Linear
    activation: Activation = eqx.field(static=True)

    def __init__(self, sizes: Sequence[int], activation: Activation, block_count: int = 0):
        """`sizes` runs from input to output, and needs a hidden size if `block_count` is set."""
        layer_sizes, width = list(itertools.pairwise(sizes[:-1])), sizes[-2]
        self.embedding = self.rms_scale = None
        if block_count:
            input_size, _ = layer_sizes.pop()
            self.embedding = declare_parameter((width, input_size), input_size**-0.5)
            self.rms_scale = declare_parameter((width, 1), mean=1.0)
        self.layers = tuple(BatchNormLayer(*pair) for pair in layer_sizes)
        inner_width = BLOCK_EXPANSION * width
        block = BatchNormLayer(width, inner_width), BatchNormLayer(inner_width, width)
        self.blocks = (block,) * block_count
        self.output, self.activation = Linear(width, sizes[-1]), activation

    def init_moments(self) -> Moments:
        layers = *self.layers, *itertools.chain(*self.blocks)
        return tuple(jnp.float32([[0], [1]]).repeat(x.scale.shape[0], 1) for x in layers)

    def apply_hidden_layers(
        self, x: Features, moments: Moments | None = None
    ) -> tuple[Features, Moments]:
        """Returns the input of `output`, and the moments used: `moments`, or the batch's."""
        used_moments: list[Array] = []

        def apply_layer(layer: BatchNormLayer, x: Features) -> Features:
            x, layer_moments = layer(x, moments[len(used_moments)] if moments else None)
            used_moments.append(layer_moments)
            return getattr(jax.nn, self.activation)(x)

        for layer in self.layers:
            x = apply_layer(layer, x)
        if self.embedding is not None and self.rms_scale is not None:
            x = apply_linear(self.embedding, x)
            for expansion, contraction in self.blocks:
                x += apply_layer(contraction, apply_layer(expansion, x))
            x *= self.rms_scale / jnp.sqrt((x * x).mean(0, keepdims=True) + RMS_EPSILON)
        return x, tuple(used_moments)

    def __call__(self, x: Features, moments: Moments | None = None) -> tuple[Features, Moments]:
        x, moments = self.apply_hidden_layers(x, moments)
        return self.output(x), moments

    def project_parameters(self) -> Self:
        """Returns the network with norm 1 for each unit's weights, and sqrt(n) for each n scales.

        A layer's offsets count towards the norm of its scales. The output biases are free.
        """
        network = eqx.tree_at(lambda x: x.output.weight, self, replace_fn=_project_rows)
        if self.blocks:
            network = eqx.tree_at(lambda x: x.embedding, network, replace_fn=_project_rows)
            network = eqx.tree_at(
                lambda x: x.rms_scale,
                network,
                replace_fn=lambda x: x * jax.lax.rsqrt((x**2).mean()),
            )

        def is_layer(node: object) -> bool:
            return isinstance(node, BatchNormLayer)

        return jax.tree.map(
            lambda x: x.project_parameters() if is_layer(x) else x, network, is_leaf=is_layer
        )
