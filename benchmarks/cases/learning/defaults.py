"""The single-agent algorithms outside `defaults_suite`, each on two tasks without a preset."""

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

TARGET_SCORES = {"Acrobot-v1": -100, "gymnax/Acrobot-v1": -100, "CartPole-v1": 475, "Taxi-v4": 7}
TARGET_SCORES |= {"InvertedPendulum-v5": 950, "InvertedDoublePendulum-v5": 9100, "Reacher-v5": -7}
TARGET_SCORES |= {"gymnax/Catch-bsuite": 0.9, "maze/one-wall": 1, "maze/three-walls": 1}
FAMILIES = [
    ("a2c trpo merlin", "Acrobot-v1 InvertedPendulum-v5", "--eval-every 25000"),
    ("ddpg rpc", "InvertedPendulum-v5 Reacher-v5", "--steps 30000 --eval-every 1000"),
    ("muzero", "InvertedPendulum-v5 gymnax/Catch-bsuite", "--steps 30000 --eval-every 2000"),
    ("alphazero pi-iw", "gymnax/Acrobot-v1 gymnax/Catch-bsuite", ""),
    ("pi-hiw", "maze/one-wall maze/three-walls", "--eval-every 20000"),
    ("mbpo me-ppo me-trpo", "CartPole-v1 Reacher-v5", "--eval-every 500"),
    ("pets", "CartPole-v1 Reacher-v5", "--eval-episodes 5"),
]
"""The options set only the evaluation schedule and the step limit."""
TASKS = [
    (algorithm, env, options)
    for algorithms, envs, options in FAMILIES
    for algorithm in algorithms.split()
    for env in envs.split()
]


def measure_run(algorithm, env, options, seed):
    assert not registry.get_preset(algorithm, env)
    with tempfile.TemporaryDirectory() as directory:
        options = *options.split(), "--until", TARGET_SCORES[env]
        run = run_training(
            algorithm, env, seed, *options, directory=directory, use_cold_cache=False
        )
        episodes = 5 if algorithm == "pets" else 50
        evaluation = run_cli("eval", Path(directory, "run"), "--episodes", episodes, "--seed", seed)
    return run | {"algorithm": algorithm, "env": env, "held_out_return": evaluation["mean"]}


def measure_case(quick):
    tasks = TASKS[:: 8 if quick else 1]
    return {"runs": run_in_parallel(measure_run, [(*task, SEEDS[0]) for task in tasks])}


def format_result(result):
    rows = [
        [
            run["algorithm"],
            f"{run['env']} to {TARGET_SCORES[run['env']]}",
            "yes" if run["reached"] else "**no**",
            f"{run['steps']:,}",
            f"{run['held_out_return']:.4g}",
            f"{run['cpu_seconds']:.0f}",
        ]
        for run in result["runs"]
    ]
    header = ["Algorithm", "Task", "Reached", "Steps", "Held-out return", "CPU seconds"]
    return format_table(header, rows)
