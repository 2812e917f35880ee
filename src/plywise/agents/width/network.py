"""The network of the width-based planners: convolutions, dense layers, policy and value heads."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from plywise.core.observation_codec import ObservationCodec
from plywise.core.precision import multiply_matrices
from plywise.maths.running_statistics import Normaliser
from plywise.networks.convolution import ConvolutionSpec, fold_space_to_depth
from plywise.networks.cpu_kernels import apply_wide_linear, convolve_unpadded
from plywise.networks.image_encoder import ImageLayout, ImageSpec
from plywise.networks.normalisation import BatchNorm, BatchNormState
from plywise.networks.parameter_layout import declare_parameter

Normalisation = Literal["none", "batch", "renormalised"]
ARCHITECTURES = (
    (36, (ConvolutionSpec(4, 2, 16), ConvolutionSpec(2, 2, 32))),
    (5, (ConvolutionSpec(1, 3, 16), ConvolutionSpec(1, 3, 32))),
    (3, (ConvolutionSpec(1, 2, 16), ConvolutionSpec(1, 2, 32))),
)
"""(minimum image side, layers). The first entry is from Mnih et al. (2013)."""
MAX_STD_RATIO = 4.0
"""An entry of tabular data is divided by at most this multiple of its own standard deviation."""


class HiddenLayer(eqx.Module):
    """A convolution or a dense layer, then optional batch normalisation, a bias and a ReLU."""

    weight: Array
    """A convolution's kernel, or [outputs, inputs]."""
    bias: Float[Array, " outputs"]
    norm: BatchNorm | None

    def __init__(self, shape: tuple[int, ...], normalisation: Normalisation):
        size, renormalise = shape[0 if len(shape) == 2 else -1], normalisation == "renormalised"
        self.weight = declare_parameter(shape, (2 * size / math.prod(shape)) ** 0.5)
        self.bias = declare_parameter((size,))
        self.norm = None if normalisation == "none" else BatchNorm(size, renormalise=renormalise)

    def __call__(
        self, x: Array, state: BatchNormState | None, *, training: bool
    ) -> tuple[Array, BatchNormState | None]:
        x = (apply_wide_linear if self.weight.ndim == 2 else convolve_unpadded)(x, self.weight)
        if self.norm and state:
            x, state = self.norm(x, state, training=training)
        return jax.nn.relu(x + jnp.broadcast_to(self.bias, x.shape)), state


class OutputLayer(eqx.Module):
    """A zero-initialised linear layer: a uniform policy and zero values do not bias the search."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, *shape: int):
        self.weight, self.bias = declare_parameter(shape), declare_parameter(shape[1:])

    def __call__(self, x: Float[Array, "batch inputs"]) -> Float[Array, "batch outputs"]:
        return multiply_matrices(x, self.weight) + self.bias[None]


class NetworkStatistics(NamedTuple):
    """The network's non-trainable state, which gradients and L2 regularisation do not affect."""

    inputs: dict[str, Normaliser]
    layers: dict[str, BatchNormState]


class PolicyValueNetwork(eqx.Module):
    """Each image has separate convolutions. All fields are concatenated for the dense layers."""

    hidden: dict[str, HiddenLayer]
    policy: OutputLayer
    value: OutputLayer
    _codec: ObservationCodec = eqx.field(static=True)
    _image_items: tuple[tuple[str, ImageSpec], ...] = eqx.field(static=True)
    _convolutions: tuple[tuple[str, str, int], ...] = eqx.field(static=True)
    """The field name, layer name and stride of each convolution, in the order of application."""

    def __init__(
        self,
        codec: ObservationCodec,
        layout: ImageLayout,
        hidden_sizes: Sequence[int],
        *,
        action_count: int,
        value_size: int,
        normalisation: Normalisation,
    ):
        images, self.hidden, convolutions, size = ImageSpec.find_all(codec, layout), {}, [], 0
        for field in codec.fields:
            if (name := field.leaf.name) not in images:
                size += field.field_slice.stop - field.field_slice.start
                continue
            shape, prefix = images[name].shape, f"{name}/" if len(codec.fields) > 1 else ""
            layers = next(
                layers for min_side, layers in ARCHITECTURES if min(shape[:2]) >= min_side
            )
            for depth, layer in enumerate(layers, 1):
                kernel_shape, shape = layer.get_shapes(shape)
                layer_name = f"{prefix}convolution_{depth}"
                self.hidden[layer_name] = HiddenLayer(kernel_shape, normalisation)
                convolutions.append((name, layer_name, layer.stride))
            size += math.prod(shape)
        for depth, output_size in enumerate(hidden_sizes, 1):
            self.hidden[f"dense_{depth}"] = HiddenLayer((output_size, size), normalisation)
            size = output_size
        self.policy, self.value = OutputLayer(size, action_count), OutputLayer(size, value_size)
        self._codec, self._image_items = codec, tuple(images.items())
        self._convolutions = tuple(convolutions)

    @property
    def images(self) -> dict[str, ImageSpec]:
        return dict(self._image_items)

    def _get_strides(self, field_name: str) -> dict[str, int]:
        """Returns the stride of each convolution of a field, by layer name."""
        return {name: stride for field, name, stride in self._convolutions if field == field_name}

    def _split_inputs(self, rows: Array) -> dict[str, Array]:
        """Returns the fields of `rows` by name, with space-to-depth already applied to images.

        Applying it before normalisation copies uint8 values instead of float32 values.
        """
        inputs = {
            field.leaf.name: field_values for field, field_values in self._codec.split_fields(rows)
        }
        for name, image_spec in self.images.items():
            stride = next(iter(self._get_strides(name).values()))
            inputs[name] = fold_space_to_depth(image_spec.to_nhwc(inputs[name]), stride)
        return inputs

    def init_statistics(self) -> NetworkStatistics:
        row = jax.ShapeDtypeStruct((1, self._codec.width), self._codec.dtype)
        inputs = jax.eval_shape(lambda rows: self._split_inputs(rows), row)
        one_hot_names = [field.leaf.name for field in self._codec.fields if field.one_hot]
        return NetworkStatistics(
            {
                name: Normaliser.init(x.size)
                for name, x in inputs.items()
                if name not in one_hot_names
            },
            {name: BatchNormState.init(*x.bias.shape) for name, x in self.hidden.items() if x.norm},
        )

    def update_statistics(self, statistics: NetworkStatistics, rows: Array) -> NetworkStatistics:
        inputs = self._split_inputs(rows)
        return statistics._replace(
            inputs={
                name: self._update_normaliser(name, normaliser, inputs[name].reshape(len(rows), -1))
                for name, normaliser in statistics.inputs.items()
            }
        )

    def _update_normaliser(self, name: str, normaliser: Normaliser, rows: Array) -> Normaliser:
        rows = rows.astype(jnp.float32)
        if name not in self.images or self.images[name].space.dtype != np.uint8:
            return normaliser.update_statistics(rows)
        # A uint8 value is never an outlier, even if its running variance is 0.
        return normaliser.add_exact(rows)

    def _normalise_input(self, name: str, normaliser: Normaliser, x: Array) -> Array:
        if name in self.images:
            # Per-pixel means remove the static background. All pixels share one scale.
            min_variance = (jnp.abs(normaliser.mean).max() / 4) ** 2
            entry_variance, variance = (
                normaliser.variance,
                jnp.maximum(normaliser.variance.max(), min_variance),
            )
            if self.images[name].may_be_tabular:
                # Entries may have different units, so bound the downscaling of the smallest.
                variance = jnp.where(
                    entry_variance > 0,
                    jnp.minimum(variance, MAX_STD_RATIO**2 * entry_variance),
                    variance,
                )
            normaliser = normaliser._replace(variance=variance)
        return normaliser(x.reshape(len(x), -1)).reshape(x.shape)

    def __call__(
        self,
        statistics: NetworkStatistics,
        rows: Array,
        *,
        training: bool = False,
    ) -> tuple[dict[str, Array], NetworkStatistics]:
        """Returns each layer's output by name, and `statistics` updated with the batch `rows`.

        `features` repeats the last hidden layer's output. `logits` is the output of the policy
        head, and `value` that of the value head, which may have zero columns.
        """
        outputs: dict[str, Array] = {}
        batch_norm_states: dict[str, BatchNormState] = {}

        def apply_layer(name: str, x: Array) -> Array:
            outputs[name], state = self.hidden[name](
                x, statistics.layers.get(name), training=training
            )
            batch_norm_states.update({name: state} if state else {})
            return outputs[name]

        field_features = []
        for name, x in self._split_inputs(rows).items():
            if name in statistics.inputs:
                x = self._normalise_input(name, statistics.inputs[name], x)
            for depth, (layer_name, stride) in enumerate(self._get_strides(name).items()):
                x = apply_layer(layer_name, fold_space_to_depth(x, stride) if depth else x)
            field_features.append(x.reshape(len(x), -1))
        x = jnp.concatenate(field_features, axis=-1)
        for depth in range(len(self.hidden) - len(self._convolutions)):
            x = apply_layer(f"dense_{depth + 1}", x)
        outputs |= {"features": x, "logits": self.policy(x), "value": self.value(x)}
        return outputs, statistics._replace(layers=batch_norm_states)
