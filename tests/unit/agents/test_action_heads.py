"""Exploration noise, target policy smoothing and the critics that each action head uses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plywise.agents.components.action_heads import (
    DeterministicActionHead,
    SquashedGaussianActionHead,
    add_smoothing_noise,
)
from plywise.agents.components.options import TargetNoiseOptions


def test_smoothing_clips_the_noise_and_then_the_action():
    options = TargetNoiseOptions(target_noise=100, target_noise_limit=0.5)
    actions = add_smoothing_noise(jnp.full(32, 0.75), options, jax.random.key(0))
    assert (actions.min(), actions.max()) == (0.25, 1)


def test_ornstein_uhlenbeck_noise_decays_by_the_damping():
    head = DeterministicActionHead(1, noise_scale=0.25, noise_damping=0.5)
    ones = jnp.ones((1, 1))
    action, noise = head.add_exploration_noise(0 * ones, 2 * ones, ones)
    assert (action.item(), noise.item()) == (1, 0.5 * 2 + 0.25)


@pytest.mark.parametrize(
    ("head", "expected_objective"),
    [(DeterministicActionHead(1, noise_scale=0.1), 5), (SquashedGaussianActionHead(1), 3)],
)
def test_only_a_deterministic_actor_maximises_the_first_critic(head, expected_objective):
    def apply_critics(action):
        return np.float32([5, 3])[:, None, None] + 0 * action[None]

    arguments = apply_critics, jnp.zeros((1, head.output_size)), None, jax.random.key(0)
    assert head.estimate_value(*arguments, is_target=True)[0] == 3
    assert head.estimate_value(*arguments, is_target=False)[0] == expected_objective
