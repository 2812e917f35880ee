"""Sparse rewards, with curiosity and without."""

from benchmarks.harness.plots import get_curve, plot_curves
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_table,
    run_in_parallel,
    train_with_history,
)

DEEP_SEA = "--env-kwargs", '{"size": 14}', "--steps", 140_000, "--eval-episodes", 1
DEEP_SEA += "--entropy", "target", "--entropy-share", 0.3
HELD_OUT_SEEDS = [seed + 5 for seed in SEEDS]
"""DeepSea's entropy target was chosen after `SEEDS` had failed without it."""
MOUNTAIN_CAR = "--steps", 100_000, "--eval-episodes", 8
TASKS = {
    "DeepSea of size 14": ("gymnax/DeepSea-bsuite", DEEP_SEA, (), HELD_OUT_SEEDS),
    "MountainCarContinuous": (
        "gymnax/MountainCarContinuous-v0",
        MOUNTAIN_CAR,
        ("--curiosity-weight", 0.3),
        SEEDS[:3],
    ),
}
"""Per task: the environment, the common options, the curiosity options and the seeds."""


def measure_curve(task, use_curiosity, seed):
    env, options, curiosity_options, _ = TASKS[task]
    options += "--eval-every", 10_000, *("--curiosity", *curiosity_options) * use_curiosity
    return get_curve(
        train_with_history("ppo", env, seed, *options, use_cold_cache=False)["history"]
    )


def measure_case(quick):
    def measure_variant(task, use_curiosity):
        return run_in_parallel(
            measure_curve,
            [(task, use_curiosity, seed) for seed in TASKS[task][3][: 1 if quick else None]],
        )

    return {
        "tasks": {
            task: {"PPO": measure_variant(task, 0), "With curiosity": measure_variant(task, 1)}
            for task in TASKS
        }
    }


def format_result(result):
    rows = [
        [task, variant, ", ".join(f"{points[-1][1]:.3g}" for points in curves)]
        for task, variants in result["tasks"].items()
        for variant, curves in variants.items()
    ]
    return format_table(["Task", "", "Final return, by seed"], rows)


def plot_result(result):
    return plot_curves(result["tasks"], "Greedy return")
