"""Collection throughput with 1 and 8 workers, and the learner's CPU time per step."""

import os
import statistics
import tempfile
import time

from local_cluster import RAY_ENVIRONMENT, start_local_cluster

from benchmarks import ENVS_DIRECTORY
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_table,
    train_with_history,
)

DELAYED_ENV = f"{ENVS_DIRECTORY}/delayed_cartpole.py:DelayedCartPole"
COMMON_FLAGS = "--eval-episodes", 0, "--num-envs", 8
TASKS = {
    "SAC": ("sac", "--hidden-sizes", 64, 64, "--updates-per-step", 0.25, "--warmup-steps", 256),
    "PPO": ("ppo",),
    "MuZero": ("muzero", "--updates-per-step", 0.0625),
}


def measure_collection(address, task, workers):
    algorithm, *options = TASKS[task]
    options += "--cluster", address, "--workers", workers, *COMMON_FLAGS, "--log-every", 1024
    steps = 1024 * (4 if workers == 1 else 12)
    return compute_throughput(
        train_with_history(
            algorithm, DELAYED_ENV, SEEDS[0], *options, "--steps", steps, use_cold_cache=False
        )["history"][1:]
    )


def measure_learner_cost(algorithm, env, steps, **options):
    """Returns the CPU time of this process, which is the learner, in microseconds per step."""
    import plywise

    samples = []
    with tempfile.TemporaryDirectory() as output_directory:
        options |= {"steps": steps, "log_every": steps // 4, "eval_episodes": 0, "seed": SEEDS[0]}
        plywise.train(
            algorithm,
            env,
            out=output_directory,
            callbacks=lambda row, _: samples.append((time.process_time(), row["steps"])),
            **options,
        )
    (start_time, start_step), *_, (end_time, end_step) = samples
    return 1e6 * (end_time - start_time) / (end_step - start_step)


def measure_learner_costs(address):
    cases = {
        "PPO on CartPole, 32 environments": ("ppo", "CartPole-v1", 200_000, {"num_envs": 32}),
        "SAC on Pendulum, 8 environments": ("sac", "Pendulum-v1", 12_000, {"num_envs": 8}),
        "The same with `remote_replay`": (
            *("sac", "Pendulum-v1", 12_000),
            {"num_envs": 8, "remote_replay": True},
        ),
        "MuZero on tic-tac-toe": ("muzero", "pgx/tic_tac_toe", 100_000, {}),
        "AlphaZero on Connect Four": ("alphazero", "pgx/connect_four", 1_000_000, {}),
    }
    return {
        name: {
            worker_count: measure_learner_cost(
                *task, cluster=address, workers=worker_count, **options
            )
            for worker_count in (1, 8)
        }
        for name, (*task, options) in cases.items()
    }


def measure_case(quick):
    os.environ.update(RAY_ENVIRONMENT)
    with start_local_cluster(cpus=9) as (address, _):
        speeds = {
            task: {
                n: statistics.median(
                    measure_collection(address, task, n) for _ in range(1 if quick else 2)
                )
                for n in (1, 8)
            }
            for task in TASKS
        }
        result = {"speeds": speeds, "costs": measure_learner_costs(address)}
    return {
        section: {n: list(x.values()) for n, x in rows.items()} for section, rows in result.items()
    }


def format_result(result):
    speeds = [
        [
            task,
            f"{value_at_1_worker:.0f}",
            f"{value_at_8_workers:.0f}",
            f"{value_at_8_workers / value_at_1_worker:.1f}x",
        ]
        for task, (value_at_1_worker, value_at_8_workers) in result["speeds"].items()
    ]
    costs = [
        [
            name,
            f"{value_at_1_worker:.1f}",
            f"{value_at_8_workers:.1f}",
            f"{1e6 / value_at_8_workers:,.0f}",
            f"{1e4 / value_at_8_workers:,.0f}",
        ]
        for name, (value_at_1_worker, value_at_8_workers) in result["costs"].items()
    ]
    speed_table = format_table(
        ["Steps/s at 10 ms per step", "1 worker", "8 workers", "Ratio"], speeds
    )
    header = [
        "Learner CPU time per step, µs",
        "1 worker",
        "8 workers",
        "Steps/s per learner core",
        "Workers to saturate it, at 10 ms per step",
    ]
    return f"{speed_table}\n\n{format_table(header, costs)}"
