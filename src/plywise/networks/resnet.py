"""A residual network of 3 x 3 convolutions (He et al., 2016) that preserves the image size.

Activations have the batch axis last, so that a shift copies long contiguous rows.
"""

from typing import NamedTuple

import equinox as eqx
import jax

from plywise.networks.cpu_kernels import Images, Planes, convolve_padded, extract_padded_patches
from plywise.networks.mlp import Linear

KERNEL_SIZE, PATTERN_KERNEL_SIZE = 3, 4
PATTERN_THRESHOLD = 0.7
"""The initial activation threshold of a pattern detector.

The response above it is squared, which favours complete matches; a plain ReLU would be linear in
the number of matching cells.
"""
MEAN_RELU_OUTPUT = 0.4
"""The mean of a rectified standard normal. Subtracting it centres the next layer's inputs."""


class ResNetConfig(NamedTuple):
    channels: int
    blocks: int
    patterns: int = 0
    """The number of 4 x 4 pattern detectors that replace the first convolution, if nonzero."""


class ResNet(eqx.Module):
    """Each convolution is a `Linear` layer over the flattened patches of its input."""

    detectors: Linear | None
    stem: Linear
    """The first convolution, or the 1 x 1 projection of the responses of `detectors`."""
    blocks: tuple[tuple[Linear, Linear], ...]

    def __init__(self, config: ResNetConfig, input_channels: int):
        (channels, block_count, patterns), he_scale = config, 2**0.5
        pattern_size = PATTERN_KERNEL_SIZE**2 * input_channels
        self.detectors = (
            Linear(pattern_size, patterns, scale=he_scale, initial_bias=-PATTERN_THRESHOLD)
            if patterns
            else None
        )
        self.stem = Linear(patterns or KERNEL_SIZE**2 * input_channels, channels, scale=he_scale)
        # Each block is initialised to the identity, which stabilises depth without normalisation.
        sizes = KERNEL_SIZE**2 * channels, channels
        self.blocks = ((Linear(*sizes, scale=he_scale), Linear(*sizes, scale=0)),) * block_count

    def __call__(self, images: Images) -> Planes:
        def apply_convolution(layer: Linear, x: Planes) -> Planes:
            return convolve_padded(x, layer.weight, layer.bias)

        x = images.swapaxes(0, 3)
        if self.detectors:
            # Full patches are small relative to the detectors' responses.
            patches = extract_padded_patches(x, PATTERN_KERNEL_SIZE, (2, 1))
            projected_responses = self.stem(jax.nn.relu(self.detectors(patches)) ** 2)
            x = jax.nn.relu(projected_responses).reshape(-1, *x.shape[1:]) - MEAN_RELU_OUTPUT
        else:
            x = jax.nn.relu(apply_convolution(self.stem, x))
        for first_layer, second_layer in self.blocks:
            x = jax.nn.relu(
                x + apply_convolution(second_layer, jax.nn.relu(apply_convolution(first_layer, x)))
            )
        return x
