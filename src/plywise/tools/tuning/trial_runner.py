"""Trains a trial's runs and scores them."""

import dataclasses
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from plywise.config.resolution import resolve_train_arguments
from plywise.config.run_config import RunConfig
from plywise.core.errors import UsageError
from plywise.envs.registry import EnvSource, needs_user_code
from plywise.storage.fingerprints import compute_environment_fingerprint
from plywise.storage.metrics_file import MetricsRow
from plywise.tools.reporting.metric_columns import is_number
from plywise.tools.tuning.options import TuneOptions
from plywise.tools.tuning.study_store import Trial
from plywise.training.api import train_runs
from plywise.training.monitoring.metrics_logger import LoggingHooks

DEFAULT_EVALUATION_COUNT = 10
"""The number of evaluations per run, unless `eval_every` is set."""
PRUNING_FRACTIONS = (0.3, 0.6)
"""The fractions of `steps` after which a trial may be pruned."""


class NoScoreError(UsageError):
    pass


class EnvironmentChangedError(UsageError):
    pass


def compute_run_score(rows: list[MetricsRow], steps: int, tune_options: TuneOptions) -> float:
    """Returns the mean of the metric over `rows`, or over the last quarter of `steps`.

    The maximum is not used, because it would favour high-variance policies.
    """
    if not (rows := [row for row in rows if is_number(row.get("steps"))]):
        raise UsageError(
            "a run's metrics.jsonl has no valid row; remove its directory to retrain it"
        )
    scored_rows = [row for row in rows if is_number(row.get(tune_options.metric))]
    # Agents may be detected as competitive only after an evaluation has logged a mean return.
    if not scored_rows or (
        tune_options.metric.startswith("eval/") and scored_rows[-1] is not rows[-1]
    ):
        available_metrics = ", ".join(
            name for name in rows[-1] if name.startswith(("eval/", "train/", "fqe/", "holdout/"))
        )
        raise NoScoreError(
            f"these runs have no {tune_options.metric}, so trials cannot be ranked; set `metric` "
            f"to one of {available_metrics}"
        )
    if tune_options.objective == "final":
        scored_rows = [row for row in scored_rows if row["steps"] > 0.75 * steps] or scored_rows[
            -1:
        ]
    return statistics.fmean(row[tune_options.metric] for row in scored_rows)


class TrialRunner:
    def __init__(
        self,
        algorithm: str,
        env: EnvSource | None,
        fixed_options: dict[str, object],
        defaults: RunConfig,
        tune_options: TuneOptions,
        progress: bool,
    ):
        self._algorithm, self._env, self._tune_options, self._progress = (
            algorithm,
            env,
            tune_options,
            progress,
        )
        self.fingerprint = compute_environment_fingerprint(env) if env else None
        run_options, warmup_steps = (
            defaults.run_options,
            getattr(defaults.algorithm, "warmup_steps", 0),
        )
        self._steps, self.seed = run_options.steps, run_options.seed
        self._budget_name = run_options.budget_name
        has_no_evaluator = env is None and run_options.fqe_updates == 0
        eval_every = (
            run_options.eval_every
            if "eval_every" in fixed_options or has_no_evaluator
            else -(-run_options.steps // DEFAULT_EVALUATION_COUNT)
        )
        self.train_options = fixed_options | {"eval_every": eval_every}
        # Prune only at scheduled evaluations, so that pausing there does not change any score.
        candidate_steps = (
            {
                round(fraction * run_options.steps / eval_every) * eval_every
                for fraction in PRUNING_FRACTIONS
            }
            if eval_every
            else set()
        )
        self.pruning_steps = sorted(
            step
            for step in candidate_steps
            if tune_options.prune and warmup_steps < step < run_options.steps
        )
        if tune_options.prune and not self.pruning_steps:
            raise UsageError(
                "prune requires an evaluation after the warm-up and well before the end, got "
                f"eval_every={eval_every} and steps={run_options.steps}; decrease eval_every or "
                "increase steps"
            )
        # Without exact resumption, a pause truncates the running episodes, so trial 0 would differ
        # from an uninterrupted run with the defaults.
        resumes_exactly = run_options.simulator or not needs_user_code(defaults.env)
        self._can_pause = resumes_exactly and tune_options.metric.startswith(("eval/", "fqe/"))
        self._first_evaluation_step = (
            (warmup_steps // eval_every + 1) * eval_every if eval_every else run_options.steps
        )

    def _require_unchanged_code(self) -> None:
        """Raises `EnvironmentChangedError` if the environment's source file has changed.

        Each run executes a `file.py:name` again. Other environments are loaded only once.
        """
        if not (isinstance(self._env, str) and ".py:" in self._env):
            return
        if compute_environment_fingerprint(self._env) != self.fingerprint:
            raise EnvironmentChangedError(
                f"the code of {self._env} changed during the study, so later scores would not be "
                "comparable; restore it and repeat the command, or choose another `out`"
            )

    def train_and_score_runs(
        self,
        trial: Trial,
        output_directory: Path,
        first_seed: int,
        seed_count: int,
        steps: int | None = None,
    ) -> list[float]:
        """Starts or resumes `seed_count` runs of `trial`, and returns the score of each."""
        steps = steps or self._steps
        options: dict[str, Any] = (
            self.train_options | trial.options | {self._budget_name: steps, "seed": first_seed}
        )
        self._require_unchanged_code()
        try:
            env, config, *_ = resolve_train_arguments(
                self._algorithm, self._env, None, None, None, options
            )
            # A run that pauses for pruning must get the defaults of one that does not.
            config = dataclasses.replace(config, planned_steps=self._steps)
            hooks = LoggingHooks.from_arguments(self._progress, ())
            runs = train_runs(config, env, output_directory, seed_count, hooks, resume=True)
        finally:
            try:
                self._require_unchanged_code()
            except EnvironmentChangedError:
                # Some of these runs may have loaded the edited file.
                shutil.rmtree(output_directory, ignore_errors=True)
                raise
        return [compute_run_score(run.history, steps, self._tune_options) for run in runs]

    def run_trial(
        self,
        trial: Trial,
        output_directory: Path,
        save_study: Callable[[], None],
        should_prune: Callable[[Trial], bool],
    ) -> None:
        """Trains `trial` to completion, or until `should_prune(trial)` is true."""

        def compute_mean_score(steps: int | None) -> float:
            return statistics.fmean(
                self.train_and_score_runs(
                    trial, output_directory, self.seed, self._tune_options.seeds, steps
                )
            )

        # Stop at the first evaluation, to detect a missing metric without running a full trial.
        if not trial.number and self._can_pause and not output_directory.exists():
            compute_mean_score(min(self._first_evaluation_step, self._steps))
        for steps in [*self.pruning_steps[len(trial.stages) :], None]:
            if trial.stages and should_prune(trial):
                trial.state, trial.score = "pruned", trial.stages[-1]
                return
            if steps:
                trial.stages.append(compute_mean_score(steps))
                save_study()
        trial.state, trial.score = "complete", compute_mean_score(None)
