"""Time from the start of the process to the first update, with an empty compilation cache."""

import tempfile
import time
from pathlib import Path

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_median,
    format_table,
    run_harness_module,
)

WORKLOADS = {
    "ppo": "CartPole-v1",
    "sac": "Pendulum-v1",
    "muzero": "CartPole-v1",
    "mbpo": "Pendulum-v1",
}


def measure_cold_start(algorithm, env, seed):
    """Returns the wall-clock `seconds` and the `cpu_seconds` until the first update."""
    with tempfile.TemporaryDirectory() as directory:
        job = {"algorithm": algorithm, "env": env, "seed": seed, "out": f"{directory}/run"}
        job["start_time"] = time.time()
        return run_harness_module("first_update", job, cache=Path(directory, "cache"))[0]


def measure_case(quick):
    return {
        "runs": {
            f"{algorithm} {env}": [
                measure_cold_start(algorithm, env, seed) for seed in SEEDS[: 1 if quick else 3]
            ]
            for algorithm, env in WORKLOADS.items()
        }
    }


def format_result(result):
    def format_median(runs, name):
        return f"{compute_median(runs, lambda run: run[name]):.1f}"

    rows = [
        [title, format_median(runs, "seconds"), format_median(runs, "cpu_seconds")]
        for title, runs in result["runs"].items()
    ]
    return format_table(["Run", "Wall-clock time, s", "CPU time, s"], rows)
