"""Logs metrics rows during training, and drives evaluation, timers and the progress display."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from plywise.config.run_config import RunConfig
from plywise.core.errors import UsageError
from plywise.core.prng import Stream, derive_key
from plywise.evaluation.evaluator import DEFAULT_MAX_EPISODE_STEPS
from plywise.inference.policy import Policy
from plywise.storage.metrics_file import MetricsRow, MetricsWriter
from plywise.storage.run_directory import RunDirectory
from plywise.storage.system_info import CompileTimer
from plywise.training.builder import TrainingComponents
from plywise.training.monitoring.progress import ProgressDisplay
from plywise.training.offline.components import OfflineComponents
from plywise.training.periodic_evaluation import EvaluationOutcome, TrainingEvaluator
from plywise.training.policy_files import write_policy
from plywise.training.run_state import RunState
from plywise.training.signals import StopRequest

logger = logging.getLogger("plywise")


Callback = Callable[[MetricsRow, Policy], bool | None]


class LoggingHooks(NamedTuple):
    """The progress flag and the user callbacks of one `train` or `resume` call."""

    show_progress: bool
    callbacks: tuple[Callback, ...]

    @classmethod
    def from_arguments(cls, show_progress: bool, callbacks: Callback | Sequence[Callback]) -> Self:
        """Validates `callbacks`, which is one callable or a sequence of them."""
        callback_tuple = tuple(callbacks) if isinstance(callbacks, Sequence) else (callbacks,)
        if not all(map(callable, callback_tuple)):
            raise UsageError(
                "callbacks must be callables that take a metrics row and a policy, got "
                f"{callbacks!r}"
            )
        return cls(show_progress, callback_tuple)


class MetricsLogger:
    """Builds the metrics rows of one seed, and passes them to the writer, display and callbacks."""

    def __init__(
        self,
        config: RunConfig,
        components: TrainingComponents,
        state: RunState,
        compile_timer: CompileTimer,
        stop_request: StopRequest,
    ):
        self._config, self._options, self._components, self._state = (
            config,
            config.run_options,
            components,
            state,
        )
        self._compile_timer, self._last_update_time, self._last_compile_seconds = (
            compile_timer,
            compile_timer.start_time,
            0.0,
        )
        self._evaluator = TrainingEvaluator(config, components, state, stop_request)
        self._stop_request = stop_request
        self._logged_warnings: set[str] = set()
        self._missing_info_keys = set(config.run_options.log_info)

    @contextlib.contextmanager
    def open_outputs(
        self, run_directory: RunDirectory, hooks: LoggingHooks, *, is_single_seed: bool
    ) -> Iterator[None]:
        """Opens the metrics writer and the progress display for the duration of the context."""
        config, counters = self._config, self._state.counters
        title_lines = [
            f"{config.to_record()['algorithm']} on {config.task_name}, in {run_directory}"
        ]
        title_lines += [
            f"{name} is read as {description}"
            for name, description in self._components.input_descriptions.items()
        ]
        label = "" if is_single_seed else f"seed {self._options.seed}, "
        self._display = ProgressDisplay(
            "\n".join(title_lines),
            counters.steps,
            self._options.steps,
            is_enabled=hooks.show_progress,
            label=label,
            unit=self._options.budget_name,
        )
        self._callbacks = hooks.callbacks
        self._writer = MetricsWriter(run_directory, counters.row_steps, self._state.checkpoint_rows)
        with contextlib.closing(self._writer), self._display.open_display():
            yield

    def has_crossed_interval(self, interval: int) -> bool:
        """Returns whether the step count passed a multiple of `interval` in the last iteration."""
        counters = self._state.counters
        return interval > 0 and counters.steps // interval > counters.previous_steps // interval

    @property
    def _is_final_step(self) -> bool:
        return self._state.counters.steps >= self._options.steps

    @property
    def _is_evaluation_due(self) -> bool:
        offline = self._components.offline
        return bool(self._components.evaluator or (offline and offline.return_estimator)) and (
            self._is_final_step or self.has_crossed_interval(self._options.eval_every)
        )

    @property
    def is_due(self) -> bool:
        """Whether a metrics row is scheduled at the current step and not yet written."""
        counters = self._state.counters
        is_scheduled = (
            self._is_final_step
            or self._is_evaluation_due
            or self.has_crossed_interval(self._options.log_every)
        )
        return is_scheduled and counters.row_steps != counters.steps

    def show_progress(self) -> None:
        self._display.set_steps(self._state.counters.steps)

    def flush_metrics(self) -> None:
        """Updates the timers and syncs the rows to disk, so that a checkpoint can include them."""
        self._update_timers()
        self._writer.sync_to_disk()
        self._state.checkpoint_rows = self._writer.get_checkpoint_rows()

    def _update_timers(self) -> None:
        current_time, compile_seconds = time.monotonic(), self._compile_timer.seconds
        self._state.counters.seconds += current_time - self._last_update_time
        self._state.counters.compile_seconds += compile_seconds - self._last_compile_seconds
        self._last_update_time, self._last_compile_seconds = current_time, compile_seconds

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning(message)

    @contextlib.contextmanager
    def _time_evaluation(self) -> Iterator[None]:
        """Adds the duration of the context, excluding compilation, to `counters.eval_seconds`."""
        counters = self._state.counters
        self._update_timers()
        start_seconds = counters.seconds - counters.compile_seconds
        yield
        self._update_timers()
        counters.eval_seconds += counters.seconds - counters.compile_seconds - start_seconds

    def evaluate_if_due(self) -> tuple[MetricsRow, EvaluationOutcome | None]:
        """Returns throughput and evaluation metrics, and the outcome if an evaluation was due."""
        counters = self._state.counters
        self._update_timers()
        steps_per_second = (counters.steps - counters.row_steps) / (
            counters.seconds - counters.row_seconds
        )
        metrics: MetricsRow = {f"speed/{self._options.budget_name}_per_second": steps_per_second}
        if offline := self._components.offline:
            with self._time_evaluation():
                metrics |= self._evaluate_on_dataset(offline)
        if not (self._is_evaluation_due and self._components.evaluator):
            return metrics, None
        with self._time_evaluation():
            outcome = self._evaluator.evaluate_policy(is_last=self._is_final_step)
        return metrics | outcome.metrics, outcome

    def _evaluate_on_dataset(self, offline: OfflineComponents) -> MetricsRow:
        """Returns the held-out metrics and, at an evaluation, the estimated and logged returns."""
        agent_state, metrics = self._state.train_state.agent, dict[str, float]()
        if offline.holdout_evaluator:
            metrics |= offline.holdout_evaluator(agent_state)
        if self._is_evaluation_due:
            metrics |= offline.data_metrics
            if offline.return_estimator:
                key = derive_key(self._options.seed, Stream.FITTED_Q_EVALUATIONS)
                metrics |= offline.return_estimator(
                    agent_state.policy, key, self._stop_request.raise_if_requested
                )
        return {**metrics}

    def _record_outcome(self, outcome: EvaluationOutcome) -> None:
        state = self._state
        # An unscheduled final evaluation adds no opponent, so that an extended run has the same
        # opponent pool as an uninterrupted one.
        if self._components.elo_evaluator and self.has_crossed_interval(self._options.eval_every):
            state.opponent_pool.add_opponent(state.policy, outcome.metrics["eval/elo"])
        if outcome.selection:
            state.record_evaluation(outcome.result, outcome.selection, outcome.is_confirmed)
            write_policy(state, "best")
        if outcome.result.cut:
            self._warn_once(
                f"evaluation truncated episodes at {DEFAULT_MAX_EPISODE_STEPS:,} steps, because "
                "the environment declares no time limit; end its episodes, or register it with "
                "max_episode_steps"
            )

    def write_row(self, metrics: MetricsRow, outcome: EvaluationOutcome | None) -> MetricsRow:
        """Writes and returns a row of `metrics` and the statistics since the last row."""
        state, counters = self._state, self._state.counters
        if outcome:
            self._record_outcome(outcome)
        counters.training_return = state.get_training_return()
        row: MetricsRow = {"steps": counters.steps, "updates": counters.updates}
        row |= {"seconds": counters.seconds, "time": time.time()} | metrics
        row |= self._components.learner.metric_layout.compute_means(
            state.metric_sums, counters.updates - counters.row_updates
        )
        if not self._components.offline:
            if sampling := self._components.schedule.sampling:
                row["replay/positions"] = state.count_replay_transitions()
                sample_count = counters.updates * sampling.batch_size
                row["replay/samples_per_step"] = sample_count / row["steps"]
            row |= state.episode_tracker.pop_metrics(
                None if state.is_training_complete else state.behaviour_version
            )
        row |= state.agent_return_tracker.pop_metrics() if state.agent_return_tracker else {}
        if state.remote_collector:
            elapsed_steps = counters.steps - counters.row_steps
            row |= state.remote_collector.flush_metrics(
                elapsed_steps / row["speed/steps_per_second"]
            )
        if row.get("learner/clipped_targets"):
            self._warn_once(
                "some targets lie outside their support and are clipped; raise value_limit or "
                "reward_limit, or lower reward_scale"
            )
        self._missing_info_keys -= {name.removeprefix("info/") for name in row}
        if self._missing_info_keys and (row["train/games"] or self._is_final_step):
            missing_keys = sorted(self._missing_info_keys)
            self._warn_once(
                f"log_info: no step's info has contained a finite value for {missing_keys} yet"
            )
        self._writer.write_row(row)
        self._display.show_metrics(row)
        counters.row_steps, counters.row_updates = counters.steps, counters.updates
        counters.row_seconds, state.metric_sums = counters.seconds, np.zeros_like(state.metric_sums)
        return row

    def run_callbacks(self, row: MetricsRow) -> None:
        """Calls each callback with `row` and the policy. A result of True stops the run."""
        if self._callbacks:
            policy, row = self._state.copy_policy(), row | {"seed": self._options.seed}
            callback_results = [callback(dict(row), policy) for callback in self._callbacks]
            # Only a boolean True stops the run, as a callback may incidentally return a truthy
            # value.
            self._state.is_stopped_by_callback = any(
                result is True or (getattr(result, "dtype", 0) == np.bool_ and result)
                for result in callback_results
            )
            if self._state.is_stopped_by_callback and not (
                self._is_final_step or self._state.has_reached_target
            ):
                with self._time_evaluation():
                    self._state.selection = self._evaluator.finalise_selection()
