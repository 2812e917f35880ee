"""Environment steps that the model-based agents need, with every model component learned."""

import tempfile
from pathlib import Path

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_median,
    format_table,
    run_cli,
    run_in_parallel,
    run_training,
)

TASKS = [
    ("pets", "Pendulum-v1", -200, 1600),
    ("mbpo", "Pendulum-v1", -200, 1600),
    ("me-ppo", "Pendulum-v1", -200, 6000),
    ("me-trpo", "Pendulum-v1", -200, 6000),
    ("mbpo", "InvertedPendulum-v5", 950, 8000),
]


def measure_run(algorithm, env, target_score, steps, seed):
    with tempfile.TemporaryDirectory() as directory:
        run = run_training(
            algorithm,
            env,
            seed,
            "--until",
            target_score,
            "--steps",
            steps,
            directory=directory,
            use_cold_cache=False,
        )
        arguments = "eval", Path(directory, "run"), "--episodes", 20, "--seed", seed
        held_out_return = run_cli(*arguments)["mean"]
    return run | {"task": [algorithm, env], "held_out_return": held_out_return}


def measure_case(quick):
    jobs = [(*task, seed) for task in TASKS for seed in SEEDS[: 1 if quick else 3]]
    return {"runs": run_in_parallel(measure_run, jobs)}


def format_result(result):
    rows = []
    for algorithm, env, target_score, _ in TASKS:
        runs = [run for run in result["runs"] if run["task"] == [algorithm, env]]
        steps = (f"{run['steps']:,}" + " (**not reached**)" * (not run["reached"]) for run in runs)
        rows.append(
            [
                algorithm,
                f"{env} to {target_score}",
                ", ".join(steps),
                ", ".join(f"{run['held_out_return']:.0f}" for run in runs),
                f"{compute_median(runs, lambda run: run['cpu_seconds']):.0f}",
                f"{max(run['megabytes'] for run in runs):.0f}",
            ]
        )
    header = [
        "Algorithm",
        "Task",
        "Environment steps",
        "20 held-out episodes",
        "CPU seconds",
        "Peak MB",
    ]
    return format_table(header, rows)
