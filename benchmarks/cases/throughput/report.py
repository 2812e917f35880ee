"""Cost of a report on 50 runs with a million metrics records, and confidence interval coverage."""

import json
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
import tomli_w

import plywise
from benchmarks.harness.subprocess_runner import format_table, run_cli
from plywise.tools.reporting.statistics import estimate_iqm

RUN_COUNT, RECORD_COUNT = 50, 20_000
SHAPES = {"10 groups of 5 seeds": (1, 10), "50 groups": (1, 50), "50 environments": (50, 1)}
"""Per shape: the environment count, and the group count per environment."""


def write_runs(runs_directory, template_run):
    """Writes `RUN_COUNT` runs, each repeating the records of `template_run` with added noise."""
    history, generator = template_run.history, np.random.default_rng(0)
    training_record = next(row for row in history[1:] if "eval/mean_return" not in row)
    for run_index in range(RUN_COUNT):
        run_directory = runs_directory / f"run-{run_index}"
        run_directory.mkdir(parents=True)
        shutil.copy(template_run.path / "run.json", run_directory)
        with (run_directory / "metrics.jsonl").open("w") as file:
            for step in range(1, RECORD_COUNT + 1):
                row = training_record if step % 10 else history[-1]
                noise = generator.normal(1, 0.2, len(row)).tolist()
                pairs = zip(row.items(), noise, strict=True)
                row = {name: x * factor if type(x) is float else x for (name, x), factor in pairs}
                row |= {"steps": 1000 * step, "seconds": step * (0.1 + run_index / 1000)}
                file.write(json.dumps(row) + "\n")
        final_counters = {name: row[name] for name in ("steps", "seconds")}
        (run_directory / "summary.json").write_text(
            json.dumps(template_run.summary | final_counters)
        )


def write_configs(runs_directory, template_run, env_count, group_count):
    for run_index in range(RUN_COUNT):
        config = template_run.config | {"seed": run_index, "steps": 1000 * RECORD_COUNT}
        config |= {
            "env": f"Task{run_index % env_count}-v0",
            "learning_rate": (1 + run_index % group_count) / 1e4,
        }
        (runs_directory / f"run-{run_index}/config.toml").write_text(tomli_w.dumps(config))


def measure_coverage(run_count):
    """Returns the fraction of intervals that contain 0, the IQM of the standard normal scores."""
    _, low, high = estimate_iqm(np.random.default_rng(1).normal(size=(4000, run_count)))
    return float(np.mean((low <= 0) & (high >= 0)))


def measure_case(quick):
    shapes = {}
    with tempfile.TemporaryDirectory() as directory:
        runs_directory, report_path = Path(directory, "runs"), Path(directory, "report.html")
        options = {"steps": 4096, "log_every": 256, "eval_every": 0}
        template_run = plywise.train(
            "ppo", "CartPole-v1", out=Path(directory, "template"), **options
        )
        write_runs(runs_directory, template_run)
        for name, shape in SHAPES.items():
            write_configs(runs_directory, template_run, *shape)
            repetitions = [
                run_cli("report", runs_directory, "--out", report_path)
                for _ in range(1 if quick else 3)
            ]
            keys = ("process_seconds", "cpu_seconds", "megabytes")
            shapes[name] = {
                key: statistics.median(repetition[key] for repetition in repetitions)
                for key in keys
            }
            shapes[name]["page"] = report_path.stat().st_size / 1e6
        input_megabytes = (
            sum(file.stat().st_size for file in runs_directory.glob("*/metrics.jsonl")) / 1e6
        )
    return {
        "shapes": shapes,
        "input": input_megabytes,
        "coverage": {run_count: measure_coverage(run_count) for run_count in (5, 10, 20)},
    }


def format_result(result):
    rows = [
        [name, f"{x['process_seconds']:.1f}", f"{x['page']:.1f}", f"{x['megabytes']:,.0f}"]
        for name, x in result["shapes"].items()
    ]
    header = [f"50 runs, {result['input']:,.0f} MB of metrics", "Seconds", "Page, MB", "Memory, MB"]
    coverage_text = ", ".join(f"{x:.0%} with {runs} runs" for runs, x in result["coverage"].items())
    return (
        f"{format_table(header, rows)}\n\nCoverage of the 95% confidence interval: {coverage_text}."
    )
