"""Builds the curves of each task, for the HTML page, the figures and the CSV tables."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import NDArray

from plywise.agents import registry
from plywise.tools.reporting.grouping import RunGroup, Task
from plywise.tools.reporting.run_loader import (
    AXES,
    ELO_KEY,
    EVAL_RETURN_KEY,
    FQE_RETURN_KEY,
    LOGGED_RETURN_KEY,
    ROLLOUT_SCORE_KEY,
    TRAIN_RETURN_KEY,
    to_printable,
)
from plywise.tools.reporting.statistics import Estimate, Series, estimate_curve

LEARNING_METRICS = (
    EVAL_RETURN_KEY,
    ROLLOUT_SCORE_KEY,
    "eval/team/*",
    ELO_KEY,
    TRAIN_RETURN_KEY,
    "train/team/*",
    FQE_RETURN_KEY,
    LOGGED_RETURN_KEY,
)
TITLES = {
    EVAL_RETURN_KEY: "Evaluation return",
    ROLLOUT_SCORE_KEY: "Score against rollouts",
    ELO_KEY: "Elo relative to the untrained policy",
    TRAIN_RETURN_KEY: "Training return",
    FQE_RETURN_KEY: "Discounted return, by fitted Q evaluation",
    LOGGED_RETURN_KEY: "Discounted return of the dataset",
    "eval/team/": "Evaluation return of ",
    "train/team/": "Training return of ",
}


class Curve(NamedTuple):
    group: RunGroup
    group_index: int
    """The group's index in its task, which selects the same line style in every chart."""
    aggregate: tuple[NDArray, Estimate] | None
    run_count: int
    individual_series: list[Series]
    """Individual runs, over the ranges that no confidence interval covers."""
    unfinished_series: list[Series]


class Chart(NamedTuple):
    metric: str
    axis: str
    curves: list[Curve]

    @property
    def title(self) -> str:
        return get_metric_title(self.metric)

    @property
    def x_label(self) -> str:
        if self.axis == "seconds":
            return "Seconds"
        labels = {get_step_label(curve.group) for curve in self.curves}
        if len(labels) == 1:
            return labels.pop()
        return " or ".join(["Steps", *sorted(x.lower() for x in labels - {ENV_STEPS_LABEL})])


ENV_STEPS_LABEL, SIMULATOR_CALLS_LABEL = "Environment steps", "Simulator calls"
UPDATES_LABEL = "Updates"


class TaskCharts(NamedTuple):
    learning: list[Chart]
    losses: dict[str, list[Chart]]
    """Loss charts by algorithm, because equally named losses are not comparable across them."""


def get_step_label(group: RunGroup) -> str:
    """Returns what the steps of the runs in `group` count."""
    if "updates" in group.runs[0].config:
        return UPDATES_LABEL
    is_planner = (
        group.algorithm in registry.ALGORITHMS
        and registry.resolve_algorithm_class(group.algorithm).requirements.simulator_access
        != "none"
    )
    return SIMULATOR_CALLS_LABEL if is_planner else ENV_STEPS_LABEL


def get_metric_title(metric: str) -> str:
    for prefix, title in TITLES.items():
        if metric == prefix or (prefix.endswith("/") and metric.startswith(prefix)):
            return to_printable(title + metric.removeprefix(prefix))
    return to_printable(metric)


def _make_curve(group: RunGroup, group_index: int, metric: str, axis: str) -> Curve | None:
    """Returns the curve of `metric` against `axis` for `group`, or None if it has no data."""
    run_series, excluded_series = (
        [series for run in subset if (series := run.get_series(metric, axis))]
        for subset in (group.aggregated_runs, group.excluded_runs)
    )
    if not (run_series or excluded_series):
        return None
    aggregate = estimate_curve(run_series) if run_series else None
    individual_series = run_series if len(run_series) > 1 else []
    if aggregate and aggregate[1].low is not None:
        x_min, x_max = aggregate[0][[0, -1]]
        # Tolerate small differences in where runs start and end, especially on the time axis.
        margin = (x_max - x_min) / 20
        individual_series = [
            run.slice_range(x_max, math.inf) for run in run_series if run.x[-1] > x_max + margin
        ]
        individual_series += [
            run.slice_range(-math.inf, x_min) for run in run_series if run.x[0] < x_min - 4 * margin
        ]
    individual_series, excluded_series = (
        [run.downsample_points() for run in subset]
        for subset in (individual_series, excluded_series)
    )
    return Curve(group, group_index, aggregate, len(run_series), individual_series, excluded_series)


def _make_charts(
    task: Task, groups: Sequence[RunGroup], metrics: Sequence[str], axes: Sequence[str]
) -> list[Chart]:
    charts = []
    for metric in metrics:
        for axis in axes:
            curves = [
                _make_curve(group, task.groups.index(group), metric, axis) for group in groups
            ]
            charts.append(Chart(metric, axis, [curve for curve in curves if curve]))
    return [chart for chart in charts if chart.curves]


def make_task_charts(task: Task, extra_patterns: Sequence[str]) -> TaskCharts:
    """Returns the learning and loss charts of `task`, including the `extra_patterns` metrics."""
    metrics = task.match_metrics([*LEARNING_METRICS, *extra_patterns])
    if (
        ELO_KEY in metrics
        and TRAIN_RETURN_KEY in metrics
        and TRAIN_RETURN_KEY not in task.match_metrics(extra_patterns)
    ):
        # In self-play this is the first player's return, which does not measure strength.
        metrics.remove(TRAIN_RETURN_KEY)
    losses = {}
    for algorithm in dict.fromkeys(group.algorithm for group in task.groups):
        groups = [group for group in task.groups if group.algorithm == algorithm]
        losses[algorithm] = _make_charts(
            task, groups, task.match_metrics(["loss/*", "holdout/loss/*"]), ["steps"]
        )
    learning_charts = _make_charts(task, task.groups, metrics, AXES)
    return TaskCharts(learning_charts, {name: charts for name, charts in losses.items() if charts})
