"""The steps that MuZero needs with reanalysis and consistency, and without."""

import itertools
import tempfile

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_median,
    format_table,
    run_in_parallel,
    run_training,
)

TASKS = {"CartPole-v1": (475, 500), "Acrobot-v1": (-100, 1000)}
"""Per environment: the target score and the evaluation interval in steps."""
MAX_STEPS = 12_000
ABLATION_FLAGS = ("--reanalyse", 0, "--consistency-weight", 0, "--bootstrap", "search")
VARIANTS = {
    "With both (the defaults)": (),
    "With neither": ABLATION_FLAGS,
    "With only values recomputed": ABLATION_FLAGS[:4],
}


def measure_run(env, variant, seed):
    target_score, eval_interval = TASKS[env]
    options = (
        "--until",
        target_score,
        "--steps",
        MAX_STEPS,
        "--eval-every",
        eval_interval,
        *VARIANTS[variant],
    )
    with tempfile.TemporaryDirectory() as directory:
        return run_training(
            "muzero", env, seed, *options, directory=directory, use_cold_cache=False
        ) | {"task": [env, variant]}


def measure_case(quick):
    jobs = itertools.product(TASKS, VARIANTS, SEEDS[: 1 if quick else 3])
    return {"runs": run_in_parallel(measure_run, list(jobs))}


def format_result(result):
    rows = []
    for env, variant in itertools.product(TASKS, VARIANTS):
        runs = [run for run in result["runs"] if run["task"] == [env, variant]]
        steps = ", ".join("> " * (not run["reached"]) + f"{run['steps']:,}" for run in runs)
        prefix = "> " * (2 * sum(run["reached"] for run in runs) < len(runs))
        median_steps = f"{prefix}{compute_median(runs, lambda run: run['steps']):,}"
        rows.append([f"{env} to {TASKS[env][0]}", variant, steps, median_steps])
    return format_table(["Task", "", "Steps", "Median"], rows)
