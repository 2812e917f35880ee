"""Value compression, two-hot encoding, value losses and the C51 projection."""

import jax.numpy as jnp
import numpy as np
import pytest

from plywise.agents.components.value_heads import (
    DistributionalValueHead,
    OverflowValueHead,
    ScalarValueHead,
    TwoHotValueHead,
    compress_value,
    expand_value,
)


def test_value_compression_matches_hand_computation_and_is_invertible():
    np.testing.assert_allclose(
        compress_value(jnp.float32([0, 3, -8])), [0, 1.003, -2.008], rtol=1e-6
    )
    values = jnp.float32([sign * 10.0**power for power in range(-6, 7) for sign in (1, -1)])
    np.testing.assert_allclose(expand_value(compress_value(values)), values, rtol=1e-5)


def test_two_hot_matches_hand_computation():
    # The bins lie at -2.008, 0 and 2.008, and 3 compresses to 1.003.
    fraction = 1.003 / 2.008
    expected = [[0, 1 - fraction, fraction], [fraction, 1 - fraction, 0], [0, 0, 1]]
    np.testing.assert_allclose(
        TwoHotValueHead(3, 8, compressed_mean=True).encode_two_hot(jnp.float32([3, -3, 99])),
        expected,
        atol=1e-6,
    )


@pytest.mark.parametrize("size", [2, 5, 40, 601])
@pytest.mark.slow
def test_two_hot_sums_to_one_and_decodes_to_the_clipped_value(size):
    support, values = TwoHotValueHead(size, 300.0), np.random.default_rng(0).normal(0, 200, 500)
    weights = support.encode_two_hot(jnp.float32(values))
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-4)
    decoded_values = support.decode_value(jnp.log(weights))
    np.testing.assert_allclose(decoded_values, values.clip(-300, 300), rtol=1e-3, atol=1e-3)


def test_value_losses_match_hand_computation():
    assert ScalarValueHead().compute_loss(jnp.float32([[1]]), jnp.float32([4]))[0] == 4.5
    logits = jnp.log(jnp.float32([[0.25, 0.25, 0.5]]))
    assert TwoHotValueHead(3, 1).compute_loss(logits, jnp.float32([1]))[0] == pytest.approx(
        np.log(2)
    )


def test_projection_preserves_total_probability_and_mean():
    generator, atoms = np.random.default_rng(0), jnp.linspace(-7.0, 3.0, 51)
    probabilities = generator.dirichlet(np.ones(51), (2, 40)).swapaxes(1, 2)
    shifted_atoms = generator.uniform(-12, 8, probabilities.shape)
    shifted_atoms[:, :20], shifted_atoms[..., 0] = atoms[10], 1.23
    projected_probabilities = DistributionalValueHead(atoms, axis=-2).project_distribution(
        jnp.float32(probabilities), jnp.float32(shifted_atoms)
    )
    np.testing.assert_allclose(projected_probabilities.sum(1), 1, atol=1e-5)
    means = (np.asarray(projected_probabilities) * np.asarray(atoms)[None, :, None]).sum(1)
    np.testing.assert_allclose(means, (probabilities * shifted_atoms.clip(-7, 3)).sum(1), atol=1e-4)


def test_random_reward_decodes_to_its_mean():
    support = TwoHotValueHead(31, 333.0)
    probabilities = jnp.float32([0.9, 0.1]) @ support.encode_two_hot(jnp.float32([0, 1]))
    assert support.decode_value(jnp.log(probabilities)) == pytest.approx(0.1, rel=1e-5)
    assert support.decode_value(jnp.zeros(31)) == 0


def test_overflow_output_holds_the_excess_over_the_bins():
    support = OverflowValueHead(TwoHotValueHead(3, 1.0))
    output = jnp.float32([[0, 0, np.log(2), 5]])
    assert support.decode_value(output)[0] == pytest.approx(0.25 + 5)
    # A target of 10 is 1 on the bins and an excess of 9.
    loss = support.compute_loss(output, jnp.float32([10]), std=2)
    assert loss[0] == pytest.approx(np.log(2) + 0.5 * (4 / 2) ** 2)


@pytest.mark.parametrize("axis", [-1, -2])
def test_distributional_target_bootstraps_from_the_critic_with_the_minimum_value(axis):
    head = DistributionalValueHead(jnp.float32([0, 1, 2]), axis)
    # Two critics and one sample. The values are 1.25 and 0.75.
    probabilities = np.float32([[[0.25, 0.25, 0.5]], [[0.5, 0.25, 0.25]]])
    next_outputs = np.log(probabilities).swapaxes(-1, axis)
    target = head.compute_target(jnp.float32([1]), jnp.float32([0.5]), next_outputs)
    # The atoms move to 1, 1.5 and 2.
    np.testing.assert_allclose(np.ravel(target), [0, 0.625, 0.375], atol=1e-6)


def test_scalar_target_bootstraps_from_the_critic_with_the_minimum_value():
    next_outputs = jnp.float32([[[4], [1]], [[2], [3]]])
    target = ScalarValueHead().compute_target(jnp.ones(2), jnp.float32([0.5, 0]), next_outputs)
    assert target.tolist() == [2, 1]
