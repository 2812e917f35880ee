"""Action distributions, checked against SciPy and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_arrays import sample_normal
from scipy import special, stats

from plywise.core.prng import wrap_key
from plywise.maths.distributions import Gaussian, MultiCategorical

KEY = jax.random.key(0)
ZERO_KEY = wrap_key(np.zeros(2, np.uint32))


def test_masked_multi_categorical_with_unequal_sizes_matches_scipy():
    logits, other_logits, mask = (
        sample_normal(1, 5),
        sample_normal(1, 5, seed=1),
        np.array([[1, 1, 1, 0, 1]], bool),
    )

    @jax.jit
    def compute_statistics():
        distribution = MultiCategorical.from_logits(logits, mask, (2, 3))
        batched_distribution = MultiCategorical.from_logits(
            logits.repeat(8000, 0), mask.repeat(8000, 0), (2, 3)
        )
        statistics = (
            distribution.compute_entropy(),
            distribution.compute_kl_divergence(
                MultiCategorical.from_logits(other_logits, mask, (2, 3))
            ),
        )
        return (
            batched_distribution.sample(KEY),
            *statistics,
            distribution.compute_max_entropy(),
            distribution.compute_log_probability(jnp.array([[1, 2]])),
        )

    samples, *statistics = compute_statistics()
    probabilities, other_probabilities = (
        [special.softmax(x[0, indices]) for indices in ([0, 1], [2, 4])]
        for x in (logits, other_logits)
    )
    expected = [
        sum(map(stats.entropy, probabilities)),
        sum(map(stats.entropy, probabilities, other_probabilities, strict=True)),
    ]
    expected += [np.log(4), np.log(probabilities[0][1] * probabilities[1][1])]
    np.testing.assert_allclose(np.ravel(statistics), expected, rtol=1e-5)
    np.testing.assert_allclose(
        np.bincount(samples[:, 1]) / 8000, np.insert(probabilities[1], 1, 0), atol=0.02
    )


def test_gaussian_matches_scipy():
    mean, std, x = sample_normal(1, 2), np.float32([[0.5, 2]]), sample_normal(1, 2, seed=1)
    gaussian, reference = Gaussian(mean, np.log(std)), stats.norm(mean, std)
    assert gaussian.compute_log_probability(x)[0] == pytest.approx(
        reference.logpdf(x).sum(), rel=1e-5
    )
    assert gaussian.compute_entropy()[0] == pytest.approx(reference.entropy().sum(), rel=1e-5)
    expected = (0.5 * (std**2 + mean**2 - 1) - np.log(std)).sum()
    assert gaussian.compute_kl_divergence(Gaussian(0 * mean, 0 * mean))[0] == pytest.approx(
        expected, rel=1e-5
    )


def test_squashed_gaussian_entropy_and_its_gradient_match_quadrature():
    def integrate_entropy(mean, log_std):
        reference = stats.norm(mean, np.exp(log_std))
        return reference.entropy() + reference.expect(
            lambda x: -2 * np.log(np.cosh(x)), lb=-15, ub=15
        )

    def estimate_entropy(parameters):
        gaussian = Gaussian(*(jnp.full((50_000, 1), x) for x in parameters))
        return -gaussian.sample_squashed(KEY)[1].mean()

    value, gradient = jax.jit(jax.value_and_grad(estimate_entropy))((0.7, -0.2))
    expected = [
        integrate_entropy(0.71, -0.2) - integrate_entropy(0.69, -0.2),
        integrate_entropy(0.7, -0.19) - integrate_entropy(0.7, -0.21),
    ]
    assert value == pytest.approx(integrate_entropy(0.7, -0.2), abs=0.02)
    np.testing.assert_allclose(gradient, np.array(expected) / 0.02, atol=0.03)
    assert np.isfinite(Gaussian(jnp.full((1, 1), 50.0), jnp.zeros((1, 1))).sample_squashed(KEY)[1])


@pytest.mark.slow
def test_gumbel_softmax_is_one_hot_forward_and_soft_backward():
    action_mask, action_values = (
        jnp.array([[True, True, False, True, True]] * 5000),
        jnp.arange(3.0)[None, None],
    )

    def sample_relaxed_actions(logits, is_hard):
        return MultiCategorical.from_logits(
            jnp.tile(logits, (5000, 1)), action_mask, [3, 2]
        ).sample_relaxed(ZERO_KEY, 0.5, is_hard)

    logits = jnp.log(jnp.array([1.0, 3, 9, 1, 1]))
    hard_samples = sample_relaxed_actions(logits, True)
    assert set(np.unique(hard_samples)) == {0, 1}
    np.testing.assert_allclose(hard_samples.mean(0), [[0.25, 0.75, 0], [0.5, 0.5, 0]], atol=0.02)
    gradients = [
        jax.grad(lambda x, h=h: (sample_relaxed_actions(x, h) * action_values).mean())(logits)
        for h in (True, False)
    ]
    np.testing.assert_allclose(*gradients, atol=1e-6)
    assert gradients[0][1] > 0 == gradients[0][2]
