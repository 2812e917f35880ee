"""Time to 195 on CartPole-v0, against LightZero."""

import json
import tempfile
from pathlib import Path

from benchmarks import PEERS_DIRECTORY
from benchmarks.harness.subprocess_runner import (
    SEEDS,
    compute_median,
    format_table,
    run_timed,
    run_training,
)

PEER_PYTHON = PEERS_DIRECTORY / ".venv/lightzero/bin/python"
# The published networks are wide enough to benefit from a second thread.
PEER_CONFIGS = [("matched", 1), ("published", 2)]

TIMEOUT_FACTOR = 6
"""The peer's timeout as a multiple of plywise's time. A complete run can take many minutes."""


def run_lightzero(seed, settings, threads, timeout):
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.json")
        command = [
            PEER_PYTHON,
            PEERS_DIRECTORY / "lightzero_cartpole.py",
            *map(str, (seed, settings, threads, timeout, result_path)),
        ]
        env = {"OMP_NUM_THREADS": str(threads), "WANDB_MODE": "disabled"}
        seconds, _, _ = run_timed(command, cwd=directory, env=env)
        description = {"seed": seed, "settings": settings, "threads": threads}
        return description | json.loads(result_path.read_text()) | {"process_seconds": seconds}


def get_training_seconds(run):
    return run["process_seconds"] - run["eval_seconds"]


def measure_case(quick):
    result = {"cold": [], "warm": [], "peer": []}
    for seed in SEEDS[: 1 if quick else 3]:
        with tempfile.TemporaryDirectory() as directory:
            for cache in ("cold", "warm"):
                run = run_training(
                    "muzero", "CartPole-v0", seed, "--until", 195, directory=directory, name=cache
                )
                result[cache].append(run)
        if PEER_PYTHON.exists():
            timeout = TIMEOUT_FACTOR * get_training_seconds(result["cold"][-1])
            result["peer"].append(
                [run_lightzero(seed, *config, timeout) for config in PEER_CONFIGS]
            )
    return result


def format_result(result):
    def format_bound(runs):
        """Returns "≥ " if a run timed out, because its time is then a lower bound."""
        return "" if all(run["reached"] for run in runs) else "≥ "

    def format_row(name, runs, speedup=""):
        seed_seconds = ", ".join(
            f"{get_training_seconds(run):.1f}{'' if run['reached'] else ' (timeout)'}"
            for run in runs
        )
        steps = ", ".join(f"{run['steps']:,}" for run in runs)
        total_seconds = compute_median(runs, lambda run: run["process_seconds"])
        return [
            name,
            steps,
            seed_seconds,
            f"{format_bound(runs)}{compute_median(runs, get_training_seconds):.1f}",
            f"{format_bound(runs)}{total_seconds:.1f}",
            speedup,
        ]

    fastest_peer_runs = [min(runs, key=get_training_seconds) for runs in result["peer"]]
    rows = []
    for cache in ("cold", "warm"):
        ratio = (
            compute_median(fastest_peer_runs, get_training_seconds)
            / compute_median(result[cache], get_training_seconds)
            if fastest_peer_runs
            else None
        )
        speedup = (
            f"**{format_bound(fastest_peer_runs)}{ratio:.1f}x**"
            if ratio
            else "LightZero is not installed"
        )
        rows.append(format_row(f"plywise, {cache} cache", result[cache], speedup))
    if fastest_peer_runs:
        rows.append(format_row("LightZero 0.2.0, fastest per seed", fastest_peer_runs))
    for runs in zip(*result["peer"], strict=True):
        rows.append(
            format_row(
                "LightZero, settings: {settings}, threads: {threads}".format(**runs[0]), runs
            )
        )
    header = ["", "Steps", "Seconds to score", "Median", "Median with evaluation", "Speedup"]
    return format_table(header, rows)
