"""Environment steps per second of PETS and MBPO at equal work, against mbrl-lib."""

import itertools

from benchmarks import ENVS_DIRECTORY
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_throughput,
    format_flags,
    format_table,
    run_peer,
    train_with_history,
)

MODEL_OPTIONS = {"model_epochs": 5, "model_batch_size": 32, "model_hidden_sizes": [64] * 3}
PLANNING = MODEL_OPTIONS | {"warmup_steps": 200, "model_every": 10_000}
PLYWISE_PLANNER = {"horizon": 20, "candidates": 100, "iterations": 3, "particles": 1}
PEER_PLANNER = {"horizon": 15, "candidates": 350, "iterations": 5, "particles": 4}
WIDE = {"model_hidden_sizes": [200] * 4}
LEARNING = MODEL_OPTIONS | {"warmup_steps": 1000, "model_every": 50, "rollouts": 400, "horizon": 1}
LEARNING |= {"updates_per_step": 20}
WORKLOADS = {
    "PETS, plywise's default sizes": ("pets", PLANNING | PLYWISE_PLANNER, 20, 120),
    "PETS, mbrl-lib's default sizes": ("pets", PLANNING | PEER_PLANNER | WIDE, 2, 6),
    "MBPO, plywise's default widths": ("mbpo", LEARNING | {"hidden_sizes": [64] * 2}, 50, 150),
    "MBPO, wider": ("mbpo", LEARNING | WIDE | {"hidden_sizes": [256] * 2}, 50, 100),
}
"""Per workload: the algorithm, its options, and the first and last timed step after warm-up."""


def measure_plywise(algorithm, workload, first_step, last_step):
    options = workload | {
        "model_patience": workload["model_epochs"],
        "eval_episodes": 0,
        "steps": last_step,
    }
    if algorithm == "pets":
        options |= {"reward_function": f"{ENVS_DIRECTORY}/pendulum_reward.py:compute_reward"}
        options |= {"elites": workload["candidates"] // 10}
    options["log_every"] = first_step - workload["warmup_steps"]
    history = train_with_history(algorithm, "Pendulum-v1", SEEDS[0], *format_flags(options))[
        "history"
    ]
    return compute_throughput([row for row in history if row["steps"] >= first_step])


def count_planning_flops(workload):
    """Returns the matrix-multiplication FLOPs of planning one action."""
    sizes = [4, *workload["model_hidden_sizes"], 6]
    steps = (
        workload["horizon"]
        * workload["candidates"]
        * workload["iterations"]
        * workload["particles"]
        * 5
    )
    return 2 * steps * sum(a * b for a, b in itertools.pairwise(sizes))


def measure_case(quick):
    runs = []
    for name, (algorithm, workload, *step_offsets) in list(WORKLOADS.items())[:: 2 if quick else 1]:
        first_step, last_step = (workload["warmup_steps"] + steps for steps in step_offsets)
        job = {"algorithm": algorithm, "workload": workload, "first": first_step, "last": last_step}
        peer_speeds = [
            run_peer("mbrl-lib", job | {"threads": threads})["speed"] for threads in (1, 2)
        ]
        runs.append(
            {
                "name": name,
                "plywise_speed": measure_plywise(algorithm, workload, first_step, last_step),
                "peer_speeds": peer_speeds,
            }
        )
    return {"runs": runs}


def format_result(result):
    rows = []
    for run in result["runs"]:
        algorithm, workload, *_ = WORKLOADS[run["name"]]
        rate = (
            f"{count_planning_flops(workload) * run['plywise_speed'] / 1e9:.0f}"
            if algorithm == "pets"
            else ""
        )
        speeds = (f"{x:.3g}" for x in (run["plywise_speed"], *run["peer_speeds"]))
        rows.append(
            [
                run["name"],
                *speeds,
                f"**{run['plywise_speed'] / max(run['peer_speeds']):.1f}x**",
                rate,
            ]
        )
    header = [
        "Workload",
        "plywise",
        "mbrl-lib, 1 thread",
        "2 threads",
        "Speedup",
        "plywise GFLOP/s",
    ]
    return format_table(header, rows)
