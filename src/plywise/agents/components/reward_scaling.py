"""Applies the `reward_scale` option: a fixed multiplier, or units from running statistics."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from plywise.maths.running_statistics import RewardStatistics, RewardTransform


class RewardScaler(NamedTuple):
    reward_scale: float | Literal["auto"]
    discount: float
    min_scale: float = 0.0
    """The magnitude of a bonus that is added to rewards after they have entered the statistics."""

    def get_transform(self, statistics: RewardStatistics) -> RewardTransform:
        if self.reward_scale == "auto":
            return statistics.get_transform(self.discount, self.min_scale)
        return RewardTransform.from_multiplier(self.reward_scale)

    def clip_rewards(self, statistics: RewardStatistics, rewards: Array) -> Array:
        """Returns `rewards`, with outliers clipped if `reward_scale` is auto."""
        is_auto = self.reward_scale == "auto"
        return statistics.clip_rewards(rewards, self.min_scale) if is_auto else rewards

    def clip_values(self, statistics: RewardStatistics, values: Array) -> Array:
        """Clips `values` to the largest discounted return of rewards that are not outliers."""
        if self.discount == 1:
            return values
        reward_range = self.clip_rewards(statistics, jnp.float32([-jnp.inf, jnp.inf]))
        low, high = reward_range / (1 - self.discount)
        bound = jnp.maximum(-low, high)
        return values.clip(-bound, bound)

    def clip_and_shift_rewards(
        self,
        statistics: RewardStatistics,
        transform: RewardTransform,
        rewards: Array,
        terminated: Array,
    ) -> tuple[Array, Array]:
        """Returns `rewards` minus the offsets of `transform`, and a mask of the clipped rewards.

        Outliers are clipped first, if `reward_scale` is auto. Dividing the result by
        `transform.scale` gives the critic's units.
        """
        clipped_rewards = self.clip_rewards(statistics, rewards)
        return transform.shift_rewards(clipped_rewards, terminated), clipped_rewards != rewards
