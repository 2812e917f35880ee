"""Convolution implementations, checked against `jax.lax`."""

import jax
import jax.numpy as jnp
import numpy as np
from random_arrays import sample_normal

from plywise.networks import convolution, cpu_kernels


def test_space_to_depth_convolution_equals_strided_convolution():
    x, kernel, cotangent = (
        sample_normal(4, 9, 12, 3),
        sample_normal(4, 4, 3, 5),
        sample_normal(4, 4, 5, 5),
    )

    def apply_folded_convolution(convolve, x, kernel):
        return convolve(
            convolution.fold_space_to_depth(x, 2),
            convolution.fold_space_to_depth(kernel.transpose(3, 0, 1, 2), 2).transpose(1, 2, 3, 0),
        )

    def apply_strided_convolution(_, x, kernel):
        layouts = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (2, 2), ((0, 1), (0, 0)), None, None, layouts
        )

    def compute_value_and_gradients(function, convolve):
        value, apply_vjp = jax.vjp(lambda *arguments: function(convolve, *arguments), x, kernel)
        return jnp.concatenate([part.ravel() for part in (value, *apply_vjp(cotangent))])

    compute_value_and_gradients = jax.jit(compute_value_and_gradients, static_argnums=(0, 1))
    for convolve in (cpu_kernels.convolve_unpadded, cpu_kernels.convolve_native):
        np.testing.assert_allclose(
            compute_value_and_gradients(apply_folded_convolution, convolve),
            compute_value_and_gradients(apply_strided_convolution, None),
            atol=1e-4,
        )
