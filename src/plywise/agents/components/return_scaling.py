"""Scales rewards so that returns fit the fixed support of a categorical critic."""

from functools import partial
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from plywise.agents.components.reward_scaling import RewardScaler
from plywise.agents.components.value_heads import DistributionalValueHead
from plywise.maths.running_statistics import (
    MAX_SCALE_DROP,
    RewardStatistics,
    RewardTransform,
    merge_moments,
)

SUPPORT_LIMIT = 5.0
"""The atoms of a categorical critic span [-SUPPORT_LIMIT, SUPPORT_LIMIT], in scaled units."""
MAX_TRACKED_ENVS = 1024
"""Returns accumulate in the first instances only, so that no shape depends on `num_envs`."""
MAX_BONUS_HORIZON = 1000


def make_categorical_head(atom_count: int) -> DistributionalValueHead:
    """Returns the head for logits [..., atoms, batch] on the support that `ReturnScaler` fits."""
    return DistributionalValueHead(jnp.linspace(-SUPPORT_LIMIT, SUPPORT_LIMIT, atom_count), axis=-2)


class ReturnStatistics(NamedTuple):
    """Statistics of G <- gamma * G + r, over rewards that were clipped and shifted."""

    returns: Float[Array, " envs"]
    """The current G of each instance, which restarts at 0 with each episode."""
    sample_count: Float[Array, ""]
    mean: Float[Array, ""]
    variance: Float[Array, ""]
    largest_magnitude: Float[Array, ""]
    """The largest |G|, |r| or absolute mean of a TD target so far."""
    step_offset: Float[Array, ""]
    """The offset of the rewards when these statistics began."""

    @classmethod
    def init(cls, step_offset: Array | float = 0.0) -> Self:
        zero = jnp.float32(0)
        return cls(jnp.zeros(MAX_TRACKED_ENVS), zero, zero, zero, zero, zero + step_offset)

    def update_statistics(
        self, rewards: Float[Array, "time envs"], is_done: Bool[Array, "time envs"], discount: float
    ) -> Self:
        def accumulate_returns(returns: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            returns = discount * returns + step[0]
            return jnp.where(step[1], 0, returns), returns

        env_count = min(rewards.shape[1], MAX_TRACKED_ENVS)
        last_returns, returns = jax.lax.scan(
            accumulate_returns,
            self.returns[:env_count],
            (rewards[:, :env_count], is_done[:, :env_count]),
        )
        sample_count = self.sample_count + returns.size
        largest_magnitude = jnp.maximum(jnp.abs(returns).max(), jnp.abs(rewards).max())
        return type(self)(
            self.returns.at[:env_count].set(last_returns),
            sample_count,
            *merge_moments(self.mean, self.variance, returns.ravel(), returns.size / sample_count),
            jnp.maximum(self.largest_magnitude, largest_magnitude),
            self.step_offset,
        )


class ReturnScalerState(NamedTuple):
    rewards: RewardStatistics
    returns: ReturnStatistics


class ReturnScaler:
    """Applies `reward_scale`. Auto divides by max(std(G), max|G| / `SUPPORT_LIMIT`).

    Outliers are clipped and a large constant is subtracted first, as by `RewardScaler`.
    """

    def __init__(
        self, reward_scale: float | Literal["auto"], discount: float, bonus_scale: float = 0.0
    ):
        """`bonus_scale` is the magnitude of a bonus that is added to sampled rewards."""
        self.reward_scaler = RewardScaler(reward_scale, discount, bonus_scale)
        self._is_auto, self._discount = reward_scale == "auto", discount
        self._bonus_return = bonus_scale / max(1 - discount, 1 / MAX_BONUS_HORIZON)

    def init(self) -> ReturnScalerState:
        return ReturnScalerState(RewardStatistics.init(), ReturnStatistics.init())

    def update_rewards(
        self, state: ReturnScalerState, rewards: Array, terminated: Array
    ) -> ReturnScalerState:
        """Adds steps, which need not be consecutive, to the reward statistics."""
        statistics = state.rewards.update_statistics(rewards, terminated, self._discount)
        return state._replace(rewards=statistics)

    def update_returns(
        self,
        state: ReturnScalerState,
        rewards: Float[Array, "time envs"],
        terminated: Bool[Array, "time envs"],
        truncated: Bool[Array, "time envs"],
    ) -> ReturnScalerState:
        """Adds consecutive steps, which `state.rewards` must already include, to the returns."""
        if not self._is_auto:
            return state
        scaler, returns = self.reward_scaler, state.returns
        transform = scaler.get_transform(state.rewards)
        # Returns with another offset, or with a discarded outlier, would inflate the scale.
        largest_reward = jnp.abs(state.rewards.clipped_range).max() + scaler.min_scale
        horizon = 1 / (1 - self._discount) if self._discount < 1 else returns.sample_count + 1
        largest_return = largest_reward * horizon
        is_stale = (jnp.abs(transform.step_offset - returns.step_offset) > transform.scale) | (
            returns.largest_magnitude > MAX_SCALE_DROP * largest_return
        )
        initial_returns = ReturnStatistics.init(transform.step_offset)
        returns = jax.tree.map(partial(jnp.where, is_stale), initial_returns, returns)
        rewards, _ = scaler.clip_and_shift_rewards(state.rewards, transform, rewards, terminated)
        returns = returns.update_statistics(rewards, terminated | truncated, self._discount)
        return state._replace(returns=returns)

    def include_targets(self, state: ReturnScalerState, targets: Array) -> ReturnScalerState:
        """Increases the scale if `targets`, the means of scaled TD targets, exceed the support.

        The critic bootstraps through truncations, so values can exceed every observed return.
        """
        if not self._is_auto:
            return state
        largest_target, transform = jnp.abs(targets).max(), self.get_transform(state)
        magnitude = jnp.where(
            (largest_target > SUPPORT_LIMIT) & transform.is_known,
            largest_target * transform.scale,
            state.returns.largest_magnitude,
        )
        return state._replace(returns=state.returns._replace(largest_magnitude=magnitude))

    def get_transform(self, state: ReturnScalerState) -> RewardTransform:
        transform = self.reward_scaler.get_transform(state.rewards)
        if not self._is_auto:
            return transform
        largest_magnitude = jnp.maximum(state.returns.largest_magnitude, self._bonus_return)
        scale = jnp.maximum(jnp.sqrt(state.returns.variance), largest_magnitude / SUPPORT_LIMIT)
        return transform._replace(scale=jnp.where(scale > 0, scale, 1.0), is_known=scale > 0)
