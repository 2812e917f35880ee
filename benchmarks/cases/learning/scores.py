"""Whether MuZero reaches a target score on every seed, confirmed on held-out episodes."""

import tempfile
from pathlib import Path

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_table,
    run_cli,
    run_in_parallel,
    run_training,
)

TASKS = {"CartPole-v1": (475, 30_000, 5), "Acrobot-v1": (-100, 100_000, 5)}
TASKS["Pendulum-v1"] = -200, 20_000, 3


def measure_run(env, seed):
    target_score, steps, _ = TASKS[env]
    with tempfile.TemporaryDirectory() as directory:
        options = "--until", target_score, "--steps", steps
        run = run_training("muzero", env, seed, *options, directory=directory, use_cold_cache=False)
        held_out_return = run_cli(
            "eval", Path(directory, "run"), "--episodes", 100, "--seed", seed
        )["mean"]
    return run | {"env": env, "score": target_score, "held_out_return": held_out_return}


def measure_case(quick):
    jobs = [
        (env, seed)
        for env, (*_, seed_count) in TASKS.items()
        for seed in SEEDS[: 1 if quick else seed_count]
    ]
    return {"runs": run_in_parallel(measure_run, jobs)}


def format_result(result):
    header = ["Task", "Seed", "Reached", "Steps", "CPU seconds", "Peak MB", "100 episodes"]
    rows = [
        [
            f"{run['env']} to {run['score']}",
            run["seed"],
            "yes" if run["reached"] else "**no**",
            f"{run['steps']:,}",
            *(f"{run[key]:.0f}" for key in ("cpu_seconds", "megabytes")),
            f"{run['held_out_return']:.1f}",
        ]
        for run in result["runs"]
    ]
    return format_table(header, rows)
