"""`report`: writes an HTML page and, optionally, CSV tables and figures for a set of runs."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plywise.core.errors import UsageError
from plywise.storage.atomic_files import replace_atomically
from plywise.storage.output_paths import require_replaceable, reserve_default_path
from plywise.storage.run_directory import RunPath
from plywise.tools.reporting import plots, tables
from plywise.tools.reporting.charts import Chart, TaskCharts, make_task_charts
from plywise.tools.reporting.grouping import Task, format_value, group_runs_by_task
from plywise.tools.reporting.html_page import render_page
from plywise.tools.reporting.metric_columns import matches_any_pattern
from plywise.tools.reporting.options import ReportOptions
from plywise.tools.reporting.run_loader import RunData, find_runs, read_run, to_printable

logger = logging.getLogger("plywise")


@dataclasses.dataclass(frozen=True)
class ReportResult:
    path: Path
    scores: tables.Table
    """The rows of scores.csv."""
    runs: tables.Table
    """The rows of runs.csv."""
    skipped: list[str]
    """The error message of each run directory that could not be read."""
    files: list[Path]
    """The paths of the CSV tables and figures that were written."""

    def to_json(self) -> dict[str, object]:
        json_data: dict[str, object] = {
            "out": str(self.path),
            "scores": self.scores,
            "runs": self.runs,
        }
        return json_data | {"skipped": self.skipped, "files": [str(file) for file in self.files]}


def _require_path_outside_runs(path: Path, runs: Sequence[Path]) -> None:
    for run in runs:
        if path.resolve().is_relative_to(run.resolve()):
            raise UsageError(
                f"{path} is inside the run directory {run}, which report never modifies; choose "
                "another output path"
            )


def _check_output_path(path: Path, marker: str) -> None:
    # A PDF stores its creator at the end, and the other formats have `marker` near the start.
    require_replaceable(path, marker.encode(), "was not written by report", head_bytes=4096)


def _load_runs(
    run_paths: dict[Path, bool], metrics: Sequence[str]
) -> tuple[list[RunData], list[str]]:
    """Returns the runs, and errors for those skipped. An explicitly named run must be readable."""
    runs, load_errors = [], []
    for path, is_explicit in run_paths.items():
        try:
            runs.append(read_run(path, metrics))
        except UsageError as error:
            if is_explicit:
                raise
            load_errors.append(to_printable(str(error)))
    if not runs:
        raise UsageError(f"no run could be read: {load_errors[0]}")
    for reason in load_errors:
        logger.warning("skipped: %s", reason)
    available_metrics = {name for run in runs for name in run.metric_names}
    for pattern in metrics:
        if not any(matches_any_pattern(name, [pattern]) for name in available_metrics):
            raise UsageError(
                f"no run has a metric {pattern!r}; available metrics: "
                f"{', '.join(sorted(available_metrics))}"
            )
    return runs, load_errors


def _assign_figure_names(
    tasks: Sequence[Task], charts: Sequence[TaskCharts], file_format: str
) -> dict[str, tuple[Chart, str]]:
    """Returns each learning chart and its task name, keyed by a unique file name."""

    def sanitise_name(text: str) -> str:
        return re.sub(r"[^\w.]+", "-", text).strip("-.").encode()[:80].decode(errors="ignore")

    figures, used_stems = dict[str, tuple[Chart, str]](), set()
    for task, (learning_charts, _) in zip(tasks, charts, strict=True):
        for chart in learning_charts:
            stem = f"{sanitise_name(task.name)}-{sanitise_name(chart.metric)}-{chart.axis}".lstrip(
                "-"
            )
            # Some file systems ignore case.
            if stem.lower() in used_stems:
                stem += f"-{len(figures)}"
            used_stems.add(stem.lower())
            figures[f"{stem}.{file_format}"] = chart, task.name
    return figures


def _make_default_title(tasks: Sequence[Task]) -> str:
    algorithms = dict.fromkeys(group.algorithm for task in tasks for group in task.groups)
    envs = dict.fromkeys(format_value(task.runs[0].config["env"]) for task in tasks)
    algorithm_label = (
        ", ".join(algorithms) if len(algorithms) <= 4 else f"{len(algorithms)} algorithms"
    )
    env_label = " and ".join(envs) if len(envs) <= 2 else f"{len(envs)} environments"
    return f"{algorithm_label} on {env_label}"


def report(*runs: RunPath | Sequence[RunPath], **options: Any) -> ReportResult:
    """Writes an HTML report on `runs`: run directories, their parents, or lists of either.

    `options` are the fields of `ReportOptions`. The runs are not modified.
    """
    options |= {name: os.fspath(x) for name, x in options.items() if isinstance(x, os.PathLike)}
    report_options = ReportOptions(**options)
    paths = [
        x
        for argument in runs
        for x in ([argument] if isinstance(argument, str | os.PathLike) else argument)
    ]
    if not paths:
        raise UsageError("report requires at least one run directory, as in: report runs/pole")
    output_path, csv_directory, figure_directory = (
        Path(x or "").expanduser()
        for x in (report_options.out, report_options.csv, report_options.figures)
    )
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"out must end in .html, got {report_options.out!r}")
    run_paths = find_runs(paths)
    for target_path in (
        output_path,
        *[csv_directory] * bool(report_options.csv),
        *[figure_directory] * bool(report_options.figures),
    ):
        _require_path_outside_runs(target_path, list(run_paths))
        if file := next(
            (x for x in (target_path, *target_path.parents) if x != output_path and x.is_file()),
            None,
        ):
            raise UsageError(f"cannot write in {file}, which is a file and not a directory")
    with contextlib.ExitStack() as stack:
        if "out" not in options:
            output_path = stack.enter_context(reserve_default_path(output_path))
        return _write_report(
            run_paths, report_options, output_path, csv_directory, figure_directory
        )


def _write_report(
    run_paths: dict[Path, bool],
    report_options: ReportOptions,
    output_path: Path,
    csv_directory: Path,
    figure_directory: Path,
) -> ReportResult:
    _check_output_path(output_path, f'name="generator" content="{plots.GENERATOR_NAME}"')

    runs, load_errors = _load_runs(run_paths, report_options.metrics)
    tasks = group_runs_by_task(runs)
    charts = [make_task_charts(task, report_options.metrics) for task in tasks]
    csv_tables = tables.make_csv_tables(tasks, charts) if report_options.csv else {}
    figures = (
        _assign_figure_names(tasks, charts, report_options.figure_format)
        if report_options.figures
        else {}
    )
    markers_by_path = {csv_directory / name: tables.HEADER_PREFIX for name in csv_tables}
    markers_by_path |= {figure_directory / name: plots.GENERATOR_NAME for name in figures}
    for path, marker in markers_by_path.items():
        _check_output_path(path, marker)

    html = render_page(
        to_printable(report_options.title or _make_default_title(tasks)), tasks, charts, load_errors
    )
    with replace_atomically(output_path) as temporary_path:
        temporary_path.write_text(html, "utf-8")
    for name, (columns, rows) in csv_tables.items():
        # Without the byte-order mark, Excel misreads names that are not ASCII.
        with replace_atomically(csv_directory / name) as temporary_path:  # noqa: SIM117
            with temporary_path.open(
                "w", encoding="utf-8-sig", errors="replace", newline=""
            ) as file:
                tables.write_csv(file, columns, rows)
    for name, (chart, task) in figures.items():
        with replace_atomically(figure_directory / name) as temporary_path:
            temporary_path.write_bytes(
                plots.render_paper_figure(chart, task, report_options.figure_format)
            )
    return ReportResult(
        output_path,
        tables.make_score_table(tasks),
        tables.make_run_table(tasks),
        load_errors,
        list(markers_by_path),
    )
