"""Partitions runs into tasks, and each task into groups that differ only in their seeds."""

import collections
import dataclasses
import json
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

from plywise.config.run_options import ENV_KWARGS_OPTIONS, RESUME_MUTABLE_OPTIONS
from plywise.core.types import OptionValues
from plywise.tools.reporting.metric_columns import matches_any_pattern
from plywise.tools.reporting.run_loader import (
    EVAL_RETURN_KEY,
    FQE_RETURN_KEY,
    ROLLOUT_SCORE_KEY,
    RunData,
    to_printable,
)
from plywise.tools.reporting.statistics import Score

TASK_OPTIONS = ("env", *ENV_KWARGS_OPTIONS, "eval_opponent", "eval_rollouts")
"""Options that define a task. Scores are comparable only if these are equal."""
NON_LEARNING_OPTIONS = {*RESUME_MUTABLE_OPTIONS, "seed", "eval_episodes", "log_info"} - {"until"}
"""Options ignored in grouping. `until` does not affect learning, but determines the last step."""
SCORE_METRICS = (EVAL_RETURN_KEY, ROLLOUT_SCORE_KEY, "eval/team/*", FQE_RETURN_KEY)
MAX_LABEL_LENGTH = 60


def _group_items[Item](key: Callable[[Item], Hashable], items: Iterable[Item]) -> list[list[Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def format_value(value: object) -> str:
    if value is None:
        return "unset"
    return to_printable(value if isinstance(value, str) else json.dumps(value, default=str))


@dataclasses.dataclass(eq=False)
class RunGroup:
    """Runs with the same learning options. Only one run per seed is counted."""

    runs: list[RunData]
    label: str = ""

    def __post_init__(self) -> None:
        self.algorithm = format_value(self.runs[0].config["algorithm"])
        self.options = _get_learning_options(self.runs[0])
        unique_runs = []
        for same_seed_runs in _group_items(lambda run: run.config["seed"], self.runs):
            unique_runs.append(
                max(same_seed_runs, key=lambda run: (run.is_finished, run.get_total("steps")))
            )
            for run in same_seed_runs:
                if run is not unique_runs[-1]:
                    run.notes.append(
                        f"duplicates the seed of {unique_runs[-1].name}, which is counted instead"
                    )
        self.finished_runs = [run for run in unique_runs if run.is_finished]
        self.aggregated_runs = self.finished_runs or unique_runs
        """The runs in the aggregate curve. An unfinished run would truncate it."""
        self.excluded_runs = [run for run in unique_runs if run not in self.aggregated_runs]
        self.score_step = math.inf
        """The step at which runs are scored: the smallest budget, if their budgets differ."""
        if len({run.config["steps"] for run in self.finished_runs}) > 1:
            final_steps = [
                run.summary["steps"] for run in self.finished_runs if run.status == "finished"
            ]
            self.score_step = min(final_steps, default=math.inf)

    def compute_score(self, metric: str) -> Score | None:
        values = [run.get_final_value(metric, self.score_step) for run in self.finished_runs]
        valid_values = [value for value in values if value is not None]
        return Score.from_values(valid_values) if valid_values else None

    @property
    def directory_name(self) -> str:
        path = self.aggregated_runs[0].directory.path
        return to_printable(path.parent.name if path.name.startswith("seed-") else path.name)


@dataclasses.dataclass(eq=False)
class Task:
    name: str
    groups: list[RunGroup]

    @property
    def runs(self) -> list[RunData]:
        return [run for group in self.groups for run in group.runs]

    def match_metrics(self, patterns: Sequence[str]) -> list[str]:
        """Returns the metrics of any run that match `patterns`, in pattern order."""
        available_metrics = dict.fromkeys(name for run in self.runs for name in run.columns)
        return [
            *dict.fromkeys(
                name
                for pattern in patterns
                for name in available_metrics
                if matches_any_pattern(name, [pattern])
            )
        ]


def _get_learning_options(run: RunData) -> OptionValues:
    ignored_names = {*NON_LEARNING_OPTIONS, *TASK_OPTIONS, "algorithm"}
    if "cluster" in run.config:
        ignored_names.remove("max_staleness")
    return {name: value for name, value in run.config.items() if name not in ignored_names}


def list_differing_options(groups: Sequence[RunGroup]) -> list[str]:
    """Returns the options whose values differ among the `groups` whose algorithms have them."""
    names = dict.fromkeys(name for group in groups for name in group.options)
    differing_names = []
    for name in names:
        algorithms_with_option = {group.algorithm for group in groups if name in group.options}
        comparable_groups = [
            group
            for group in groups
            if group.algorithm in algorithms_with_option or name == "until"
        ]
        if len({format_value(group.options.get(name)) for group in comparable_groups}) > 1:
            differing_names.append(name)
    return differing_names


def _disambiguate_names(names: Sequence[str]) -> list[str]:
    """Returns `names` with a numeric suffix on each duplicate."""
    counts, occurrences = collections.Counter(names), collections.Counter[str]()
    unique_names = []
    for name in names:
        occurrences[name] += 1
        unique_names.append(f"{name} ({occurrences[name]})" if counts[name] > 1 else name)
    return unique_names


def _assign_labels(groups: list[RunGroup]) -> None:
    """Labels each group by its algorithm and differing options, or its directory if too long."""
    for algorithm_groups in _group_items(lambda group: group.algorithm, groups):
        names = list_differing_options(algorithm_groups)
        labels = [
            ", ".join(
                [
                    group.algorithm,
                    *(
                        f"{name}={format_value(value)}"
                        for name, value in group.options.items()
                        if name in names
                    ),
                ]
            )
            for group in algorithm_groups
        ]
        if len(algorithm_groups) > 1 and max(map(len, labels)) > MAX_LABEL_LENGTH:
            labels = [f"{group.algorithm}, {group.directory_name}" for group in algorithm_groups]
        for group, label in zip(algorithm_groups, _disambiguate_names(labels), strict=True):
            group.label = label


def _make_task_key(run: RunData) -> tuple[str, ...]:
    def format_option(name: str) -> str:
        value = run.config.get(name)
        try:
            # Keyword argument order must not distinguish tasks.
            mapping = (
                json.loads(value) if name in ENV_KWARGS_OPTIONS and isinstance(value, str) else None
            )
        except ValueError:
            mapping = None
        return format_value(
            json.dumps(mapping, sort_keys=True, ensure_ascii=False) if mapping else value
        )

    code_history = " then ".join(version or "unrecorded" for version in run.code_versions)
    # Different custom environments, such as lambdas, may have the same name.
    return (*map(format_option, TASK_OPTIONS), code_history, run.env_signature)


def _make_group_key(run: RunData) -> str:
    return json.dumps(
        [run.config["algorithm"], _get_learning_options(run)], sort_keys=True, default=str
    )


def group_runs_by_task(runs: Sequence[RunData]) -> list[Task]:
    """Returns the tasks of `runs`, each named by its environment and distinguishing options."""
    partitions = _group_items(_make_task_key, runs)
    keys, names = [_make_task_key(task_runs[0]) for task_runs in partitions], []
    for key in keys:
        same_env_keys = [other_key for other_key in keys if other_key[0] == key[0]]
        details = [
            f"{name}={key[index]}"
            for index, name in enumerate([*TASK_OPTIONS, "code"])
            if len({other_key[index] for other_key in same_env_keys}) > 1
        ]
        names.append(", ".join([key[0], *details]))
    tasks = []
    for name, task_runs in zip(_disambiguate_names(names), partitions, strict=True):
        groups = [RunGroup(group_runs) for group_runs in _group_items(_make_group_key, task_runs)]
        _assign_labels(groups)
        tasks.append(Task(name, groups))
    return tasks
