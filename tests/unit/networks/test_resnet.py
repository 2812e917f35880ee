"""The residual network against XLA's convolutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from module_helpers import fill_randomly

from plywise.networks.resnet import ResNet, ResNetConfig


@pytest.mark.parametrize(("backend", "pattern_count"), [("cpu", 0), ("gpu", 0), ("cpu", 5)])
@pytest.mark.slow
def test_resnet_outputs_and_gradients_match_xla_convolutions(backend, pattern_count, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    generator = np.random.default_rng(0)
    resnet = fill_randomly(ResNet(ResNetConfig(3, 1, pattern_count), 2))
    images = np.float32(generator.normal(size=(4, 5, 6, 2)))

    def apply_reference(resnet, x):
        layers = [resnet.detectors or resnet.stem, resnet.stem, *resnet.blocks[0]]

        def apply_convolution(layer, x, kernel_size=3):
            kernel = layer.weight.reshape(len(layer.weight), kernel_size, kernel_size, -1)
            layouts = "NHWC", "OHWI", "NHWC"
            output = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layouts)
            return output + layer.bias.reshape(1, 1, 1, -1)

        x = jax.nn.relu(apply_convolution(layers[0], x, 4 if pattern_count else 3))
        x = jax.nn.relu(apply_convolution(layers[1], x**2, 1)) - 0.4 if pattern_count else x
        x = jax.nn.relu(
            x + apply_convolution(layers[-1], jax.nn.relu(apply_convolution(layers[-2], x)))
        )
        return x.swapaxes(0, 3)

    def compute_output_and_gradients(network):
        features, vjp = jax.vjp(network, resnet, images)
        return ravel_pytree(
            (features, vjp(jnp.cos(jnp.arange(features.size).reshape(features.shape))))
        )[0]

    actual, expected = (
        jax.jit(compute_output_and_gradients, static_argnums=0)(x)
        for x in (ResNet.__call__, apply_reference)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-2)
