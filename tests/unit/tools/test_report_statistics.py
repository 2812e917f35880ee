"""The report's interquartile mean, bootstrap interval and curve aggregation."""

import numpy as np
import pytest
import scipy.stats

from plywise.tools.reporting.statistics import (
    MAX_CURVE_POINTS,
    Series,
    estimate_curve,
    estimate_iqm,
)


@pytest.mark.parametrize("run_count", [5, 8, 23])
def test_iqm_and_confidence_interval_match_scipy(run_count):
    values = np.random.default_rng(run_count).lognormal(size=run_count)
    expected = scipy.stats.bootstrap(
        (values,),
        lambda sample, axis: scipy.stats.trim_mean(sample, 0.25, axis=axis),
        method="percentile",
        n_resamples=50_000,
        random_state=0,
    ).confidence_interval
    iqm, *bounds = estimate_iqm(values)
    assert iqm == pytest.approx(scipy.stats.trim_mean(values, 0.25))
    assert bounds == pytest.approx(list(expected), abs=0.05 * (expected.high - expected.low))


def test_curves_are_pooled_only_where_every_run_has_data():
    short_series, long_series = (
        Series(*np.array([[1.0, 3], [0, 2]])),
        Series(*np.array([[2.0, 4], [10, 30]])),
    )
    x, (iqm, low, _) = estimate_curve([short_series, long_series])
    assert (x.tolist(), iqm.tolist(), low) == ([2, 3], [5.5, 11], None)
    assert estimate_curve([short_series, Series(*np.array([[5.0], [0]]))]) is None


def test_long_curve_is_downsampled_by_averaging():
    alternating_series = Series(
        np.arange(10.0 * MAX_CURVE_POINTS), np.tile([0.0, 2.0], 5 * MAX_CURVE_POINTS)
    )
    assert alternating_series.downsample_points().y.tolist() == [1] * MAX_CURVE_POINTS
