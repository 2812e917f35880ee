"""Samples uniformly random legal actions, for NumPy or traced JAX masks."""

from typing import Protocol

import numpy as np

from plywise.core.action_codec import ActionCodec
from plywise.core.types import NumpyOrJaxArray


class RandomGenerator(Protocol):
    """The methods of `numpy.random.Generator` that a traced generator also has."""

    def random(self, size: tuple[int, ...], /) -> NumpyOrJaxArray: ...

    def uniform(self, low: float, high: float, size: tuple[int, ...], /) -> NumpyOrJaxArray: ...


def sample_legal_indices[Values: NumpyOrJaxArray](
    masks: Values, generator: RandomGenerator
) -> Values:
    """Returns a uniformly random legal index along the last axis of `masks`."""
    scores = generator.random(masks.shape)
    return scores.__array_namespace__().where(masks, scores, -1).argmax(-1).astype(np.int32)


def sample_random_actions[Values: NumpyOrJaxArray](
    codec: ActionCodec, masks: Values, generator: RandomGenerator
) -> Values:
    """Returns one encoded action per row of `masks`, uniform over the legal values and bounds."""
    xp = masks.__array_namespace__()
    component_masks = xp.split(masks, np.cumsum(codec.sizes, dtype=int), axis=1)[:-1]
    indices = xp.asarray([sample_legal_indices(mask, generator) for mask in component_masks])
    continuous_actions = generator.uniform(-1, 1, (len(masks), codec.dimensions))
    # `generator` returns arrays of the same library as `masks`.
    return codec.join_components(  # type: ignore[type-var, return-value]
        indices.reshape(len(component_masks), len(masks)).T, continuous_actions.astype(np.float32)
    )
