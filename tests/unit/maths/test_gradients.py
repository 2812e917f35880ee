"""Gradient scaling."""

import jax

from plywise.maths.gradients import scale_gradient


def test_scale_gradient_preserves_the_value():
    assert jax.value_and_grad(lambda x: scale_gradient(x, 0.25) ** 2)(2.0) == (4, 1)
