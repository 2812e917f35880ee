"""Mutual information bounds and negative samplers, checked against hand-computed values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plywise.information import Average, Buffer, bound, false_pairs

POSITIVE_SCORES, NEGATIVE_SCORES, KEY = (
    jnp.float32([1, 3]),
    jnp.log(jnp.float32([1, 3])),
    jax.random.key(0),
)


def test_each_bound_matches_hand_computation():
    dv, kld, jsd = (bound(name, POSITIVE_SCORES, NEGATIVE_SCORES) for name in ("dv", "kld", "jsd"))
    np.testing.assert_allclose(dv.estimate, np.array([1.5, 2.5]) - np.log(2), rtol=1e-6)
    np.testing.assert_allclose(dv.pointwise, POSITIVE_SCORES - np.log(2), rtol=1e-6)
    np.testing.assert_allclose(kld.estimate, [1, 1], rtol=1e-6)
    np.testing.assert_allclose(kld.loss, [-1, -1], rtol=1e-6)
    np.testing.assert_allclose(
        jsd.loss, np.log1p(np.exp(-POSITIVE_SCORES)) + np.log([0.5, 1]), atol=1e-6
    )
    assert (jsd.estimate == POSITIVE_SCORES).all()


def test_dv_gradient_uses_the_moving_average_instead_of_the_batch_mean():
    def compute_loss(negative_scores, average):
        result = bound("dv", POSITIVE_SCORES, negative_scores, average)
        return result.loss.sum(), result.average

    gradient, first_average = jax.grad(compute_loss, has_aux=True)(NEGATIVE_SCORES, Average())
    np.testing.assert_allclose(gradient, [0.5, 1.5], rtol=1e-5)
    # The second batch has a mean of 13 and a weight of 10 / 11.
    gradient, second_average = jax.grad(compute_loss, has_aux=True)(
        jnp.log(jnp.float32([2, 24])), first_average
    )
    assert np.exp(second_average.logarithm) == pytest.approx(12, rel=1e-5)
    np.testing.assert_allclose(gradient, [2 / 12, 2], rtol=1e-5)


@pytest.mark.parametrize("estimator", ["dv", "kld", "jsd"])
def test_large_negative_sample_score_has_a_finite_positive_gradient(estimator):
    gradient = jax.grad(
        lambda negative_scores: bound(estimator, POSITIVE_SCORES, negative_scores).loss.sum()
    )(jnp.float32([500, 0]))
    assert 0 < gradient[0] < np.inf


def test_each_negative_sampler_pairs_the_expected_rows():
    rows = jnp.arange(6)
    for key in jax.random.split(KEY, 10):
        _, shuffled_rows = false_pairs("shuffle", rows, rows, key)
        assert sorted(shuffled_rows.tolist()) == rows.tolist() and (shuffled_rows != rows).all()
    assert false_pairs("shift", rows, rows, KEY)[1].tolist() == [5, 0, 1, 2, 3, 4]
    buffers = tuple(Buffer.holding(rows + n, capacity=4) for n in (10, 20))
    (current_x, buffered_y), (buffered_x, _) = (
        false_pairs(x, rows, rows, KEY, buffers) for x in ("buffer", "double-buffer")
    )
    assert (current_x == rows).all()
    assert set(buffered_y.tolist()) <= {22, 23, 24, 25} and set(buffered_x.tolist()) <= {
        12,
        13,
        14,
        15,
    }
