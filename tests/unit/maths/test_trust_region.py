"""The natural gradient step and its backtracking line search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plywise.maths.trust_region import take_trust_region_step


@pytest.mark.parametrize(("quartic_weight", "fraction"), [(0.0, 1.0), (3.0, 0.5), (1e9, 0.0)])
def test_trust_region_step_backtracks_along_the_natural_gradient(quartic_weight, fraction):
    fisher, gradient = np.float32([[4, 1], [1, 2]]), np.float32([1, -3])

    def compute_divergence(x):
        quadratic = 0.5 * x @ fisher @ x
        return 0.99 * quadratic + quartic_weight * quadratic**2

    options = {"damping": 0.0, "conjugate_steps": 10, "backtracks": 4, "backtrack_rate": 0.5}

    # Without the quartic term, rounding alone would decide whether the full step is accepted.
    def compute_reduced_divergence(x):
        return compute_divergence(x) - 1e-3 * (x @ x) ** 2

    step = jax.jit(
        lambda x: take_trust_region_step(
            lambda x: x @ gradient, compute_reduced_divergence, x, kl_limit=0.5, **options
        )
    )
    natural_gradient = np.linalg.solve(0.99 * fisher, gradient)
    result = step(jnp.zeros(2))
    assert result.fraction == fraction and result.divergence <= 0.5
    expected = -fraction * natural_gradient / np.sqrt(natural_gradient @ gradient)
    np.testing.assert_allclose(result.parameters, expected, rtol=1e-4)
