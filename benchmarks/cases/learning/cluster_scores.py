"""MuZero's sample efficiency with two workers, whose weights lag behind the learner's."""

import os

from local_cluster import RAY_ENVIRONMENT, start_local_cluster

from benchmarks.harness.subprocess_runner import SEEDS, format_table, train_with_history

TASK = "muzero", "CartPole-v1"
STOP_FLAGS = "--until", 475, "--steps", 50_000


def measure_case(quick):
    os.environ.update(RAY_ENVIRONMENT)
    with start_local_cluster(cpus=2) as (address, _):
        runs = [
            train_with_history(
                *TASK, seed, *STOP_FLAGS, "--cluster", address, "--workers", 2, use_cold_cache=False
            )
            for seed in SEEDS[: 1 if quick else 3]
        ]
    for run in runs:
        run["staleness"] = max(row["cluster/staleness"] for row in run.pop("history"))
    return {"runs": runs}


def format_result(result):
    rows = [
        [run["seed"], f"{run['steps']:,}" if run["reached"] else "not reached", run["staleness"]]
        for run in result["runs"]
    ]
    return format_table(["Seed", "Steps to 475", "Maximum staleness, in updates"], rows)
