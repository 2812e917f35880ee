"""Detects the image fields of an observation, and encodes each with a convolutional network."""

import math
from typing import Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float

from plywise.core.devices import prevent_fusion
from plywise.core.observation_codec import ObservationCodec
from plywise.maths.running_statistics import NORMALISED_LIMIT, Normaliser
from plywise.networks.convolution import Convolution, ConvolutionSpec, fold_space_to_depth
from plywise.networks.cpu_kernels import apply_linear, apply_wide_linear
from plywise.networks.mlp import Linear
from plywise.networks.normalisation import LayerNorm
from plywise.networks.resnet import ResNet, ResNetConfig

ImageLayout = Literal["auto", "channels_first", "channels_last", "flat"]
MIN_IMAGE_SIDE, MIN_GREYSCALE_SIDE, MAX_CHANNELS = 8, 32, 32
MIN_BOARD_SIDE = 4
CHANNEL_STRIDE = 16
"""The interval between the steps of a trajectory that update an image's channel statistics."""
MAX_RESNET_SIDE, DOWNSAMPLED_SIDE, RESNET_FEATURE_SIZE = 19, 10, 128
"""A ResNet processes any board at full resolution. Larger images are downsampled first."""


ARCHITECTURES = (
    (36, (ConvolutionSpec(4, 2, 32), ConvolutionSpec(2, 2, 64), ConvolutionSpec(1, 3, 64)), 512),
    (16, (ConvolutionSpec(2, 2, 16), ConvolutionSpec(2, 2, 32)), 256),
    (3, (ConvolutionSpec(1, 3, 16),), 128),
)
"""(minimum image side, layers, feature size). The first entry is from Mnih et al. (2015)."""


def _make_downsampling_layers(side: int, channels: int) -> tuple[ConvolutionSpec, ...]:
    """Returns the strided convolutions that precede a ResNet; none if `side` is small enough."""
    layers: list[ConvolutionSpec] = []
    while side > (DOWNSAMPLED_SIDE if layers else MAX_RESNET_SIDE):
        layers.append(ConvolutionSpec(4 if side >= ARCHITECTURES[0][0] else 2, 2, channels))
        side = -(-side // layers[-1].stride) - 1
    return tuple(layers)


def infer_image_axes(
    shape: tuple[int, ...], layout: ImageLayout, *, is_board: bool = False
) -> tuple[int, ...] | None:
    """Returns the axes of `shape` in the order height, width, channels, or None if not an image."""
    if layout == "flat" or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:
        min_side = MIN_BOARD_SIDE if is_board else MIN_GREYSCALE_SIDE
        return (
            (0, 1)
            if min(shape) >= (min_side if layout == "auto" else ARCHITECTURES[-1][0])
            else None
        )
    # A leading fourth axis is a frame stack, whose frames are treated as channels.
    frame_axes = tuple(range(len(shape) - 3))
    first_axis, second_axis, third_axis = range(len(frame_axes), len(shape))
    # Two equal adjacent axes are the height and width, regardless of the channel count.
    is_likely_channels_first = shape[first_axis] != shape[second_axis] and (
        shape[second_axis] == shape[third_axis] or shape[first_axis] < shape[third_axis]
    )
    if is_board and shape[second_axis] != shape[third_axis]:
        is_likely_channels_first = shape[first_axis] < MIN_BOARD_SIDE
    is_channels_first = is_likely_channels_first if layout == "auto" else layout == "channels_first"
    axes = (
        (second_axis, third_axis, *frame_axes, first_axis)
        if is_channels_first
        else (first_axis, second_axis, *frame_axes, third_axis)
    )
    side, channels = min(shape[axes[0]], shape[axes[1]]), shape[axes[-1]]
    is_implausible = (
        side < MIN_BOARD_SIDE if is_board else side < MIN_IMAGE_SIDE or channels > MAX_CHANNELS
    )
    if layout == "auto" and is_implausible:
        return None
    return axes if side >= ARCHITECTURES[-1][0] else None


class ImageSpec(NamedTuple):
    """A Box that is treated as an image, with its `axes` as given by `infer_image_axes`."""

    space: spaces.Box
    axes: tuple[int, ...]
    may_be_tabular: bool = False
    """Whether its entries may have different units, and so need per-entry statistics."""

    def __hash__(self) -> int:
        """A static field of a module must be hashable, and a Box is not."""
        return hash((self.space.shape, self.axes))

    @classmethod
    def find_all(
        cls, codec: ObservationCodec, layout: ImageLayout, *, is_board: bool = False
    ) -> dict[str, Self]:
        """Returns the image fields of `codec`, keyed by field name."""
        box_leaves = [
            field.leaf for field in codec.fields if isinstance(field.leaf.space, spaces.Box)
        ]
        leaf_axes = [
            (leaf, infer_image_axes(leaf.space.shape, layout, is_board=is_board))
            for leaf in box_leaves
        ]
        is_layout_inferred = layout == "auto" and not is_board
        return {
            leaf.name: cls(
                leaf.space,
                axes,
                is_layout_inferred and leaf.space.dtype not in (np.uint8, np.bool_),
            )
            for leaf, axes in leaf_axes
            if axes
        }

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, width and channel count."""
        height, width, *channels = (self.space.shape[axis] for axis in self.axes)
        return height, width, math.prod(channels)

    @property
    def description(self) -> str:
        """The inferred layout in words. It is stored in run.json."""
        height, width, channels = self.shape
        layout = "channels_last" if self.axes[-1] == len(self.axes) - 1 else "channels_first"
        channel_description = f" with {channels} channels ({layout})" if len(self.axes) > 2 else ""
        return f"a picture {height} high and {width} wide{channel_description}"

    def to_nhwc(self, flat_images: Array) -> Array:
        """Returns `flat_images` with shape [batch, height, width, channels]."""
        transposed_images = flat_images.reshape(-1, *self.space.shape).transpose(
            0, *(axis + 1 for axis in self.axes)
        )
        return transposed_images.reshape(-1, *self.shape)


class ImageStatistics(NamedTuple):
    """The running statistics of each channel of an image, or of each entry if it may be tabular."""

    moments: Normaliser
    low: Float[Array, " channels"]
    high: Float[Array, " channels"]

    def update_statistics(self, pixels: Float[Array, "pixels channels"]) -> Self:
        old_moments = self.moments
        if pixels.dtype == jnp.uint8:
            # A uint8 value is never an outlier, however uniform the background has been.
            moments, is_discarded = old_moments.add_exact(pixels), jnp.bool_(False)
        else:
            radius = jnp.maximum(old_moments.radius, 2 * (self.high - self.low))
            pixels = old_moments.clip_outliers(pixels.astype(jnp.float32), radius)
            moments, is_discarded = old_moments.add_clipped(pixels)
        is_initial = is_discarded | (old_moments.sample_count == 0)
        low = jnp.minimum(jnp.where(is_initial, jnp.inf, self.low), pixels.min(0))
        high = jnp.maximum(jnp.where(is_initial, -jnp.inf, self.high), pixels.max(0))
        return type(self)(moments, low, high)

    def get_channel_normaliser(self) -> Normaliser:
        """Returns the per-channel normaliser, with its variance floored by the observed range.

        A uniform background gives a tiny standard deviation, so all objects would otherwise be
        clipped to the same value.
        """
        min_variance = ((self.high - self.low) / NORMALISED_LIMIT) ** 2
        return self.moments._replace(variance=jnp.maximum(self.moments.variance, min_variance))

    def get_entry_normaliser(self, channel_count: int) -> Normaliser:
        """Returns a normaliser that subtracts each entry's mean and uses its channel's scale.

        An entry whose range is small relative to that scale, as in tabular data with mixed units,
        is scaled by half its range instead. The statistics must be per entry.
        """
        fields = self.moments.mean, self.moments.variance, self.low, self.high
        mean, variance, low, high = (x.reshape(-1, channel_count) for x in fields)
        channel_variance = (variance + (mean - mean.mean(0, keepdims=True)) ** 2).mean(0)
        channel_variance = jnp.maximum(
            channel_variance, ((high.max(0) - low.min(0)) / NORMALISED_LIMIT) ** 2
        )[None]
        entry_variance = jnp.maximum(variance, ((high - low) / 2) ** 2)
        variance = jnp.where(
            entry_variance > 0, jnp.minimum(entry_variance, channel_variance), channel_variance
        )
        return self.moments._replace(variance=variance.ravel())


class ImageEncoder(eqx.Module):
    """Encodes one image field with strided convolutions, an optional ResNet and a dense layer."""

    convolutions: tuple[Convolution, ...]
    """Empty if the image is small enough to enter the ResNet directly."""
    resnet: ResNet | None
    dense: Linear
    norm: LayerNorm | None
    """Applied to the dense layer, before its activation."""
    spec: ImageSpec = eqx.field(static=True)

    def __init__(
        self, spec: ImageSpec, resnet: ResNetConfig | None = None, *, layer_norm: bool = False
    ):
        self.spec, shape, side, convolutions = spec, spec.shape, min(spec.shape[:2]), []
        layers: tuple[ConvolutionSpec, ...]
        _, layers, feature_size = next(entry for entry in ARCHITECTURES if side >= entry[0])
        if resnet:
            layers, feature_size = (
                _make_downsampling_layers(side, resnet.channels),
                RESNET_FEATURE_SIZE,
            )
        for layer in layers:
            kernel_shape, shape = layer.get_shapes(shape)
            convolutions.append(Convolution(kernel_shape, layer.stride))
        self.convolutions = tuple(convolutions)
        self.resnet = ResNet(resnet, shape[2]) if resnet else None
        self.dense = Linear(
            shape[0] * shape[1] * (resnet.channels if resnet else shape[2]), feature_size
        )
        self.norm = LayerNorm(feature_size) if layer_norm else None

    def init_statistics(self) -> ImageStatistics:
        size = math.prod(self.spec.shape) if self.spec.may_be_tabular else self.spec.shape[2]
        default_high = 255.0 if self.spec.space.dtype == jnp.uint8 else 1.0
        zeros, high = jnp.zeros(size), jnp.full(size, default_high)
        return ImageStatistics(Normaliser.init(size)._replace(variance=high**2), zeros, high)

    def update_statistics(
        self, statistics: ImageStatistics, flat_images: Float[Array, "time batch _"]
    ) -> ImageStatistics:
        flat_images = flat_images if self.spec.may_be_tabular else flat_images[::CHANNEL_STRIDE]
        return statistics.update_statistics(
            self.spec.to_nhwc(flat_images).reshape(-1, len(statistics.low))
        )

    def normalise_image(self, statistics: ImageStatistics, flat_images: Array) -> Array:
        pixels = self.spec.to_nhwc(flat_images)
        if not self.spec.may_be_tabular:
            return statistics.get_channel_normaliser()(pixels)
        normaliser = statistics.get_entry_normaliser(self.spec.shape[2])
        return normaliser(pixels.reshape(len(pixels), -1)).reshape(pixels.shape)

    def _fold_normaliser(self, statistics: ImageStatistics) -> Normaliser:
        """Returns the normaliser of the first layer's folded input."""
        stride = self.convolutions[0].stride
        if not self.spec.may_be_tabular:
            return statistics.get_channel_normaliser().tile_features(stride**2)
        normaliser = statistics.get_entry_normaliser(self.spec.shape[2])
        padding = [(0, 0), *((0, -side % stride) for side in self.spec.shape[:2]), (0, 0)]
        mean, variance = (
            fold_space_to_depth(
                jnp.pad(x.reshape(1, *self.spec.shape), padding, mode="edge"), stride
            )[0]
            for x in (normaliser.mean, normaliser.variance)
        )
        return normaliser._replace(mean=mean, variance=variance)

    def __call__(
        self, statistics: ImageStatistics, flat_images: Array
    ) -> Float[Array, "batch features"]:
        x = (
            self.spec.to_nhwc(flat_images)
            if self.convolutions
            else self.normalise_image(statistics, flat_images)
        )
        for index, convolution in enumerate(self.convolutions):
            x = fold_space_to_depth(x, convolution.stride)
            if index == 0:
                # Space-to-depth moves bytes, not floats. Fused with it, normalisation would not
                # be vectorised.
                x = self._fold_normaliser(statistics)(prevent_fusion(x))
            x = jax.nn.relu(convolution(x))
        weight, bias = self.dense.weight, self.dense.bias.T
        if self.resnet:
            features = apply_linear(weight, self.resnet(x).reshape(-1, len(x)))
            # Otherwise XLA fuses the transpose into the matmul and selects a slower routine.
            features = prevent_fusion(features).T + bias
        else:
            features = apply_wide_linear(x.reshape(len(x), -1), weight) + bias
        return jax.nn.relu(self.norm(features.T).T if self.norm else features)
