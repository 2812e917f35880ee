"""PPO without a preset on MuJoCo Playground and Jumanji, against a uniform random policy."""

import tempfile
from pathlib import Path

from benchmarks.harness.random_policy import measure_random_return
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_table,
    run_cli,
    run_in_parallel,
    run_training,
)
from plywise.agents import registry

TASKS = [
    ("playground/CartpoleBalance", "--until 950"),
    ("jumanji/Snake-v1", "--steps 491520 --eval-every 0"),
]
EPISODE_COUNT = 50


def measure_run(env, flags, seed):
    assert not registry.get_preset("ppo", env)
    with tempfile.TemporaryDirectory() as directory:
        run = run_training(
            "ppo", env, seed, *flags.split(), directory=directory, use_cold_cache=False
        )
        command = "eval", Path(directory, "run"), "--episodes", EPISODE_COUNT, "--seed", seed
        run["greedy_return"] = run_cli(*command)["mean"]
        run["sampled_return"] = run_cli(*command, "--no-deterministic")["mean"]
    return run | {"env": env, "flags": flags}


def measure_case(quick):
    tasks = TASKS[: 1 if quick else None]
    return {
        "runs": run_in_parallel(measure_run, [(*task, SEEDS[0]) for task in tasks]),
        "random_returns": {env: measure_random_return(env, EPISODE_COUNT) for env in dict(tasks)},
    }


def format_result(result):
    rows = [
        [
            f"`{run['env']} {run['flags']}`",
            f"{run['steps']:,}",
            f"{run['greedy_return']:.4g}",
            f"{run['sampled_return']:.4g}",
            f"{result['random_returns'][run['env']]:.4g}",
            f"{run['cpu_seconds']:.0f}",
        ]
        for run in result["runs"]
    ]
    header = ["Task", "Steps", "Greedy return", "Sampled return", "Random policy", "CPU seconds"]
    return format_table(header, rows)
