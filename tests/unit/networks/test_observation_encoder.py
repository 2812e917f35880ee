"""Normalisation of two-dimensional float observations."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from module_helpers import fill_randomly

from plywise.core.spec import Spec
from plywise.networks.observation_encoder import ObservationEncoder

UNIT_BOX = spaces.Box(-1, 1, (1,))


def test_float_table_is_normalised_per_column_and_an_image_keeps_relative_brightness():
    space = spaces.Box(-np.inf, np.inf, (33, 32))
    spec = Spec(observation_space=space, action_space=UNIT_BOX)
    encoder = fill_randomly(ObservationEncoder(spec, "auto", normalise=True, memory_size=0))

    @jax.jit
    def normalise_images(arrays):
        rows = arrays.reshape(len(arrays), -1)
        statistics = encoder.update_statistics(encoder.init_statistics(), rows[:, None])
        (_, normalised_images), *_ = encoder.encode_by_field(statistics, rows).values()
        return normalised_images.reshape(arrays.shape)

    tables, images = np.zeros((2, 64, 33, 32), np.float32)
    signs = np.resize([-1, 1], 64)
    tables[:, :, 0] = np.random.default_rng(0).normal(1e4, 100, (64, 33))
    tables[:, :, 1] = 0.01 * signs[:, None]
    np.testing.assert_allclose(normalise_images(tables)[:, 5, 1], signs, atol=1e-3)
    images[0, 3, 3], images[1, 9, 9] = 0.5, 1
    normalised_images = normalise_images(images)
    assert float(normalised_images[1, 9, 9] / normalised_images[0, 3, 3]) == pytest.approx(2)
