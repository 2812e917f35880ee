"""Batch normalisation and batch renormalisation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from module_helpers import fill_with

from plywise.networks.normalisation import EPSILON, BatchNorm, BatchNormState


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.slow
def test_batch_normalisation_matches_hand_computed_values(renormalise):
    norm = fill_with(BatchNorm(2, renormalise=renormalise), jnp.zeros(2))
    x = jnp.array([[1.0, 100.0], [5.0, 120.0]])
    running_moments = BatchNormState(
        jnp.float32(1000), jnp.array([1.0, 0.0]), jnp.array([16.0, 1.0])
    )
    y, updated_moments = norm(x, running_moments, training=True)
    # Ratios 2 / 4 and 10 / 1, clipped to 3. Shifts (3 - 1) / 4 and 110 / 1, clipped to 5.
    expected = [[0, 2], [1, 8]] if renormalise else [[-1, -1], [1, 1]]
    np.testing.assert_allclose(y, expected, atol=2 * EPSILON)
    np.testing.assert_allclose(updated_moments[1:], [[1.02, 1.1], [15.88, 1.99]], rtol=1e-5)
    inference_output, unchanged_moments = norm(x, running_moments, training=False)
    np.testing.assert_allclose(inference_output, [[0, 100], [1, 120]], rtol=EPSILON)
    scaled_output, _ = fill_with(norm, jnp.float32([1, -1]))(x, running_moments, training=False)
    np.testing.assert_allclose(scaled_output, [[0, 0], [2, 0]], rtol=EPSILON)
    assert unchanged_moments is running_moments
    # The corrections carry no gradient, so shifting a whole batch changes nothing.
    gradient = jax.grad(lambda x: norm(x, running_moments, training=True)[0].sum())(x)
    np.testing.assert_allclose(gradient, 0, atol=1e-5)
