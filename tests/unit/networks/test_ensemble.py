"""Ensemble outputs and gradients, checked against separate MLPs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_arrays import sample_normal

from plywise.networks.ensemble import MIN_SHARED_INPUT_SIZE, Ensemble, rescale_ensemble
from plywise.networks.parameter_layout import ParameterLayout

KEY = jax.random.key(0)


@pytest.mark.parametrize("width", [5, 130], ids=["batched", "sequential"])
def test_ensemble_output_gradient_and_rescaling_match_separate_networks(width):
    ensemble = Ensemble([3, width, 2], 2, "tanh", output_scale=1.0)
    layout, x = ParameterLayout(ensemble), sample_normal(4, 3)
    vector = 0.3 * sample_normal(*jax.eval_shape(layout.init, KEY).vector.shape)

    def apply_ensemble(vector):
        return layout.unflatten_parameters(vector)(x)

    def apply_reference(vector):
        (first_weight, first_bias), (last_weight, last_bias) = (
            [
                jnp.stack(parts).reshape(2, *parts[0].shape[-2:])
                for parts in zip(*map(jax.tree.leaves, layer), strict=True)
            ]
            for layer in layout.unflatten_parameters(vector).layers
        )
        hidden_activations = jnp.tanh(jnp.einsum("mhi,bi->mbh", first_weight, x) + first_bias.mT)
        return jnp.einsum("moh,mbh->mbo", last_weight, hidden_activations) + last_bias.mT

    actual, expected = (
        jax.jit(jax.value_and_grad(lambda v, f=f: (f(v) ** 3).sum()))(vector)
        for f in (apply_ensemble, apply_reference)
    )
    np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), rtol=1e-3, atol=1e-3)
    factors, shifts = np.float32([1, 3]), np.float32([0, -2])
    original_output, rescaled_output = jax.jit(
        lambda v: (
            apply_ensemble(v),
            apply_ensemble(rescale_ensemble(layout, v, lambda module: module, factors, shifts)),
        )
    )(jax.eval_shape(layout.init, KEY).replace_vector(vector))
    np.testing.assert_allclose(
        rescaled_output, [original_output[0], 3 * original_output[1] - 2], atol=1e-4
    )


@pytest.mark.parametrize("width", [8, 130], ids=["batched", "sequential"])
@pytest.mark.slow
def test_split_inputs_equal_their_concatenation(width):
    ensemble = Ensemble([MIN_SHARED_INPUT_SIZE + 2, width, 1], 2, "relu", output_scale=1.0)
    layout, x, extra_inputs = (
        ParameterLayout(ensemble),
        sample_normal(4, MIN_SHARED_INPUT_SIZE),
        sample_normal(4, 2),
    )
    vector = 0.3 * sample_normal(*jax.eval_shape(layout.init, KEY).vector.shape)

    def compute_gradients(prepare_inputs):
        def compute_loss(vector, x, extra_inputs):
            return (
                layout.unflatten_parameters(vector)(*prepare_inputs(x, extra_inputs)) ** 2
            ).sum()

        result = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))(vector, x, extra_inputs)
        return np.hstack(list(map(np.ravel, jax.tree.leaves(result))))

    expected = compute_gradients(lambda *parts: [jnp.hstack(parts)])
    np.testing.assert_allclose(
        compute_gradients(lambda *parts: parts), expected, rtol=1e-3, atol=1e-3
    )
