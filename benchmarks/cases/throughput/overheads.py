"""Latency of `plywise --help`, and MuZero's step time with a small and a large replay buffer."""

import statistics
import sys
import tempfile
from pathlib import Path

import plywise
from benchmarks.harness.phase_timer import time_function
from benchmarks.harness.subprocess_runner import format_table, run_timed


def measure_case(quick):
    command = [sys.executable, "-m", "plywise", "--help"]
    measurements = {
        "`plywise --help`, ms": 1e3 * time_function(lambda: run_timed(command), min_seconds=1)
    }
    speeds = {10**4: [], 10**6: []}
    with tempfile.TemporaryDirectory() as directory:
        for run_index, size in enumerate([*speeds] * (1 if quick else 3)):
            run = plywise.train(
                plywise.MuZero(replay_size=size),
                "CartPole-v1",
                steps=12_000,
                eval_episodes=0,
                out=Path(directory, str(run_index)),
            )
            speeds[size] += [row["speed/steps_per_second"] for row in run.history[1:]]
        for size, rates in speeds.items():
            measurements[f"Training step, replay size {size:,}, µs"] = 1e6 / statistics.median(
                rates
            )
    return {"measurements": measurements}


def format_result(result):
    return format_table(
        ["Cost", "Median"], [[name, f"{x:,.0f}"] for name, x in result["measurements"].items()]
    )
