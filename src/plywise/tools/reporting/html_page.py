"""Renders page.html: builds the template's context and its formatting filters."""

import base64
import math
import statistics
from collections.abc import Sequence
from importlib import resources

import jinja2

from plywise.tools.formatting import format_count, format_duration
from plywise.tools.reporting import plots
from plywise.tools.reporting.charts import (
    SIMULATOR_CALLS_LABEL,
    UPDATES_LABEL,
    TaskCharts,
    get_metric_title,
    get_step_label,
)
from plywise.tools.reporting.grouping import (
    SCORE_METRICS,
    RunGroup,
    Task,
    format_value,
    list_differing_options,
)
from plywise.tools.reporting.run_loader import ELO_KEY, EVAL_RETURN_KEY
from plywise.tools.reporting.statistics import (
    BOOTSTRAP_RESAMPLES,
    MAX_CURVE_POINTS,
    MIN_RUNS_FOR_INTERVAL,
)
from plywise.tools.reporting.tables import make_run_row


def format_number(value: float | None) -> str:
    if value is None:
        return "\N{EN DASH}"
    text = f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0:.4g}"
    return text.replace("-", "\N{MINUS SIGN}")


def _compute_mean_timings(group: RunGroup) -> dict[str, float] | None:
    """Returns the mean seconds per phase, their total, and the training steps per second.

    It uses only the run summaries, in which the phases sum to the total.
    """
    summaries = [run.summary for run in group.aggregated_runs if run.summary.get("seconds", 0) > 0]
    if not summaries:
        return None
    total_seconds, compile_seconds, eval_seconds, steps = (
        statistics.fmean(summary.get(name, 0) for summary in summaries)
        for name in ("seconds", "compile_seconds", "eval_seconds", "steps")
    )
    train_seconds = max(total_seconds - compile_seconds - eval_seconds, 0)
    phase_seconds = {
        "training": train_seconds,
        "evaluating": eval_seconds,
        "compiling": compile_seconds,
    }
    return phase_seconds | {
        "total": total_seconds,
        "speed": steps / train_seconds if train_seconds else 0,
    }


def _format_step_range(group: RunGroup) -> str:
    steps = [min(run.get_total("steps"), group.score_step) for run in group.aggregated_runs]
    return " to ".join(f"{step:,.0f}" for step in sorted({min(steps), max(steps)}))


def _list_group_notes(group: RunGroup) -> list[str]:
    notes = []
    if unfinished_count := sum(not run.is_finished for run in group.runs):
        notes.append(f"{format_count(unfinished_count, 'unfinished run')} not scored")
    if group.score_step < math.inf:
        notes.append("step budgets differ, so all runs are scored at the smallest budget")
    if "until" in group.options and group.finished_runs:
        reached_count = sum(run.status == "reached" for run in group.finished_runs)
        target = format_value(group.options["until"])
        note = f"{reached_count} of {len(group.finished_runs)} reached {target}"
        # A run that did not reach the target has an infinite step count, not a missing one.
        median_steps = statistics.median(
            run.summary["steps"] if run.status == "reached" else math.inf
            for run in group.finished_runs
        )
        notes.append(
            note + (f", at a median of {median_steps:,.0f} steps" * (median_steps < math.inf))
        )
    if all(run.config.get("eval_episodes") == 0 for run in group.runs):
        notes.append("never evaluated")
    return notes


def _list_task_warnings(task: Task) -> list[str]:
    score_metrics, runs = task.match_metrics(SCORE_METRICS), task.runs
    opponent = format_value(runs[0].config.get("eval_opponent"))
    step_labels = {get_step_label(group) for group in task.groups}
    conditions = {
        "Runs that stopped on reaching their target end on a good score by design. Compare the "
        "steps that they took.": any(run.status == "reached" for run in runs),
        "These agents are competitive, so there is no single score. Each team played the other "
        "teams of its own run: a higher return may mean a weaker opponent.": score_metrics
        and EVAL_RETURN_KEY not in score_metrics,
        "No evaluation was recorded. Training returns include exploration, so they are not used as "
        "a score; run plywise eval.": not score_metrics,
        f"The return is against a {opponent} opponent. Elo is relative to each run's own untrained "
        "policy, so it shows progress but cannot rank runs.": (task.match_metrics([ELO_KEY])),
        "A planner's steps are simulator calls, which are not comparable with the other "
        "algorithms' environment steps.": step_labels > {SIMULATOR_CALLS_LABEL},
        "An offline run's steps are gradient updates, which are not comparable with the other "
        "algorithms' steps.": step_labels > {UPDATES_LABEL},
        "These runs used different machines, so their times are not comparable.": (
            len(set().union(*(run.hardware for run in runs))) > 1
        ),
    }
    return [text for text, is_applicable in conditions.items() if is_applicable]


def _make_section_context(task: Task, charts: TaskCharts) -> dict[str, object]:
    timings = [_compute_mean_timings(group) for group in task.groups]
    return {
        "task": task,
        "charts": charts,
        "score_metrics": task.match_metrics(SCORE_METRICS),
        "warnings": _list_task_warnings(task),
        "timings": timings,
        "max_seconds": max((timing["total"] for timing in timings if timing), default=0),
        "options": list_differing_options(task.groups),
        "hardware": sorted(set().union(*(run.hardware for run in task.runs))),
    }


def render_page(
    title: str, tasks: Sequence[Task], charts: Sequence[TaskCharts], load_errors: Sequence[str]
) -> str:
    """Returns the self-contained HTML report. `load_errors` lists why runs could not be read."""
    renderer = plots.SvgChartRenderer()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "format_number": format_number,
        "format_duration": format_duration,
        "format_count": format_count,
        "format_value": format_value,
        "get_metric_title": get_metric_title,
        "get_line_style": plots.get_line_style,
        "format_step_range": _format_step_range,
        "list_group_notes": _list_group_notes,
        "make_run_row": make_run_row,
        "render_chart": lambda *chart: base64.b64encode(renderer.render_svg(*chart)).decode(),
    }
    template = (resources.files("plywise.tools.reporting") / "page.html").read_text("utf-8")
    runs = [run for task in tasks for run in task.runs]
    return environment.from_string(template).render(
        title=title,
        generator_name=plots.GENERATOR_NAME,
        sections=[_make_section_context(*pair) for pair in zip(tasks, charts, strict=True)],
        runs=runs,
        flagged_runs=[run for run in runs if run.notes or not run.is_finished],
        skipped=load_errors,
        min_runs=MIN_RUNS_FOR_INTERVAL,
        resamples=BOOTSTRAP_RESAMPLES,
        max_points=MAX_CURVE_POINTS,
    )
