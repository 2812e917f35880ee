"""The training loop: collects, updates, evaluates, logs and saves, for any number of seeds.

Scheduled tasks depend only on the step count, and all randomness only on the seed and counters. A
resumed run therefore reproduces an uninterrupted run exactly.
"""

import contextlib
import logging
import shlex
import time
from collections.abc import Iterator, Sequence

import numpy as np

from plywise.collectors.base import CollectionInterrupted
from plywise.config.resume_command import format_cluster_flags, format_code_flags
from plywise.config.run_config import RunConfig
from plywise.config.run_options import COMPETITIVE_UNTIL_MESSAGE
from plywise.core.agent import Schedule
from plywise.core.errors import Stopped, UsageError
from plywise.core.finite_checks import is_all_finite, make_non_finite_error
from plywise.core.precision import use_precision
from plywise.storage import atomic_files
from plywise.storage.run_directory import RunDirectory
from plywise.storage.system_info import CompileTimer
from plywise.training.builder import TrainingComponents
from plywise.training.checkpoint import restore_checkpoint, save_checkpoint
from plywise.training.host_runner import RunnerOutput
from plywise.training.monitoring.episode_statistics import add_sequentially
from plywise.training.monitoring.metrics_logger import LoggingHooks, MetricsLogger
from plywise.training.run_state import RunState
from plywise.training.seed_batches import Lane
from plywise.training.signals import StopRequest
from plywise.training.train_state import shard_train_state
from plywise.training.update_schedule import IterationRange

logger = logging.getLogger("plywise")


class Trainer:
    """Logs, evaluates and checkpoints one seed. The caller must hold the run directory's lock."""

    def __init__(
        self,
        config: RunConfig,
        components: TrainingComponents,
        run_directory: RunDirectory,
        lane: Lane,
        compile_timer: CompileTimer,
        stop_request: StopRequest,
    ):
        self.config, self.run_directory, self._options, self._components = (
            config,
            run_directory,
            config.run_options,
            components,
        )
        self.state = RunState(config, components, run_directory, lane)
        self._metrics_logger = MetricsLogger(
            config, components, self.state, compile_timer, stop_request
        )
        self.is_consistent = False
        """Whether `state` equals a state of an uninterrupted run, and so may be saved."""

    @contextlib.contextmanager
    def open_run(self, hooks: LoggingHooks, *, is_single_seed: bool) -> Iterator[None]:
        """Initialises or restores the run. On a stop or an error, saves it if it is consistent."""
        state, config, components = self.state, self.config, self._components
        is_new = not restore_checkpoint(state)
        steps = state.counters.steps
        state.run_record = self.run_directory.record_invocation(
            components.spec,
            components.input_descriptions,
            config.env,
            config.to_toml(),
            steps,
            components.fingerprints,
            config.overrides,
            components.device_selection.to_record(),
        )
        atomic_files.write_json(
            self.run_directory.summary_path, state.make_summary() | {"finished": False}
        )
        with self._metrics_logger.open_outputs(
            self.run_directory, hooks, is_single_seed=is_single_seed
        ):
            try:
                if is_new:
                    state.init()
                    self._save_checkpoint()
                state.train_state = shard_train_state(state.train_state)
                self.is_consistent, self._last_save_time = True, time.monotonic()
                yield
            except Stopped:
                if self.is_consistent:
                    self._save_checkpoint()
                elif is_new and not state.counters.steps:
                    self.run_directory.remove_run_files()
                raise
            except Exception:
                # Remove an empty run, so that the same command works once the error is fixed.
                if is_new and not state.counters.steps:
                    self.run_directory.remove_run_files()
                elif self.is_consistent:
                    # If saving also fails, the original error is the one to report.
                    with contextlib.suppress(Exception):
                        self._save_checkpoint()
                        logger.warning("saved at step %d, before the failure", state.counters.steps)
                raise

    def _get_checkpoint_interval(self) -> int:
        interval = self._options.checkpoint_every
        return interval if isinstance(interval, int) else 0

    @property
    def schedule(self) -> Schedule:
        """The agent's schedule, with offline dataset transitions counted towards the warm-up."""
        schedule, dataset_steps = self._components.schedule, self.state.counters.dataset_steps
        return schedule._replace(warmup_steps=max(0, schedule.warmup_steps - dataset_steps))

    def plan_iterations(self, step_limit: int) -> IterationRange:
        """Returns the iterations until the next periodic task, or at most until `step_limit`."""
        options, steps = self._options, self.state.counters.steps
        intervals = options.log_every, options.eval_every, self._get_checkpoint_interval()
        stop_step = min(
            step_limit, *((steps // interval + 1) * interval for interval in intervals if interval)
        )
        return IterationRange(self.state.counters.iterations, steps, stop_step, self.schedule)

    def record_output(
        self, iteration_range: IterationRange, output: RunnerOutput
    ) -> Exception | Stopped | None:
        """Adds `output` to the counters and statistics. Returns any error that ends the run."""
        state, counters = self.state, self.state.counters
        error = output.error
        if len(output.step_counts):
            if state.agent_return_tracker and output.episodes:
                state.agent_return_tracker.add_iterations(*output.episodes)
            if state.is_competitive and self._options.until is not None:
                error = UsageError(COMPETITIVE_UNTIL_MESSAGE)
                # Return before counting steps, so that `open_run` removes the run's files.
                if not counters.steps:
                    return error
            step_counts = np.append(iteration_range.start_step, output.step_counts)
            update_counts, iteration_counts = (
                iteration_range.count_updates(step_counts),
                iteration_range.first_iteration + np.arange(1, len(step_counts)),
            )
            counters.previous_steps, counters.steps = step_counts[-2:].tolist()
            counters.iterations, counters.updates = (
                int(iteration_counts[-1]),
                int(update_counts[-1]),
            )
            if not is_all_finite(output.metric_sums):
                return self._make_non_finite_error(output.metric_sums, output.step_counts)
            counters.masked = sorted(
                {*counters.masked, *np.flatnonzero(output.masked_actions).tolist()}
            )
            versions = (
                state.remote_collector.pop_versions() if state.remote_collector else update_counts
            )
            if output.episodes:
                state.episode_tracker.add_iterations(
                    *output.episodes,
                    iteration_counts * self._components.transitions_per_iteration,
                    versions,
                )
            state.metric_sums = add_sequentially(state.metric_sums, output.metric_sums)
        if isinstance(error, CollectionInterrupted):
            if error.truncated_episodes:
                state.truncate_episodes(error.truncated_episodes)
            error = None
        self.is_consistent = True
        return error

    def _make_non_finite_error(self, metric_sums: np.ndarray, step_counts: np.ndarray) -> Exception:
        """Returns an error that names a non-finite metric of the first iteration that has one."""
        first_index = np.isfinite(metric_sums).all(1).argmin()
        means = self._components.learner.metric_layout.compute_means(metric_sums[first_index], 1)
        metrics = {name: np.array(value) for name, value in means.items()}
        non_finite_names = [name for name, values in metrics.items() if not is_all_finite(values)]
        # Prefer individual losses, because they cause non-finite totals and gradients.
        derived_names = "loss/total", "loss/regularisation"
        name = min(
            non_finite_names, key=lambda name: (not name.startswith("loss/"), name in derived_names)
        )
        return make_non_finite_error(name, metrics[name], f"at step {step_counts[first_index]}")

    @use_precision("float32")
    def run_periodic_tasks(self) -> None:
        """Evaluates, logs and saves as scheduled. An interrupted evaluation remains due.

        Evaluation is in float32 even if training is not, so that it scores the saved policy.
        """
        if self._metrics_logger.is_due:
            metrics, outcome = self._metrics_logger.evaluate_if_due()
            self.is_consistent = False
            row = self._metrics_logger.write_row(metrics, outcome)
            self.is_consistent = True
            self._metrics_logger.run_callbacks(row)
        self._metrics_logger.show_progress()
        interval_seconds = self._options.parse_checkpoint_seconds()
        if interval_seconds is None:
            is_checkpoint_due = self._metrics_logger.has_crossed_interval(
                self._get_checkpoint_interval()
            )
        else:
            is_checkpoint_due = time.monotonic() - self._last_save_time >= interval_seconds
        if is_checkpoint_due or self.state.is_training_complete:
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        self._metrics_logger.flush_metrics()
        save_checkpoint(self.state)
        self._last_save_time = time.monotonic()


def run_training_loop(
    trainers: Sequence[Trainer],
    components: TrainingComponents,
    hooks: LoggingHooks,
    stop_request: StopRequest,
) -> None:
    """Starts or continues runs that differ only in their seeds."""
    options = trainers[0].config.run_options
    try:
        with stop_request.install_handlers(), contextlib.ExitStack() as exit_stack:
            runner = components.make_runner(trainers[0].state.lane.lane_count, stop_request)
            for trainer in trainers:
                exit_stack.enter_context(trainer.open_run(hooks, is_single_seed=len(trainers) == 1))
            if options.steps <= trainers[0].schedule.warmup_steps:
                warmup_steps = components.schedule.warmup_steps
                logger.warning(
                    "no update will run, because steps does not exceed warmup_steps, which is %d",
                    warmup_steps,
                )
            lagging_trainers = trainers
            while True:
                for trainer in lagging_trainers:
                    trainer.run_periodic_tasks()
                active_trainers = [
                    trainer for trainer in trainers if not trainer.state.is_training_complete
                ]
                if not active_trainers:
                    break
                stop_request.raise_if_requested()
                # After a crash, seeds may be at different steps. Those with the fewest steps run
                # first.
                min_steps, *higher_step_counts = sorted(
                    {trainer.state.counters.steps for trainer in active_trainers}
                )
                lagging_trainers = [
                    trainer
                    for trainer in active_trainers
                    if trainer.state.counters.steps == min_steps
                ]
                iteration_range = lagging_trainers[0].plan_iterations(
                    min([options.steps, *higher_step_counts])
                )
                for trainer in lagging_trainers:
                    trainer.is_consistent = False
                outputs = runner([trainer.state for trainer in lagging_trainers], iteration_range)
                errors = [
                    trainer.record_output(iteration_range, output)
                    for trainer, output in zip(lagging_trainers, outputs, strict=True)
                ]
                if error := next(filter(None, errors), None):
                    raise error
    except Stopped:
        first_trainer = trainers[0]
        config_record = first_trainer.config.to_record()
        raise Stopped(
            f"stopped at step {first_trainer.state.counters.steps:,} and saved; to continue: "
            f"plywise resume {shlex.quote(str(first_trainer.run_directory))}"
            f"{format_code_flags(config_record)}{format_cluster_flags(config_record)}"
        ) from None
