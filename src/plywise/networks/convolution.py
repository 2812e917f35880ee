"""Unpadded strided convolutions on arrays of shape [batch, height, width, channels]."""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from plywise.networks.cpu_kernels import Images, Kernel, convolve_unpadded
from plywise.networks.parameter_layout import declare_parameter

type ImageShape = tuple[int, int, int]


class ConvolutionSpec(NamedTuple):
    stride: int
    kernel_size: int
    """In units of `stride`: the kernel covers `stride * kernel_size` pixels per side."""
    output_channels: int

    def get_shapes(self, input_shape: ImageShape) -> tuple[tuple[int, ...], ImageShape]:
        """Returns the shapes of the kernel and of the output, for one image of `input_shape`."""
        (height, width, channels), (stride, size, output_channels) = input_shape, self
        return (size, size, stride * stride * channels, output_channels), (
            -(-height // stride) - size + 1,
            -(-width // stride) - size + 1,
            output_channels,
        )


def fold_space_to_depth(x: Images, stride: int) -> Images:
    """Moves each `stride` x `stride` block of pixels into the channels, padding bottom and right.

    A convolution with that stride then becomes a convolution with stride 1.
    """
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % stride), (0, -x.shape[2] % stride), (0, 0)))
    height, width = x.shape[1] // stride, x.shape[2] // stride
    blocks = x.reshape(len(x), height, stride, width, -1).swapaxes(2, 3)
    return blocks.reshape(len(x), height, width, -1)


class Convolution(eqx.Module):
    """A convolution with He initialisation, for images that are already folded by `stride`."""

    weight: Kernel
    bias: Float[Array, "1 1 1 outputs"]
    stride: int = eqx.field(static=True)

    def __init__(self, kernel_shape: tuple[int, ...], stride: int):
        self.weight = declare_parameter(kernel_shape, (2 / math.prod(kernel_shape[:-1])) ** 0.5)
        self.bias, self.stride = declare_parameter((1, 1, 1, kernel_shape[-1])), stride

    def __call__(self, folded_images: Images) -> Images:
        return convolve_unpadded(folded_images, self.weight) + self.bias
