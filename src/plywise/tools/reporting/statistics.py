"""The interquartile mean (IQM) over runs, and its percentile bootstrap (Agarwal et al., 2021)."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BOOTSTRAP_RESAMPLES = 4000
MIN_RUNS_FOR_INTERVAL = 5
"""With four runs, even the full range excludes the true median with probability 1/8."""

MAX_CURVE_POINTS = 120
"""Longer curves are downsampled to this many points."""


class Estimate(NamedTuple):
    iqm: NDArray
    low: NDArray | None
    high: NDArray | None
    """The bounds of the 95% confidence interval, or None if there are too few runs."""


class Series(NamedTuple):
    x: NDArray
    y: NDArray

    def slice_range(self, x_min: float, x_max: float) -> Series:
        """Returns the points in [x_min, x_max], and the nearest on each side for interpolation."""
        start = max(int(np.searchsorted(self.x, x_min, "right")) - 1, 0)
        stop = int(np.searchsorted(self.x, x_max, "left")) + 1
        return Series(self.x[start:stop], self.y[start:stop])

    def downsample_points(self) -> Series:
        """Averages adjacent points down to `MAX_CURVE_POINTS`. Subsampling would keep the noise."""
        if len(self.x) <= MAX_CURVE_POINTS:
            return self
        edges = np.linspace(0, len(self.x), MAX_CURVE_POINTS + 1).astype(int)
        return Series(*(np.add.reduceat(values, edges[:-1]) / np.diff(edges) for values in self))


def _get_interquartile_slice(run_count: int) -> slice:
    return slice(run_count // 4, run_count - run_count // 4)


@functools.cache
def _compute_bootstrap_weights(run_count: int) -> NDArray:
    """Returns the weight of each rank in each resample's IQM, [resamples, run_count].

    Resampling ranks instead of runs gives the same distribution at each point, and makes the
    bootstrap of a whole curve one matrix product.
    """
    ranks = np.random.default_rng(0).integers(run_count, size=(BOOTSTRAP_RESAMPLES, run_count))
    if run_count**run_count <= BOOTSTRAP_RESAMPLES:
        # Enumerate all resamples: with so few, sampling noise would shift a bound by one outcome.
        ranks = np.indices([run_count] * run_count).reshape(run_count, -1).T
    interquartile_ranks = np.sort(ranks)[:, _get_interquartile_slice(run_count)]
    weights = np.zeros(ranks.shape)
    np.add.at(
        weights,
        (np.arange(len(ranks))[:, None], interquartile_ranks),
        1 / interquartile_ranks.shape[1],
    )
    return weights


def estimate_iqm(values: NDArray | Sequence[float]) -> Estimate:
    """Returns the IQM and its 95% confidence interval over the runs in `values`, [..., runs]."""
    sorted_values = np.sort(np.asarray(values, float))
    run_count = sorted_values.shape[-1]
    iqm = sorted_values[..., _get_interquartile_slice(run_count)].mean(-1)
    if run_count < MIN_RUNS_FOR_INTERVAL:
        return Estimate(iqm, None, None)
    # Centre on the IQM, so that rounding errors give identical scores a zero-width interval.
    bootstrap_offsets = np.sort(
        (sorted_values - iqm[..., None]) @ _compute_bootstrap_weights(run_count).T
    )
    tail_size = bootstrap_offsets.shape[-1] // 40
    return Estimate(
        iqm, iqm + bootstrap_offsets[..., tail_size], iqm + bootstrap_offsets[..., -1 - tail_size]
    )


class Score(NamedTuple):
    values: list[float]
    iqm: float
    low: float | None
    high: float | None

    @classmethod
    def from_values(cls, values: list[float]) -> Score:
        iqm, *bounds = estimate_iqm(values)
        return cls(
            values, float(iqm), *(None if bound is None else float(bound) for bound in bounds)
        )


def estimate_curve(runs: Sequence[Series]) -> tuple[NDArray, Estimate] | None:
    """Returns an x grid and the estimate on it, or None if the `runs` do not overlap.

    The grid covers only the range common to all runs. Beyond it, each run that ends would cause
    a discontinuity.
    """
    x_min, x_max = max(run.x[0] for run in runs), min(run.x[-1] for run in runs)
    if x_min > x_max:
        return None
    runs = [run.slice_range(x_min, x_max).downsample_points() for run in runs]
    grid = np.unique(np.concatenate([run.x for run in runs]).clip(x_min, x_max))
    if len(grid) > MAX_CURVE_POINTS:
        grid = np.linspace(x_min, x_max, MAX_CURVE_POINTS)
    return grid, estimate_iqm(np.stack([np.interp(grid, *run) for run in runs], axis=-1))
