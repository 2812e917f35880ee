"""The fixed and the automatic mode of `reward_scale`."""

import jax
import jax.numpy as jnp
import pytest

from plywise.agents.components.reward_scaling import RewardScaler
from plywise.maths.running_statistics import RewardStatistics


@pytest.mark.parametrize(
    ("reward_scale", "expected_rewards", "expected_mask"),
    # Rewards of -2 and 2 have a scale of 2, and are clipped at 2 + 10 * 2.
    [("auto", [1, 11], [False, True]), (0.25, [0.5, 250], [False, False])],
)
def test_only_the_automatic_scale_clips_outliers(reward_scale, expected_rewards, expected_mask):
    scaler, terminated = RewardScaler(reward_scale, discount=0.9), jnp.zeros(2, bool)

    @jax.jit
    def scale_rewards(rewards):
        statistics = RewardStatistics.init().update_statistics(
            jnp.float32([-2, 2]), terminated, 0.9
        )
        transform = scaler.get_transform(statistics)
        rewards, mask = scaler.clip_and_shift_rewards(statistics, transform, rewards, terminated)
        return rewards / transform.scale, mask

    rewards, is_clipped = scale_rewards(jnp.float32([2, 1000]))
    assert rewards.tolist() == pytest.approx(expected_rewards)
    assert is_clipped.tolist() == expected_mask
