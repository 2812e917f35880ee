"""Adapts reward and value heads to the magnitude of a task's rewards and returns.

Heads predict in multiples of the reward scale, which is the largest reward magnitude that is not
an outlier. A mean reward far above all variation is subtracted first. The loss and the optimiser
step of each scalar output are also normalised by the standard deviation of its targets (normalised
SGD of van Hasselt et al., 2016). That is equivalent to PopArt, but leaves the parameters in
multiples of the reward scale, so acting needs no target statistics.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from plywise.agents.components.value_heads import OverflowValueHead, TwoHotValueHead, ValueHead
from plywise.core.flat_parameters import FlatParameters
from plywise.core.options import Options, option
from plywise.core.timestep import Transition
from plywise.maths.running_statistics import MAX_SCALE_DROP, RewardStatistics, RewardTransform
from plywise.networks.optimizers import Optimizer, OptimizerOutput
from plywise.networks.output_layers import OutputLayers

VARIANCE_UPDATE_RATE = 0.005
MIN_TARGET_STD = 1e-5
"""In multiples of the reward scale."""
MIN_RELATIVE_STD = 0.1
"""Minimum std relative to the mean target, so that a head can fit constant targets."""

Scalar = Float[Array, ""]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueScalingOptions(Options):
    reward_scale: float | Literal["auto"] = option(
        "auto", "reward multiplier; auto divides rewards by the largest observed magnitude", above=0
    )
    adaptive_scaling: bool = option(
        True,
        "normalises value and reward targets and, with reward_scale auto, clips reward outliers",
        previous_default=False,
    )
    compressed_mean: bool = option(
        False,
        "categorical heads average after the square-root transform, as in the MuZero paper",
        previous_default=True,
    )

    @property
    def clips_outliers(self) -> bool:
        return self.adaptive_scaling and self.reward_scale == "auto"

    def make_categorical_support(self, bin_count: int, limit: float) -> ValueHead:
        bins = TwoHotValueHead(bin_count, limit, self.compressed_mean)
        return OverflowValueHead(bins) if self.clips_outliers else bins


class HeadCorrection(NamedTuple):
    """Converts the heads' outputs to a new reward scale and new offsets."""

    reward_scale: Scalar
    """The largest recurring reward magnitude after the offset, or 0 before any nonzero reward."""
    factor: Scalar
    shifts: Float[Array, " 2"]
    """Added to the reward output and to the value output, after `factor`."""


class ScalingState(NamedTuple):
    rewards: RewardStatistics
    update_count: Scalar
    """The number of updates since the first nonzero reward."""
    target_variances: Float[Array, " heads"]
    """Variance of each head's scalar target, after division by the reward scale."""

    @classmethod
    def init(cls, head_count: int) -> Self:
        return cls(RewardStatistics.init(), jnp.float32(0), jnp.zeros(head_count))

    @property
    def target_stds(self) -> Float[Array, " heads"]:
        return jnp.maximum(jnp.sqrt(self.target_variances), MIN_TARGET_STD)

    def get_transform(self, discount: float | None) -> RewardTransform:
        """Returns the reward offsets, which are 0 if `discount` is None. Its `scale` is unused."""
        if discount is None:
            return RewardTransform.from_multiplier(1)
        return self.rewards.get_transform(discount)

    def _get_offsets(self, discount: float | None) -> Float[Array, " 2"]:
        """Returns the mean offset of a reward, and the offset of every value."""
        _, step_offset, value_offset, _ = self.get_transform(discount)
        rate = self.rewards.termination_rate
        return jnp.stack([step_offset + rate * (value_offset - step_offset), value_offset])

    def observe_rewards(
        self,
        trajectory: Transition,
        reward_scale: Scalar,
        discount: float,
        *,
        has_bins: bool,
        has_offsets: bool = True,
    ) -> tuple[Self, HeadCorrection]:
        """Returns the new state, and the correction for heads in multiples of `reward_scale`.

        A factor preserves the predictions of a scalar head. No change of parameters does that for
        a categorical head, so if `has_bins` the scale is fixed from the first update, and the
        head's overflow output learns any excess. The heads are reset if the scale drops sharply,
        because they were then fitted to an outlier or an offset.
        """
        reward_statistics = self.rewards.update_statistics(
            trajectory.reward, trajectory.terminated, discount
        )
        state, offset_discount = (
            self._replace(rewards=reward_statistics),
            discount if has_offsets else None,
        )
        offsets = state._get_offsets(offset_discount)
        new_scale = jnp.abs(reward_statistics.recurring_range - offsets[0]).max()
        is_reset = reward_scale > MAX_SCALE_DROP * new_scale
        is_trained = (self.update_count > 0) & ~is_reset
        if has_bins:
            new_scale = jnp.where(is_trained, reward_scale, new_scale)
        factor = jnp.where(reward_scale > 0, jnp.where(is_reset, 0, reward_scale / new_scale), 1.0)
        shifts = (self._get_offsets(offset_discount) - offsets) / new_scale
        state = state._replace(
            update_count=is_trained * self.update_count,
            target_variances=self.target_variances * factor**2,
        )
        return state, HeadCorrection(new_scale, factor, jnp.where(is_trained, shifts, 0))

    def observe_targets(self, targets: Sequence[tuple[Array, Bool[Array, "..."]]]) -> Self:
        """Updates the variances from one batch of (targets, mask) per head."""

        def compute_variance(values: Array, mask: Array) -> Scalar:
            weights = mask / jnp.maximum(mask.sum(), 1)
            values = jnp.where(mask, values, 0)
            mean = (weights * values).sum()
            return (weights * (values - mean) ** 2).sum() + (MIN_RELATIVE_STD * mean) ** 2

        variances = jnp.stack([compute_variance(*pair) for pair in targets])
        rate = jnp.maximum(1 / (self.update_count + 1), VARIANCE_UPDATE_RATE)
        return self._replace(
            update_count=self.update_count + (self.rewards.largest_magnitude > 0),
            target_variances=self.target_variances + rate * (variances - self.target_variances),
        )


def update_largest_reward(largest_reward: Scalar, rewards: Array) -> tuple[Scalar, Scalar]:
    """Returns the reward scale without `adaptive_scaling`, and the factor that corrects the heads.

    The scale is the largest magnitude so far. The factor is exact for a scalar head, and only
    flattens a categorical head's distribution.
    """
    new_scale = jnp.maximum(largest_reward, jnp.abs(rewards).max())
    return new_scale, jnp.where(largest_reward > 0, largest_reward / new_scale, 1.0)


def apply_normalised_step[Module](
    optimizer: Optimizer,
    parameters: FlatParameters[Module],
    gradient: FlatParameters[Module],
    state: optax.OptState,
    output_layers: OutputLayers[Module],
    target_stds: Float[Array, " heads"] | None,
    l2_scale: float | Array = 1.0,
) -> OptimizerOutput:
    """Applies an optimiser step as if each scalar output were in multiples of its target's std.

    `target_stds` has one entry per head of `output_layers`. If None, the step is unscaled.
    """
    if target_stds is None:
        return optimizer.step(parameters, gradient, state, l2_scale)
    stds = jnp.append(target_stds, 1.0)[output_layers.head_indices]
    output = optimizer.step(
        output_layers.scale_heads(parameters, 1 / stds),
        output_layers.scale_heads(gradient, stds),
        state,
        l2_scale,
    )
    return output._replace(parameters=output_layers.scale_heads(output.parameters, stds))
