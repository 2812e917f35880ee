"""Fixed novelty features, computed from a batch of encoded observations."""

import math
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from plywise.core.errors import UsageError
from plywise.core.spec import Spec
from plywise.networks.image_encoder import ImageSpec

FeatureExtractor = Callable[[Array], Int[Array, "batch features"]]
ImageFields = dict[str, ImageSpec]

DEFAULT_CELL_COUNT = 21
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def _get_cell_centres(pixel_count: int, cell_count: int) -> slice:
    """Returns the centre pixels of `cell_count` equal cells, centred along one image axis."""
    cell_size = max(1, pixel_count // cell_count)
    start_index = max(0, pixel_count - cell_size * cell_count) // 2
    return slice(start_index + cell_size // 2, start_index + cell_size * cell_count, cell_size)


def make_cell_colour_extractor(
    cell_count: int, spec: Spec, images: ImageFields
) -> FeatureExtractor:
    """Returns an extractor of the colour at the centre of each image cell.

    Each value of a non-image field is a feature itself.
    """

    def extract_features(observations: Array) -> Array:
        field_features = []
        for field, field_values in spec.observations.split_fields(observations):
            # Adding 0.0 maps -0.0 to 0.0, so that both have the same bit pattern.
            values = field_values if field.in_bytes else (field_values + 0.0).view(jnp.int32)
            if image := images.get(field.leaf.name):
                height, width, channels = image.shape
                colours = image.to_nhwc(values)[
                    :, _get_cell_centres(height, cell_count), _get_cell_centres(width, cell_count)
                ]
                colours = colours.astype(jnp.uint32)
                # The hash is exact for up to four uint8 channels. Otherwise, collisions are rare.
                hash_weights = np.array(
                    [pow(257, channel, 2**32) for channel in range(channels)], np.uint32
                )
                if not field.in_bytes:
                    colours ^= colours >> 16
                values = (
                    (colours * hash_weights[None, None, None]).sum(-1, np.uint32).view(jnp.int32)
                )
            field_features.append(values.astype(jnp.int32).reshape(len(observations), -1))
        return jnp.concatenate(field_features, axis=-1)

    return extract_features


def make_tile_mean_extractor(
    tiles: int | Literal["auto"], level_count: int, spec: Spec, images: ImageFields
) -> FeatureExtractor:
    """Returns an extractor of each tile's mean grey value, quantised to `level_count` levels."""
    if not images:
        raise UsageError(
            f"pi-HIW requires an image observation, got {spec.observation_space}; use pi-iw, or "
            "set image_layout if the observation is a small image"
        )
    min_side = min(min(image.shape[:2]) for image in images.values())
    if tiles == "auto":
        # Use enough tiles that one white grid cell changes a tile's mean by two levels.
        cells_per_side = min_side / max(1, min_side // spec.cells) if spec.cells else 0
        tiles = min(min_side, max(2, math.ceil(cells_per_side * (2 / level_count) ** 0.5)))
    if tiles > min_side:
        raise UsageError(f"tiles must be at most the image's shorter side, {min_side}; got {tiles}")

    def make_pooling_matrix(pixel_count: int) -> np.ndarray:
        is_in_tile = (
            np.arange(pixel_count)[None] * tiles // pixel_count == np.arange(tiles)[:, None]
        )
        return (is_in_tile / is_in_tile.sum(1, keepdims=True)).astype(np.float32)

    def extract_features(observations: Array) -> Array:
        field_features = []
        for field, field_values in spec.observations.split_fields(observations):
            if image := images.get(field.leaf.name):
                height, width, channels = image.shape
                channel_weights = np.array(
                    LUMA_WEIGHTS if channels == 3 else [1 / channels] * channels, np.float32
                )
                pixels = (
                    image.to_nhwc(field_values)
                    .astype(jnp.float32)
                    .reshape(len(observations), height, -1)
                )
                row_means = (make_pooling_matrix(height)[None] @ pixels).reshape(
                    len(observations), tiles, width, channels
                )
                grey_values = (row_means @ channel_weights) @ make_pooling_matrix(width).T
                # uint8 images are in [0, 255]. Other images are assumed to be in [0, 1].
                scale = level_count / 256 if field.in_bytes else level_count - 1
                # The offset keeps rounding errors from flooring an exact level to the one below.
                field_features.append(
                    jnp.floor(grey_values * scale + 1e-3)
                    .astype(jnp.int32)
                    .reshape(len(observations), -1)
                )
        return jnp.concatenate(field_features, axis=-1)

    return extract_features
