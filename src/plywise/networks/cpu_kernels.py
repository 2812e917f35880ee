"""The matrix products and convolutions of all networks, with their CPU-specific implementations.

Every custom VJP of the networks is here. Other devices get plain `jnp`
and `lax` operations.

On a CPU, XLA's convolution is fast inside a loop only in the NHWC layout, and its own gradients use
other layouts. Both gradients are therefore written as forward convolutions. A layer with few input
channels uses patch extraction followed by a matmul (im2col) instead, a few images at a time.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from plywise.core.devices import prevent_fusion, uses_cpu_kernels
from plywise.core.precision import apply_product, is_full_precision, multiply_matrices

Images = Float[Array, "batch height width channels"]
Kernel = Float[Array, "side side channels outputs"]
Planes = Float[Array, "channels height width batch"]
MAX_BATCHED_WIDTH = 128
"""XLA's batched matmul saves kernels for layers up to this width, but is slower for wider ones."""
LARGE_BATCH_SIZE = 512
"""From this batch size, a few extra kernels cost less than the memory copies that they avoid."""
ASPECT_RATIO_THRESHOLD = 4
"""If a layer's input and output sizes differ by this factor, its backward pass is reordered."""
MAX_PATCH_FLOATS = 2**20
"""The approximate maximum number of patch values that are extracted at a time."""
MIN_NATIVE_CHANNELS = 16
"""XLA's convolution is vectorised over the input channels, so with fewer, im2col is faster."""
IMAGE_CHUNK_SIZE = 16
"""The number of images per step of a native kernel gradient, whose transposes stay in cache."""
_USE_NATIVE = contextvars.ContextVar("native", default=False)


@contextlib.contextmanager
def use_native_convolutions() -> Iterator[None]:
    """Selects XLA's convolution, for gradient-free programs that may run on another runtime."""
    token = _USE_NATIVE.set(True)
    try:
        yield
    finally:
        _USE_NATIVE.reset(token)


def _uses_float32_cpu_kernels() -> bool:
    return uses_cpu_kernels() and is_full_precision()


def _is_native_preferred() -> bool:
    return _USE_NATIVE.get() or not uses_cpu_kernels()


def apply_linear(
    weight: Float[Array, "*members outputs inputs"], features: Float[Array, "*members inputs batch"]
) -> Array:
    """Returns `weight @ features`."""
    if _uses_float32_cpu_kernels():
        return _apply_linear_on_cpu(weight, features)
    return multiply_matrices(weight, features)


def _compute_linear_vjp(inputs: tuple[Array, Array], output_gradient: Array) -> tuple[Array, Array]:
    # The standard gradient, with barriers: otherwise XLA fuses the transposes into the matmuls and
    # selects a slower routine.
    (weight, features), barrier = inputs, jax.lax.optimization_barrier
    output_gradient, transposed_weight = barrier(output_gradient), weight.mT
    if weight.ndim == 2 or features.shape[-1] < LARGE_BATCH_SIZE:
        (fan_out, fan_in), input_gradient = (
            weight.shape[-2:],
            barrier(transposed_weight) @ output_gradient,
        )
        # XLA repacks the second operand on every call, so the smaller matrix goes second.
        is_contracting, is_expanding = (
            fan_in >= ASPECT_RATIO_THRESHOLD * fan_out,
            fan_out >= ASPECT_RATIO_THRESHOLD * fan_in,
        )
        weight_gradient = (
            barrier(features @ output_gradient.mT).mT
            if is_contracting
            else output_gradient @ features.mT
        )
        return weight_gradient, barrier(input_gradient) if is_expanding else input_gradient
    if weight.shape[-2] == 1:
        # Padding with a zero output keeps these as matmuls, which XLA would fuse into slow loops.
        member_padding = [(0, 0)] * (weight.ndim - 2)
        transposed_weight, output_gradient = (
            jnp.pad(transposed_weight, [*member_padding, (0, 0), (0, 1)]),
            jnp.pad(output_gradient, [*member_padding, (0, 1), (0, 0)]),
        )
        output_gradient = barrier(output_gradient)
    # Map over the members, because only a batched matmul has to copy its transposed operand.
    operands = [x.reshape(-1, *x.shape[-2:]) for x in (output_gradient, features)]
    member_gradients = jax.lax.map(lambda pair: pair[0] @ pair[1].T, operands)
    return member_gradients[:, : weight.shape[-2]].reshape(weight.shape), barrier(
        transposed_weight
    ) @ output_gradient


_apply_linear_on_cpu = jax.custom_vjp(lambda weight, features: weight @ features)
_apply_linear_on_cpu.defvjp(
    lambda weight, features: (weight @ features, (weight, features)), _compute_linear_vjp
)


def apply_wide_linear(
    x: Float[Array, "batch inputs"], weight: Float[Array, "outputs inputs"]
) -> Array:
    """Returns `x @ weight.T`, in an order that is fast on a CPU when `weight` is large."""
    if _uses_float32_cpu_kernels():
        return _apply_wide_linear_on_cpu(x, weight)
    return multiply_matrices(x, weight.T)


def _multiply_weight_first(x: Array, weight: Array) -> Array:
    """Returns `x @ weight.T`. `weight` goes first, as XLA on CPU repacks the second operand."""
    return jax.lax.optimization_barrier(weight @ x.T).T


_apply_wide_linear_on_cpu = jax.custom_vjp(_multiply_weight_first)
_apply_wide_linear_on_cpu.defvjp(
    lambda x, weight: (_multiply_weight_first(x, weight), (x, weight)),
    lambda inputs, output_gradient: (
        output_gradient @ inputs[1],
        jax.lax.optimization_barrier(output_gradient.T) @ inputs[0],
    ),
)


def convolve_unpadded(x: Images, kernel: Kernel) -> Images:
    """Returns the unpadded stride-1 convolution of `x` with `kernel`."""
    if _is_native_preferred():
        return convolve_native(x, kernel)
    if x.shape[-1] < MIN_NATIVE_CHANNELS:
        return _convolve_by_patches(x, kernel)
    # Without the barrier, XLA computes `x` again for the backward pass.
    return _convolve_directly(lax.optimization_barrier(x), kernel)


def convolve_native(x: Images, kernel: Kernel, padding: int = 0) -> Images:
    """Returns XLA's stride-1 convolution of `x`, with `padding` zeros on each side."""
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding=[(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return apply_product(convolve, x, kernel)


def _extract_patches(x: Images, kernel_size: int) -> Float[Array, "positions inputs"]:
    batch_size, height, width, channels = x.shape
    image_index, row, column, kernel_row = np.ogrid[
        :batch_size, : height - kernel_size + 1, : width - kernel_size + 1, :kernel_size
    ]
    start_offsets = ((image_index * height + row + kernel_row) * width + column) * channels
    patch_rows = lax.gather(
        x.ravel(),
        start_offsets.reshape(-1, 1).astype(np.int32),
        lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,)),
        (kernel_size * channels,),
        mode="promise_in_bounds",
    )
    return patch_rows.reshape(-1, kernel_size * kernel_size * channels)


def _split_into_chunks(images: Images, kernel_size: int, x: Array) -> Array:
    """Splits the batch axis of `x` into equal chunks, sized for the patches of `images`."""
    # At least two chunks, or XLA removes the loop and recomputes `x` for every patch.
    max_chunk_size = max(
        1,
        min(
            len(x) // 2,
            MAX_PATCH_FLOATS // (kernel_size * kernel_size * math.prod(images.shape[1:])),
        ),
    )
    chunk_size = max(
        chunk_size for chunk_size in range(1, max_chunk_size + 1) if len(x) % chunk_size == 0
    )
    return x.reshape(-1, chunk_size, *x.shape[1:])


def _multiply_patches(x: Images, kernel: Kernel) -> Images:
    kernel_size, matrix = len(kernel), kernel.reshape(-1, kernel.shape[-1])
    outputs = lax.map(
        lambda chunk: multiply_matrices(_extract_patches(chunk, kernel_size), matrix),
        _split_into_chunks(x, kernel_size, x),
    )
    return outputs.reshape(len(x), x.shape[1] - kernel_size + 1, x.shape[2] - kernel_size + 1, -1)


def _compute_patch_kernel_gradient(x: Images, kernel: Kernel, output_gradient: Images) -> Kernel:
    kernel_size, output_channels = len(kernel), kernel.shape[-1]

    def accumulate_gradient(
        kernel_gradient: Array, chunk: tuple[Array, Array]
    ) -> tuple[Array, None]:
        # Otherwise XLA fuses the transpose into the matmul and selects a slower routine.
        transposed_gradient = lax.optimization_barrier(chunk[1].reshape(-1, output_channels).T)
        patches = _extract_patches(chunk[0], kernel_size)
        return kernel_gradient + multiply_matrices(transposed_gradient, patches), None

    chunks = (
        _split_into_chunks(x, kernel_size, x),
        _split_into_chunks(x, kernel_size, output_gradient),
    )
    kernel_gradient, _ = lax.scan(
        accumulate_gradient, jnp.zeros((output_channels, kernel.size // output_channels)), chunks
    )
    return kernel_gradient.T.reshape(kernel.shape)


def _convolve_zero_padded(x: Images, kernel: Kernel, padding: int) -> Images:
    """Like `convolve_native`, but also fast if `kernel` has more positions than `x`."""
    if math.prod(kernel.shape[:2]) <= math.prod(x.shape[1:3]):
        return convolve_native(x, kernel, padding)
    # Otherwise XLA swaps the operands, and falls back to a loop that is about 30 times slower.
    x = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    return convolve_native(lax.optimization_barrier(x), kernel)


def _correlate_over_batch(x: Images, output_gradient: Images) -> Kernel:
    """Returns the kernel's gradient, as a convolution whose channel axis is the batch axis.

    One operand needs its batch axis last. That transpose is slow, so it goes to the operand with
    fewer channels.
    """
    if x.shape[-1] <= output_gradient.shape[-1]:
        gradient = convolve_native(x.swapaxes(0, 3), jnp.moveaxis(output_gradient, 0, 2))
        return jnp.moveaxis(gradient, 0, 2)
    padding = x.shape[1] - output_gradient.shape[1]
    gradient = _convolve_zero_padded(output_gradient.swapaxes(0, 3), jnp.moveaxis(x, 0, 2), padding)
    return jnp.moveaxis(gradient[:, ::-1, ::-1], 0, 3)


def _compute_native_kernel_gradient(x: Images, kernel: Kernel, output_gradient: Images) -> Kernel:
    if len(x) % IMAGE_CHUNK_SIZE or len(x) == IMAGE_CHUNK_SIZE:
        return _correlate_over_batch(x, output_gradient)
    return lax.scan(
        lambda total, chunk: (total + _correlate_over_batch(*chunk), None),
        jnp.zeros_like(kernel),
        [array.reshape(-1, IMAGE_CHUNK_SIZE, *array.shape[1:]) for array in (x, output_gradient)],
    )[0]


def _make_convolution(
    convolve: Callable[[Images, Kernel], Images],
    compute_kernel_gradient: Callable[[Images, Kernel, Images], Kernel],
) -> Callable[[Images, Kernel], Images]:
    """Returns `convolve` with a custom VJP.

    `compute_kernel_gradient` takes `x`, the kernel and the output gradient.
    """

    def compute_vjp(inputs: tuple[Images, Kernel], gradient: Images) -> tuple[Images, Kernel]:
        (x, kernel), gradient = inputs, lax.optimization_barrier(gradient)
        flipped_kernel = lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))
        input_gradient = _convolve_zero_padded(gradient, flipped_kernel, len(kernel) - 1)
        return input_gradient, compute_kernel_gradient(x, kernel, gradient)

    function = jax.custom_vjp(lambda *inputs: convolve(*inputs))
    function.defvjp(lambda x, kernel: (convolve(x, kernel), (x, kernel)), compute_vjp)
    return function


_convolve_by_patches = _make_convolution(_multiply_patches, _compute_patch_kernel_gradient)
_convolve_directly = _make_convolution(convolve_native, _compute_native_kernel_gradient)


def _shift_planes(x: Planes, axis: int, kernel_index: int) -> Planes:
    """Returns the input of the kernel position `kernel_index` along `axis`, padded with zeros."""
    padding = [
        (1 - kernel_index, kernel_index - 1, 0) if index == axis else (0, 0, 0)
        for index in range(x.ndim)
    ]
    return lax.pad(x, jnp.float32(0), padding)


def extract_padded_patches(x: Planes, kernel_size: int, axes: tuple[int, ...]) -> Array:
    """Returns the zero-padded patches of `x` along `axes`, as [patch values, positions]."""
    for axis in axes:
        # Without the barrier, XLA recomputes `x` for every shifted copy.
        x = prevent_fusion(x)
        x = jnp.concatenate([_shift_planes(x, axis, index) for index in range(kernel_size)])
    return x.reshape(len(x), -1)


def convolve_padded(
    x: Planes, weight: Float[Array, "outputs 9*channels"], bias: Float[Array, "outputs 1"]
) -> Planes:
    """Returns the 3 x 3 convolution of `x`, zero-padded to preserve the size.

    On a CPU, the inputs are shifted along the width and the products along the height, which needs
    a third of the memory traffic of extracting full patches.
    """
    (channels, *shape), output_channels, bias = x.shape, len(weight), bias[..., None, None]
    if _is_native_preferred():
        padded_images = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))).swapaxes(0, 3)
        return (
            convolve_native(padded_images, weight.T.reshape(3, 3, channels, -1)).swapaxes(0, 3)
            + bias
        )
    weight = weight.reshape(output_channels, 3, -1).swapaxes(0, 1).reshape(3 * output_channels, -1)
    rows = apply_linear(weight, extract_padded_patches(x, 3, (2,))).reshape(3, -1, *shape)
    return sum((_shift_planes(rows[index], 1, index) for index in range(3)), bias)
