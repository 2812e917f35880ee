"""The report as tidy CSV tables: one row per record, and one column per variable."""

import csv
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TextIO

from plywise.tools.reporting.charts import TaskCharts
from plywise.tools.reporting.grouping import SCORE_METRICS, RunGroup, Task
from plywise.tools.reporting.metric_columns import MetricsReader, is_number
from plywise.tools.reporting.run_loader import EVAL_RETURN_KEY, RunData

type Row = dict[str, object]
type Table = list[Row]

HEADER_PREFIX = "environment,group,"
"""The start of every CSV header. It also identifies the files of an earlier report."""
SCORE_COLUMNS = (
    "metric",
    "runs",
    "iqm",
    "low",
    "high",
    "mean",
    "least",
    "most",
    "at_step",
    "reached",
)
RUN_COLUMNS = ["run", "algorithm", "seed", "status", "steps", "seconds", "compile_seconds"]
RUN_COLUMNS += ["eval_seconds", "final_return", "best_return", "notes"]
CURVE_COLUMNS = ("metric", "axis", "x", "runs", "iqm", "low", "high")


def _make_key_columns(task: Task, group: RunGroup) -> Row:
    return {"environment": task.name, "group": group.label}


def make_score_table(tasks: Sequence[Task]) -> Table:
    return [
        _make_key_columns(task, group)
        | {"metric": metric, "runs": len(score.values)}
        | {"iqm": score.iqm, "low": score.low, "high": score.high}
        | {"mean": statistics.fmean(score.values)}
        | {"least": min(score.values), "most": max(score.values)}
        | {"at_step": None if group.score_step == math.inf else group.score_step}
        | {"reached": sum(run.status == "reached" for run in group.finished_runs)}
        for task in tasks
        for group in task.groups
        for metric in task.match_metrics(SCORE_METRICS)
        if (score := group.compute_score(metric))
    ]


def make_run_row(run: RunData) -> Row:
    return (
        {"run": run.name, "algorithm": run.config["algorithm"], "seed": run.config["seed"]}
        | {"status": run.status, "steps": int(run.get_total("steps"))}
        | {"seconds": float(run.get_total("seconds"))}
        | {name: run.summary.get(name) for name in ("compile_seconds", "eval_seconds")}
        | {
            "final_return": run.get_final_value(EVAL_RETURN_KEY),
            "best_return": run.summary.get("best_return"),
        }
        | {"notes": "; ".join(run.notes)}
    )


def make_run_table(tasks: Sequence[Task]) -> Table:
    return [
        _make_key_columns(task, group) | make_run_row(run)
        for task in tasks
        for group in task.groups
        for run in group.runs
    ]


def _iterate_curve_rows(task: Task, charts: TaskCharts) -> Iterator[Row]:
    for chart in sum(charts.losses.values(), charts.learning):
        for curve in chart.curves:
            if curve.aggregate:
                x, estimate = curve.aggregate
                key_columns = _make_key_columns(task, curve.group) | {
                    "metric": chart.metric,
                    "axis": chart.axis,
                }
                columns = [[None] * len(x) if y is None else y.tolist() for y in (x, *estimate)]
                for point in zip(*columns, strict=True):
                    values = dict(zip(("x", "iqm", "low", "high"), point, strict=True))
                    yield key_columns | values | {"runs": curve.run_count}


def _iterate_metric_rows(tasks: Sequence[Task]) -> Iterator[Mapping[str, object]]:
    """Yields the metrics rows of all runs, streamed from disk to bound memory use."""
    for task in tasks:
        for group in task.groups:
            for run in group.runs:
                key_columns = _make_key_columns(task, group) | {
                    "run": run.name,
                    "seed": run.config["seed"],
                }
                for row in MetricsReader(run.directory.metrics_path):
                    yield row | key_columns


def make_csv_tables(
    tasks: Sequence[Task], charts: Sequence[TaskCharts]
) -> dict[str, tuple[Sequence[str], Iterable[Mapping[str, object]]]]:
    """Returns, by file name, each table's columns after `HEADER_PREFIX` and its rows."""
    metrics = dict.fromkeys(
        name for task in tasks for run in task.runs for name in run.metric_names
    )
    curves = (row for pair in zip(tasks, charts, strict=True) for row in _iterate_curve_rows(*pair))
    return {
        "scores.csv": (SCORE_COLUMNS, make_score_table(tasks)),
        "runs.csv": (RUN_COLUMNS, make_run_table(tasks)),
        "curves.csv": (CURVE_COLUMNS, curves),
        "metrics.csv": (["run", "seed", *metrics], _iterate_metric_rows(tasks)),
    }


def _sanitise_cell(value: object) -> str | float | None:
    if isinstance(value, str):
        # Escape strings that a spreadsheet would execute as formulas (CSV injection).
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return value if is_number(value) else None


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    names, writer = [*HEADER_PREFIX.split(",")[:-1], *columns], csv.writer(file)
    writer.writerow(map(_sanitise_cell, names))
    writer.writerows([_sanitise_cell(row.get(name)) for name in names] for row in rows)
