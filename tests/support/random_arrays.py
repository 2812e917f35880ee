"""Deterministic random arrays for tests."""

import numpy as np


def sample_normal(*shape, seed=0):
    return np.float32(np.random.default_rng([seed, *shape]).normal(size=shape))
