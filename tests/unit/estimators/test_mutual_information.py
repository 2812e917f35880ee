"""`mutual_information` on distributions with known mutual information."""

import numpy as np
import pytest

from plywise import UsageError, mutual_information


def sample_gaussian_pairs(correlation, shape=(40, 100, 2)):
    x, noise = np.random.default_rng(0).normal(size=(2, *shape))
    return x, correlation * x + (1 - correlation**2) ** 0.5 * noise


@pytest.mark.parametrize(
    ("estimator", "negatives"), [("dv", "buffer"), ("kld", "shuffle"), ("jsd", "double-buffer")]
)
@pytest.mark.slow
@pytest.mark.usefixtures("_optimize_run_time")
def test_gaussian_estimate_is_accurate_at_any_scale_and_with_a_constant_column(
    estimator, negatives
):
    x, y = sample_gaussian_pairs(0.7)
    y, options = (
        np.dstack([y, np.full(y.shape[:2], 7)]),
        {"estimator": estimator, "negatives": negatives},
    )
    result = mutual_information(x, y, **options)
    assert result.nats == pytest.approx(-np.log(1 - 0.49), abs=0.08)
    assert 0.005 < result.standard_error < 0.05
    expected_pointwise = (-(0.49 * (x**2 + y[..., :2] ** 2) - 1.4 * x * y[..., :2]) / 1.02).sum(-1)
    assert np.corrcoef(result.pointwise.ravel(), expected_pointwise.ravel())[0, 1] > 0.9
    assert mutual_information(x * [1e-9, 1e9] + [0, 5], y, **options).nats == result.nats
    assert abs(mutual_information(x, y[::-1], **options).nats) < 0.02


@pytest.mark.slow
@pytest.mark.usefixtures("_optimize_run_time")
def test_uncorrelated_dependence_is_detected():
    x = np.random.default_rng(0).uniform(-1, 1, 4001)
    assert mutual_information(x, np.abs(x) > 0.5).nats == pytest.approx(np.log(2), abs=0.08)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((199, 2)), "equal lengths"),
        (np.where(np.arange(200) == 7, np.nan, 0), r"x contains nan at index \[7\]"),
        (["a"] * 200, "x must be a numeric array"),
    ],
)
def test_invalid_arrays_are_rejected_with_the_cause(x, message):
    with pytest.raises(UsageError, match=message):
        mutual_information(x, np.zeros(200))


def test_too_few_rows_are_rejected():
    with pytest.raises(UsageError, match="at least 100 samples, got 99"):
        mutual_information(np.zeros(99), np.zeros(99))
