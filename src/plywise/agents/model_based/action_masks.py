"""Action masks in a model: the classifier's training rows, and masks sampled from its output.

A stored mask that allows no action is unknown: it comes from an offline dataset without masks, or
from a checkpoint that stored none.
"""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpy.typing import NDArray

from plywise.agents.model_based.data_filter import Dataset
from plywise.core.action_codec import ActionCodec
from plywise.core.timestep import Transition
from plywise.networks.observation_encoder import encode_action_features
from plywise.replay.transition_buffer import StepBatch

ActionMasks = Bool[Array, "rows values"]
MIN_PROBABILITY = 0.02
"""A probability this close to 0 or 1 is rounded, so that a deterministic mask is never violated."""


def is_mask_known(masks: ActionMasks) -> Bool[Array, " rows"]:
    return masks.any(-1)


def mark_absent_masks(transitions: Transition) -> Transition:
    """Marks the masks of an offline dataset as unknown if none of them has an illegal action."""
    has_masks = ~(transitions.action_mask.all() & transitions.next_action_mask.all())
    return transitions._replace(
        action_mask=transitions.action_mask & has_masks,
        next_action_mask=transitions.next_action_mask & has_masks,
    )


def fill_unknown_masks(codec: ActionCodec, steps: StepBatch, has_masks: Array) -> ActionMasks:
    """Returns `steps.action_mask` with each unknown mask replaced.

    If `has_masks` is true, the replacement allows only the action that was taken. Otherwise it
    allows every action.
    """
    is_taken = encode_action_features(codec, steps.action)[:, : sum(codec.sizes)] > 0
    is_known = is_mask_known(steps.action_mask)[:, None]
    return jnp.where(is_known, steps.action_mask, is_taken | ~has_masks)


def find_masked_values(dataset: Dataset) -> Bool[Array, " values"]:
    """Returns which discrete action values a known mask in `dataset` marks as illegal."""
    masks, is_valid = _stack_masks(dataset)
    return (~masks & is_valid[:, None]).any(0)


def _interleave_rows(*pair: Array) -> Array:
    return jnp.stack(pair, axis=1).reshape(-1, *pair[0].shape[1:])


def _stack_masks(dataset: Dataset) -> tuple[ActionMasks, Bool[Array, " rows"]]:
    """Returns each step's mask and next mask, interleaved, and which of them are valid."""
    steps = dataset.steps
    masks = _interleave_rows(steps.action_mask, steps.next_action_mask)
    is_valid = _interleave_rows(dataset.is_valid, dataset.is_valid & ~steps.terminated)
    return masks, is_valid & is_mask_known(masks)


def make_observation_inputs(codec: ActionCodec, observation: Array | NDArray) -> Array:
    """Returns the classifier's inputs for an observation with no previous step or action."""
    zero_action = jnp.zeros((len(observation), codec.feature_size))
    return jnp.concatenate([observation, zero_action, observation], axis=1)


def make_training_rows(codec: ActionCodec, dataset: Dataset) -> tuple[Array, Array, Array]:
    """Returns inputs, labels and validity, in two rows per step: its mask, and its next mask."""
    steps = dataset.steps
    features = encode_action_features(codec, steps.action)
    step_inputs = jnp.concatenate([steps.observation, features, steps.next_observation], axis=1)
    inputs = _interleave_rows(make_observation_inputs(codec, steps.observation), step_inputs)
    masks, is_valid = _stack_masks(dataset)
    return inputs, masks.astype(jnp.float32), is_valid


def sample_masks(
    codec: ActionCodec, probabilities: Float[Array, "rows values"], key: PRNGKeyArray
) -> ActionMasks:
    """Samples each value independently. Each action component has at least one legal value."""
    low, high = MIN_PROBABILITY, 1 - MIN_PROBABILITY
    thresholds = jax.random.uniform(key, probabilities.shape, jnp.float32, low, high)
    boundaries = list(itertools.accumulate(codec.sizes[:-1]))
    components = jnp.split(probabilities / thresholds, boundaries, axis=1)
    return jnp.concatenate([x >= x.max(1, keepdims=True).clip(max=1) for x in components], axis=1)
