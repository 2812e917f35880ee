"""Normalisation of image observations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise.networks.image_encoder import ImageEncoder, ImageSpec


def test_small_objects_on_a_uniform_background_keep_their_contrast():
    encoder, image = (
        ImageEncoder(ImageSpec(spaces.Box(0, 255, (40, 40), np.uint8), (0, 1))),
        np.zeros(1600),
    )
    image[:2] = 128, 255
    statistics = jax.jit(encoder.update_statistics)(encoder.init_statistics(), np.uint8([[image]]))
    dim_value, bright_value = (
        statistics.get_channel_normaliser()(jnp.float32([[128], [255]])).ravel().tolist()
    )
    assert bright_value - dim_value == pytest.approx(127 / 25.5)
