"""Adaptive contraction of wide action bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise.agents.components.action_scale import ActionScale, ActionScaleState
from plywise.core.action_codec import ActionCodec
from plywise.maths.distributions import Gaussian


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(-100, 100, [-5, 0, 5]), (0, 100, [2.5, 5, 7.5]), (20, 100, [22, 24, 26])],
)
def test_actions_contract_towards_the_legal_action_nearest_to_zero(low, high, expected):
    codec = ActionCodec(spaces.Box(low, high, (1,)))
    state = ActionScaleState(jnp.log(jnp.float32([0.1])), jnp.zeros(1))
    actions = ActionScale(codec, squashed=False).scale_actions(
        state, jnp.float32([[-0.5], [0], [0.5]])
    )
    np.testing.assert_allclose(
        np.ravel(codec.decode_actions(np.array(actions))), expected, atol=1e-4
    )


def test_factor_shifts_an_off_centre_mean_by_a_fraction_of_the_noise():
    scale = ActionScale(ActionCodec(spaces.Box(0, 100, (1,))), squashed=False)
    noise = np.random.default_rng(0).normal(size=(1024, 1)).astype(np.float32)
    # The mean is 20 standard deviations from the origin, which is at -1.
    gaussian = Gaussian(np.zeros_like(noise), np.full_like(noise, np.log(0.05)))
    state = jax.jit(scale.update)(scale.init(), gaussian, 0.05 * noise, -noise[:, 0])
    assert float(state.log_factor[0]) == pytest.approx(-0.6 / 20**2, rel=1e-3)


def test_only_wide_dimensions_with_penalised_magnitude_contract():
    codec = ActionCodec(spaces.Box(*np.float32([[-100, -100, -1], [100, 100, 1]])))
    scale = ActionScale(codec, squashed=False)
    samples = np.random.default_rng(0).normal(size=(1024, 3)).astype(np.float32)
    gaussian, advantage = Gaussian(*np.zeros((2, 1024, 3))), -abs(samples[:, ::2]).sum(1)
    penalised_log_factor, unrelated_log_factor, narrow_log_factor = jax.jit(scale.update)(
        scale.init(), gaussian, samples, advantage
    )[0]
    assert (penalised_log_factor < -0.5, unrelated_log_factor, narrow_log_factor) == (True, 0, 0)
    assert ActionScale(ActionCodec(spaces.Box(2, 10, (1,))), squashed=False).init() is None
