"""MuZero's defaults under stochastic transitions, on FrozenLake-v1 (optimum 0.744)."""

import tempfile
from pathlib import Path

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_table,
    run_cli,
    run_in_parallel,
    run_training,
)
from plywise.agents import registry

ENV, STEPS, EPISODE_COUNT = "FrozenLake-v1", 60_000, 2000


def measure_seed(seed, steps):
    assert not registry.get_preset("muzero", ENV)
    with tempfile.TemporaryDirectory() as directory:
        run = run_training(
            "muzero", ENV, seed, "--steps", steps, directory=directory, use_cold_cache=False
        )
        arguments = "eval", Path(directory, "run"), "--episodes", EPISODE_COUNT, "--seed", seed
        best_evaluation, latest_evaluation = run_cli(*arguments), run_cli(*arguments, "--latest")
    return run | {"best": best_evaluation["mean"], "latest": latest_evaluation["mean"]}


def measure_case(quick):
    jobs = [(SEEDS[0], STEPS // 10)] if quick else [(seed, STEPS) for seed in SEEDS[:3]]
    return {"runs": run_in_parallel(measure_seed, jobs)}


def format_result(result):
    rows = [
        [
            run["seed"],
            f"{run['steps']:,}",
            f"{run['best']:.3f}",
            f"{run['latest']:.3f}",
            f"{run['cpu_seconds']:.0f}",
        ]
        for run in result["runs"]
    ]
    return format_table(["Seed", "Steps", "Best policy", "Latest policy", "CPU seconds"], rows)
