"""Fills the declared parameters of a module with test values."""

import jax
import numpy as np


def fill_randomly(module):
    """Returns `module` with standard normal arrays substituted for its parameter specs."""
    generator = np.random.default_rng(0)
    return jax.tree.map(lambda spec: np.float32(generator.normal(size=spec.shape)), module)


def fill_with(module, *arrays):
    """Returns `module` with `arrays` as its leaves, in order."""
    return jax.tree.structure(module).unflatten(arrays)
