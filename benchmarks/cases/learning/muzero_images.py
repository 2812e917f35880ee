"""MuZero from images: its score on MinAtar Breakout against PPO, and its cost on Pong."""

import itertools
import tempfile
from pathlib import Path

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_median,
    compute_throughput,
    format_table,
    run_cli,
    run_in_parallel,
    run_training,
)
from plywise.storage.metrics_file import read_rows

STEPS, PONG_STEPS = 300_000, 4000
ALGORITHMS = ("muzero", "ppo")


def measure_breakout(algorithm, seed):
    with tempfile.TemporaryDirectory() as directory:
        options = "--steps", STEPS, "--eval-every", 30_000
        run = run_training(
            algorithm,
            "gymnax/Breakout-MinAtar",
            seed,
            *options,
            directory=directory,
            use_cold_cache=False,
        )
        arguments = "eval", Path(directory, "run"), "--episodes", 64, "--seed", seed
        best_return, last_return = (
            run_cli(*arguments, *flags)["mean"] for flags in ([], ["--latest"])
        )
    return run | {"algorithm": algorithm, "best": best_return, "last": last_return}


def measure_pong():
    with tempfile.TemporaryDirectory() as directory:
        options = "--steps", PONG_STEPS, "--eval-episodes", 0, "--log-every", 400
        initial_summary = run_training(
            "muzero", "ALE/Pong-v5", SEEDS[0], *options, directory=directory
        )
        run_directory = Path(directory, "run")
        records = [row for row in read_rows(run_directory / "metrics.jsonl") if row["updates"]]
        resumed_summary = run_cli(
            "resume", run_directory, "--steps", PONG_STEPS + 400, cache=Path(directory, "cache")
        )
    return {
        "speed": compute_throughput(records),
        "megabytes": [initial_summary["megabytes"], resumed_summary["megabytes"]],
    }


def measure_case(quick):
    jobs = itertools.product(ALGORITHMS, SEEDS[: 1 if quick else 3])
    return {"runs": run_in_parallel(measure_breakout, list(jobs)), "pong": measure_pong()}


def format_result(result):
    rows = []
    for algorithm in ALGORITHMS:
        runs = [run for run in result["runs"] if run["algorithm"] == algorithm]
        scores = (", ".join(f"{run[key]:.1f}" for run in runs) for key in ("last", "best"))
        rows.append(
            [algorithm, *scores, f"{compute_median(runs, lambda run: run['cpu_seconds']):.0f}"]
        )
    pong = result["pong"]
    return format_table(["Breakout", "Last policy", "Best policy", "CPU seconds"], rows) + (
        "\n\nOn Pong it runs {:.0f} steps/s, and peaks at {:,.0f} MB in training and at "
        "{:,.0f} MB on resuming.".format(pong["speed"], *pong["megabytes"])
    )
