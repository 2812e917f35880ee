"""Simulator calls until the network solves a maze without search, and its later successes."""

import tempfile
from pathlib import Path

from benchmarks.harness.subprocess_runner import (
    SEEDS,
    format_table,
    run_cli,
    run_in_parallel,
    run_training,
)
from plywise.storage.metrics_file import read_rows

FOUR_ROOMS, RETENTION_ENV = "maze/four-rooms", "maze/two-walls"
HELD_OUT_SEEDS = (106, 107, 108, 109, 110)
"""The preset for the walled mazes was chosen after seeing the results on `SEEDS`."""
TASKS = [
    ("pi-iw", FOUR_ROOMS, "--steps 1000000", SEEDS[:3]),
    (
        "ppo",
        "benchmarks/envs/small_maze.py:make_four_rooms",
        "--steps 1000000 --epochs 4",
        SEEDS[:3],
    ),
    ("pi-hiw", FOUR_ROOMS, "--steps 1000000", SEEDS[:3]),
    ("pi-iw", "maze/three-walls", "--steps 400000", HELD_OUT_SEEDS),
    ("pi-iw", RETENTION_ENV, "--steps 400000", HELD_OUT_SEEDS),
]
LABELS = {"pi-hiw": "pi-HIW", "pi-iw": "pi-IW+", "ppo": "PPO"}


def measure_run(algorithm, env, options, seed):
    # The maze and the greedy policy are deterministic, so one episode is sufficient.
    eval_flags = "--eval-every", 10_000, "--log-every", 10_000, "--eval-episodes", 1, "--until", 1
    with tempfile.TemporaryDirectory() as directory:
        run = run_training(algorithm, env, seed, *options.split(), *eval_flags, directory=directory)
        if env == RETENTION_ENV and run["reached"]:
            total_steps = run["steps"] // 10_000 * 10_000 + 100_000
            run_cli(
                "resume",
                Path(directory, "run"),
                "--steps",
                total_steps,
                cache=Path(directory, "cache"),
            )
        history = read_rows(Path(directory, "run/metrics.jsonl"))
    keys = ("steps", "eval/mean_return", "train/mean_return")
    return {
        "peak_megabytes": run["megabytes"],
        "rows": [[row.get(key) for key in keys] for row in history],
    }


def measure_case(quick):
    tasks = [(task[:3], task[3][: 1 if quick else None]) for task in TASKS]
    runs = iter(
        run_in_parallel(measure_run, [(*task, seed) for task, seeds in tasks for seed in seeds])
    )
    return {"tasks": [[*task, [next(runs) for _ in seeds]] for task, seeds in tasks]}


def find_first_success(run):
    return next((index for index, (_, score, _) in enumerate(run["rows"]) if score == 1), None)


def format_result(result):
    def format_first_success(run):
        success_index = find_first_success(run)
        return "never" if success_index is None else f"{run['rows'][success_index][0] / 1000:.0f}"

    def format_retention(run):
        success_index = find_first_success(run)
        subsequent_rows = (
            [] if success_index is None else run["rows"][success_index + 1 : success_index + 11]
        )
        return f"{sum(score == 1 for _, score, _ in subsequent_rows)} of {len(subsequent_rows)}"

    rows = [
        [
            f"`{algorithm} {env} {options}`",
            ", ".join(map(format_first_success, runs)),
            ", ".join(map(format_retention, runs)) if env == RETENTION_ENV else "",
            f"{max(run['peak_megabytes'] for run in runs):,.0f}",
        ]
        for algorithm, env, options, runs in reversed(result["tasks"])
    ]
    header = [
        "`plywise train … --until 1`",
        "First solved, thousand calls",
        "Subsequent successes",
        "Peak MB",
    ]
    return format_table(header, rows)


def plot_result(result):
    from matplotlib.figure import Figure

    figure = Figure((9, 3.2), layout="constrained")
    solved_axes, training_axes = figure.subplots(1, 2, sharex=True)
    four_rooms_tasks = [task for task in result["tasks"] if "four" in task[1]]
    for colour, (algorithm, _, _, runs) in zip(("C1", "C2", "C0"), four_rooms_tasks, strict=True):
        success_steps = [
            run["rows"][index][0] / 1000
            for run in runs
            if (index := find_first_success(run)) is not None
        ]
        counts = [0, *range(1, len(success_steps) + 1), len(success_steps)]
        solved_axes.step(
            [0, *sorted(success_steps), 1000], counts, colour, where="post", label=LABELS[algorithm]
        )
        for run in runs:
            points = [(steps / 1000, mean) for steps, _, mean in run["rows"] if mean is not None]
            training_axes.plot(
                *zip(*points, strict=True), colour, alpha=0.6, linewidth=1, marker="."
            )
    x_label = "Thousand simulator calls"
    solved_axes.set(xlabel=x_label, ylabel="Seeds solved without search", yticks=range(4))
    training_axes.set(xlabel=x_label, ylabel="Training return, by seed")
    solved_axes.legend(title="four-rooms")
    return figure
