"""Computes the fields that format 1 did not store, or stored with a different meaning."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.pytree import Arrays, flatten_to_arrays
from plywise.core.spec import Spec
from plywise.maths.running_statistics import MAX_MAGNITUDE, NORMALISED_LIMIT
from plywise.networks.image_encoder import ImageSpec


class StoredNode(NamedTuple):
    """A node of a stored pytree. Array names are relative to the node, and start with a slash."""

    arrays: Arrays
    """The arrays of the fields that both formats have, with their format 2 names."""
    format_1_arrays: Arrays
    latest_nodes: Mapping[str, Arrays]
    """The `arrays` of the most recently converted node of each class."""
    options: Mapping[str, Any]
    spec: Spec


def _make_outlier_state(prefix: str, arrays: Arrays) -> Arrays:
    """Returns the new fields of a `Normaliser`. Non-constant features keep their statistics."""
    has_varied = (arrays[f"{prefix}/sample_count"] > 0) & (arrays[f"{prefix}/variance"] > 0)
    return {
        f"{prefix}/last_value": arrays[f"{prefix}/mean"],
        f"{prefix}/varying_count": np.array(has_varied * MAX_MAGNITUDE, np.float32),
    }


def _expand_tabular_statistics(node: StoredNode) -> Arrays:
    """Repeats each channel's statistics for all its pixels, for an image that may be tabular."""
    layout, spec = node.options.get("image_layout", "auto"), node.spec
    images = ImageSpec.find_all(spec.observations, layout, is_board=spec.players > 1)
    expanded_arrays = {}
    for index, image in enumerate(images.values()):
        pixel_count = image.shape[0] * image.shape[1]
        for name, array in node.arrays.items():
            if image.may_be_tabular and name.startswith(f"/images/{index}/"):
                is_count = name.endswith("/sample_count")
                expanded_arrays[name] = (
                    np.array(array / pixel_count) if is_count else np.tile(array, pixel_count)
                )
    return expanded_arrays


def _broadcast_tabular_variance(node: StoredNode) -> Arrays:
    """Sets each variance of pi-IW's tabular inputs to their shared variance of format 1."""
    variances, layout = {}, node.options.get("image_layout", "auto")
    for name, image in ImageSpec.find_all(node.spec.observations, layout).items():
        if image.may_be_tabular and f"/inputs/{name}/mean" in node.arrays:
            mean, variance = (node.arrays[f"/inputs/{name}/{x}"] for x in ("mean", "variance"))
            shared_variance = max(variance.max(), (np.abs(mean).max() / 4) ** 2)
            variances[f"/inputs/{name}/variance"] = np.full_like(variance, shared_variance)
    return variances


def _make_action_scale(node: StoredNode) -> Arrays:
    zeros = np.zeros(node.spec.actions.dimensions, np.float32)
    return {"/action_scale/log_factor": zeros, "/action_scale/correlation": zeros}


def _make_reward_statistics(
    sample_count: NDArray | float,
    mean_square: NDArray | float,
    min_reward: NDArray | float,
    max_reward: NDArray | float,
) -> Arrays:
    """Returns a learner's `RewardStatistics` with this mean square and range, and no offset."""
    prefix, reward_range = "/reward_statistics", np.float32([min_reward, max_reward])
    arrays = {
        f"{prefix}/moments/sample_count": np.array(sample_count, np.float32),
        f"{prefix}/moments/mean": np.zeros((), np.float32),
        f"{prefix}/moments/variance": np.array(mean_square, np.float32),
        f"{prefix}/termination_rate": np.zeros((), np.float32),
        f"{prefix}/clipped_range": reward_range,
        f"{prefix}/recurring_range": reward_range,
        f"{prefix}/raw_bounds": np.full((2, 2), -MAX_MAGNITUDE, np.float32),
    }
    return arrays | _make_outlier_state(f"{prefix}/moments", arrays)


def _convert_group_rewards(node: StoredNode) -> Arrays:
    names = "seen", "mean_square", "lowest", "highest"
    fields = [node.format_1_arrays[f"/paid/{name}"] for name in names]
    return _make_reward_statistics(*fields) | {"/support": np.float32(fields[2:])}


def _convert_off_policy_rewards(node: StoredNode) -> Arrays:
    # The stored value included the curiosity bonus, which the agent now adds itself.
    bonus = np.float32(node.options["curiosity_weight"] if node.options.get("curiosity") else 0)
    mean_square = np.maximum(node.format_1_arrays["/mean_square_reward"] - bonus**2, 0)
    sample_count = node.latest_nodes["OffPolicyActorState"]["/steps"] * (mean_square > 0)
    # The range was not stored, but no reward exceeds the root of the sum of squares.
    reward_bound = np.sqrt(mean_square) * max(np.sqrt(sample_count), NORMALISED_LIMIT)
    statistics = _make_reward_statistics(sample_count, mean_square, -reward_bound, reward_bound)
    return statistics | {"/reward_statistics/recurring_range": np.zeros(2, np.float32)}


def _make_ranges_and_mask_classifier(node: StoredNode) -> Arrays:
    """Returns ranges and a mask classifier that flag no outlier or illegal action until a fit."""
    # Imported here, so that runs of other algorithms do not load the model-based agents.
    from plywise.agents.model_based.dynamics_model import WorldModel
    from plywise.agents.model_based.options import ModelOptions

    options, spec = node.options, node.spec
    fields: dict[str, PyTree] = {
        name: dict.fromkeys(("low", "high"), np.zeros(shape, np.float32))
        for name, shape in (("observation_range", spec.observations.size), ("reward_range", ()))
    }
    if spec.actions.sizes:
        sizes = {x: options[x] for x in ("members", "reward_hidden_sizes") if x in options}
        classifier = WorldModel(ModelOptions(**sizes), spec).regressors["action_mask"]
        fields["components"] = {"action_mask": jax.jit(classifier.init)(wrap_key(DUMMY_KEY))}
        fields["is_maskable"] = np.zeros(sum(spec.actions.sizes), bool)
    return flatten_to_arrays("", fields)


def _add_mask_columns(node: StoredNode) -> Arrays:
    """Pads the stored transitions with action mask columns of zeros, which mean unknown."""
    padding = (0, 0), (0, 2 * sum(node.spec.actions.sizes))
    names = node.arrays.keys() & {"/real_storage/rows", "/model_storage/rows"}
    return {name: np.pad(node.arrays[name], padding) for name in names}


FIELD_INITIALISERS: dict[str, Callable[[StoredNode], Arrays]] = {
    "EncoderStatistics": _expand_tabular_statistics,
    "GroupLearnerState": _convert_group_rewards,
    "ModelBasedLearnerState": _add_mask_columns,
    "ModelState": _make_ranges_and_mask_classifier,
    "NetworkStatistics": _broadcast_tabular_variance,
    "Normaliser": lambda node: _make_outlier_state("", node.arrays),
    "OffPolicyLearnerState": _convert_off_policy_rewards,
    "OnPolicyActorState": _make_action_scale,
    "OnPolicyLearnerState": lambda _: _make_reward_statistics(0, 0, 0, 0),
}
"""The function that returns the new arrays of a node, by the name of its class."""
