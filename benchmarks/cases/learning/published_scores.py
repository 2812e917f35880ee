"""Mean returns of the model-free agents on 200 held-out episodes."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_table,
    run_cli,
    run_in_parallel,
    run_training,
)

HIDDEN_VELOCITY = "benchmarks/envs/hidden_velocity.py"
SMALL = "--hidden-sizes 64 64"
TASKS = [
    ("a2c", "CartPole-v1", "--steps 150000 --eval-every 25000", 500),
    ("ppo", "CartPole-v1", "--steps 50000 --eval-every 10000", 500),
    ("trpo", "CartPole-v1", "--steps 60000 --eval-every 10000", 500),
    ("ddpg", "Pendulum-v1", "--steps 20000 --eval-every 0", -152),
    ("td3", "Pendulum-v1", "--steps 20000 --eval-every 0", -152),
    ("sac", "Pendulum-v1", "--steps 20000 --eval-every 0", -157),
    ("sac", "CartPole-v1", "--steps 20000 --eval-every 2000", 475),
    ("sac", "Acrobot-v1", f"--steps 25000 {SMALL} --eval-every 0", -100),
    ("ppo", "Hopper-v5", "--steps 200000 --eval-episodes 8", "none"),
    (
        "ppo",
        f"{HIDDEN_VELOCITY}:make_cartpole",
        "--steps 100000 --eval-every 20000 --recurrent",
        475,
    ),
    ("ppo", f"{HIDDEN_VELOCITY}:make_cartpole", "--steps 100000 --eval-every 20000", 475),
    (
        "sac",
        f"{HIDDEN_VELOCITY}:make_pendulum",
        f"--steps 6000 {SMALL} --eval-every 0 --recurrent",
        -200,
    ),
    ("sac", f"{HIDDEN_VELOCITY}:make_pendulum", f"--steps 6000 {SMALL} --eval-every 0", -200),
]


def measure_score(algorithm, env, options, seed):
    with tempfile.TemporaryDirectory() as directory:
        run_training(algorithm, env, seed, *options.split(), directory=directory)
        eval_flags = ("--env", env, "--episodes", 200, "--num-envs", 100, "--seed", seed)
        return run_cli("eval", Path(directory, "run"), *eval_flags, cache=directory)["mean"]


def measure_case(quick):
    seeds = SEEDS[: 1 if quick else 3]
    scores = iter(
        run_in_parallel(measure_score, [(*task[:3], seed) for task in TASKS for seed in seeds])
    )
    return {"tasks": [[*task, [next(scores) for _ in seeds]] for task in TASKS]}


def format_result(result):
    rows = [
        [
            f"`{algorithm} {env} {options}`",
            target_score,
            f"{statistics.median(scores):.1f}",
            ", ".join(f"{score:.1f}" for score in scores),
        ]
        for algorithm, env, options, target_score, scores in result["tasks"]
    ]
    return format_table(["`plywise train …`", "Target", "Median", "Each seed"], rows)
