"""Runs training iterations from Python: each collects one trajectory and applies its updates.

A runner call returns after a fraction of a second, so that the training loop can show progress,
save and stop. Results do not depend on how iterations are divided among calls.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from plywise.collectors.base import Collector, StepCounters
from plywise.collectors.lagged_collector import LaggedCollector
from plywise.core.errors import Stopped
from plywise.core.sharding import get_first_replica
from plywise.training.metric_layout import MetricSums
from plywise.training.monitoring.episode_summary import (
    EpisodeProgress,
    EpisodeSummary,
    StepOutcomes,
)
from plywise.training.seed_batches import Lane
from plywise.training.signals import StopRequest
from plywise.training.train_state import TrainState
from plywise.training.train_step import TrainStep
from plywise.training.update_schedule import IterationRange

SECONDS_PER_CALL = 0.25
MIN_OVERLAPPED_ITERATIONS = 8
"""The minimum per runner call with a `LaggedCollector`, as its last update overlaps no rollout."""


class RunnerOutput(NamedTuple):
    """The results of the first `len(metric_sums)` iterations of an `IterationRange`."""

    step_counts: NDArray[np.int64]
    """The total step count after each iteration."""
    episodes: tuple[EpisodeProgress[NDArray], EpisodeSummary[NDArray]] | None
    """None if no iteration was completed, and in an offline run."""
    metric_sums: NDArray
    masked_actions: NDArray[np.bool_]
    """For each entry of the action mask, whether it was ever false."""
    error: Exception | Stopped | None
    """The error that interrupted the next iteration. The train state before it is valid."""


class RunnerState(Protocol):
    """The per-seed state that a runner reads and updates."""

    train_state: TrainState
    lane: Lane

    def get_episode_progress(self) -> EpisodeProgress[NDArray]: ...

    def summarise_outcomes(
        self, outcomes: Sequence[StepOutcomes[NDArray]]
    ) -> tuple[EpisodeProgress[NDArray], EpisodeSummary[NDArray]]: ...


Runner = Callable[[Sequence[RunnerState], IterationRange], list[RunnerOutput]]


class HostRunner:
    """Runs one seed on a host environment. Updates run asynchronously during the next step."""

    def __init__(self, collector: Collector, train_step: TrainStep, stop_request: StopRequest):
        self._collector, self._train_step, self._stop_request = collector, train_step, stop_request
        is_lagged = isinstance(collector, LaggedCollector)
        self._min_iterations = MIN_OVERLAPPED_ITERATIONS if is_lagged else 1

    def __call__(
        self, run_states: Sequence[RunnerState], iteration_range: IterationRange
    ) -> list[RunnerOutput]:
        collector, (run_state,) = self._collector, run_states
        deadline, step_counts = time.monotonic() + SECONDS_PER_CALL, [iteration_range.start_step]
        total_updates = iteration_range.count_updates(iteration_range.start_step)
        metric_sums: list[MetricSums] = []
        step_outcomes: list[StepOutcomes[NDArray]] = []
        always_legal_mask, collection_error = np.True_, None
        while step_counts[-1] < iteration_range.stop_step:
            try:
                counters = StepCounters(
                    iteration_range.first_iteration + len(metric_sums),
                    step_counts[-1],
                    int(total_updates),
                )
                trajectory = collector.collect_trajectory(
                    get_first_replica(run_state.train_state.agent.policy), counters
                )
            except (Exception, Stopped) as error:
                collection_error = error
                break
            step_counts.append(step_counts[-1] + collector.steps_per_iteration)
            first_update_index = total_updates
            total_updates = iteration_range.count_updates(step_counts[-1])
            run_state.train_state, iteration_sums = self._train_step(
                run_state.train_state,
                trajectory,
                np.uint32(first_update_index),
                np.int32(total_updates - first_update_index),
            )
            metric_sums.append(iteration_sums)
            step_outcomes.append(StepOutcomes.from_trajectory(trajectory))
            always_legal_mask = always_legal_mask & trajectory.action_mask.all((0, 1))
            is_overdue = len(metric_sums) >= self._min_iterations and time.monotonic() > deadline
            if self._stop_request.is_requested or is_overdue:
                break
        episodes = run_state.summarise_outcomes(step_outcomes) if step_outcomes else None
        stacked_sums = np.array(list(map(np.asarray, metric_sums)))
        return [
            RunnerOutput(
                np.array(step_counts[1:]),
                episodes,
                stacked_sums,
                ~np.atleast_1d(always_legal_mask),
                collection_error,
            )
        ]
