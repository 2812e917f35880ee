"""Ten demonstrations on MountainCarContinuous-v0, where the only positive reward is at the goal."""

import statistics
import tempfile
from pathlib import Path

import plywise
from benchmarks.harness.subprocess_runner import SEEDS, format_table, run_cli, run_training

ALGORITHM, ENV, STEPS, DEMONSTRATION_COUNT = "sac", "MountainCarContinuous-v0", 20_000, 10
VARIANTS = {
    "Without demonstrations": None,
    "Demonstrations as a prefill only": ["--demonstration-fraction", 0],
    "With demonstrations": [],
}
"""The flags besides `--data`, or None for a run without it."""
PARALLEL_PARTS = 2


def push_along_velocity(observation):
    return [1.0 if observation[1] >= 0 else -1.0]


def list_parts(quick):
    return [str(seed) for seed in SEEDS[: 1 if quick else 3]]


def measure_part(seed, quick):
    with tempfile.TemporaryDirectory() as directory:
        recording = plywise.record(
            push_along_velocity,
            ENV,
            episodes=DEMONSTRATION_COUNT,
            seed=int(seed),
            out=Path(directory, "demonstrations.npz"),
        )
        returns = {"The demonstrations": statistics.fmean(recording.returns)}
        for index, (label, flags) in enumerate(VARIANTS.items()):
            arguments = ["--steps", STEPS, "--eval-episodes", 0]
            arguments += [] if flags is None else ["--data", recording.out, *flags]
            run_training(ALGORITHM, ENV, seed, *arguments, directory=directory, name=str(index))
            run_directory = Path(directory, str(index))
            returns[label] = run_cli("eval", run_directory, "--latest", "--episodes", 100)["mean"]
    return returns


def format_result(result):
    parts, rows = list(result["parts"].values()), []
    for label in next(iter(parts), ()):
        returns = [part[label] for part in parts]
        each_seed = ", ".join(f"{x:.1f}" for x in returns)
        rows.append([label, f"{statistics.median(returns):.1f}", each_seed])
    return format_table(["Policy", "Median return", "Each seed"], rows)
