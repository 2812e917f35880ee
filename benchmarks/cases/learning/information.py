"""Mutual information estimates on Gaussian data, whose true value is known."""

import math
import time

import numpy as np

import plywise
from benchmarks.harness.subprocess_runner import SEEDS, format_table

CASES = {"Correlation 0.5, 50,000 samples": (0.5, 50_000), "Independent, 50,000": (0, 50_000)}
CASES["Independent, 500"] = 0, 500
ESTIMATORS, PAIR_COUNT = ("dv", "kld", "jsd"), 20


def measure_estimate(correlation, sample_count, estimator, seed):
    x, noise = np.random.default_rng(seed).normal(size=(2, sample_count, PAIR_COUNT))
    y, start_time = correlation * x + math.sqrt(1 - correlation**2) * noise, time.perf_counter()
    estimate = plywise.mutual_information(x, y, estimator=estimator, seed=seed)
    return [estimate.nats, estimate.standard_error, time.perf_counter() - start_time]


def measure_case(quick):
    seeds = SEEDS[: 1 if quick else 3]
    return {
        name: {
            estimator: [measure_estimate(*case, estimator, seed) for seed in seeds]
            for estimator in ESTIMATORS
        }
        for name, case in CASES.items()
    }


def format_result(result):
    rows = [
        [
            name,
            f"{abs(PAIR_COUNT / 2 * math.log(1 - correlation**2)):.2f}",
            estimator,
            ", ".join(f"{nats:.2f} ± {error:.2f}" for nats, error, _ in runs),
            ", ".join(f"{run[2]:.1f}" for run in runs),
        ]
        for name, (correlation, _) in CASES.items()
        for estimator, runs in result[name].items()
    ]
    return format_table(["Data", "True value", "Estimator", "Nats", "Seconds"], rows)
