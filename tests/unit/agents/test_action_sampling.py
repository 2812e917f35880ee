"""Sampled MuZero's candidate actions and policy loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from plywise.agents.tree_search.action_sampling import SampledActions
from plywise.core.action_codec import ActionCodec

KEY = jax.random.key(0)


@pytest.mark.slow
def test_sampled_actions_follow_the_policy_and_the_loss_is_a_weighted_likelihood():
    space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-2, 2, (1,))])
    sampler = SampledActions(ActionCodec(space), sample_count=4000, entropy_weight=0)
    # A raw log standard deviation of 0 gives a standard deviation of 1.
    outputs, mask = jnp.float32([[0, np.log(3), 9, 0.5, 0]]), jnp.array([[True, True, False]])
    indices, continuous_actions = sampler.propose_candidates(outputs, mask, KEY).candidates[0].T
    assert [indices.mean(), indices.max()] == pytest.approx([0.75, 1], abs=0.03)
    assert [continuous_actions.mean(), continuous_actions.std()] == pytest.approx(
        [0.5, 1], abs=0.05
    )
    greedy_candidates = sampler.propose_candidates(
        jnp.tile(outputs, (2, 1)), jnp.tile(mask, (2, 1)), None
    ).candidates
    assert (greedy_candidates[0] == greedy_candidates[1]).all()
    assert sampler.get_action(greedy_candidates, jnp.int32([0, 0]))[0].tolist() == pytest.approx(
        [1, np.tanh(0.5)]
    )

    candidates, outputs = jnp.float32([[[0, 0.5], [1, 2.5]]]), outputs.at[0, 2].set(-99)
    loss = sampler.compute_loss(outputs, jnp.float32([[0.8, 0.2]]), candidates, KEY)
    expected = -0.8 * np.log(0.25) - 0.2 * (np.log(0.75) - 2) + 0.5 * np.log(2 * np.pi)
    assert loss[0] == pytest.approx(expected, rel=1e-5)


def test_one_training_sample_ignores_a_saturated_policy():
    sampler = SampledActions(ActionCodec(spaces.Box(-1, 1, (1,))), sample_count=3, entropy_weight=0)
    outputs = jnp.tile(jnp.float32([[50, -99]]), (1000, 1))
    samples = sampler.propose_candidates(outputs, None, KEY).candidates[..., 0]
    assert samples.mean(0).tolist() == pytest.approx([50, 50, 0], abs=0.1)
    assert samples.std(0).tolist() == pytest.approx([0, 0, 1], abs=0.1)
    assert (sampler.propose_candidates(outputs, None, None).candidates > 49).all()
