"""SAC for a million steps of HalfCheetah, against the published score."""

import tempfile
from pathlib import Path

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_flags,
    format_table,
    run_cli,
    run_training,
)
from plywise.storage.metrics_file import read_rows

PUBLISHED_SCORE = 9535
OPTIONS = {"steps": 1_000_000, "eval_every": 200_000, "log_every": 10_000}
OPTIONS |= {"hidden_sizes": [256, 256], "batch_size": 256, "n_step": 1}
OPTIONS |= {"num_envs": 4, "updates_per_step": 0.25}
"""The published sizes, and a quarter of the updates, all of which take 90 minutes on two cores."""


def measure_case(quick):
    options = OPTIONS | ({"steps": 2000} if quick else {})
    with tempfile.TemporaryDirectory() as directory:
        run = run_training(
            "sac", "HalfCheetah-v5", SEEDS[0], *format_flags(options), directory=directory
        )
        rows = read_rows(Path(directory, "run/metrics.jsonl"))
        eval_flags = ("--latest", "--episodes", 20 if quick else 200, "--seed", SEEDS[0])
        run["held_out_return"] = run_cli("eval", Path(directory, "run"), *eval_flags)["mean"]
    curve = {row["steps"]: row["eval/mean_return"] for row in rows if "eval/mean_return" in row}
    return run | {"options": options, "curve": list(curve.items())}


def format_result(result):
    header = [f"At {steps:,} steps" for steps, _ in result["curve"]]
    scores = [*(score for _, score in result["curve"]), result["held_out_return"], PUBLISHED_SCORE]
    cells = [*(f"{score:,.0f}" for score in scores), f"{result['cpu_seconds'] / 60:.0f}"]
    return format_table([*header, "200 held-out episodes", "Published", "CPU minutes"], [cells])
