"""Chooses the number of processes that step a batch of environment instances."""

import math
import os

SYNCHRONISATION_SECONDS, SIGNAL_SECONDS = 2.5e-4, 2e-5
"""The overhead of workers in one batch step: a constant, plus a cost for each worker."""
MIN_STEP_SECONDS, MIN_SPEED_UP = 4e-5, 1.25
"""A cheaper step or a smaller gain does not justify the start-up time and memory of workers."""


def estimate_process_count(wall_seconds: float, cpu_seconds: float, num_envs: int) -> int:
    """Returns the fastest number of processes, including this one, or 0 if workers would not help.

    `wall_seconds` and `cpu_seconds` are the cost of one step of one instance.
    """
    is_io_bound = cpu_seconds < wall_seconds / 2
    max_count = num_envs if is_io_bound else min(num_envs, os.process_cpu_count() or 1)

    def predict_batch_seconds(process_count: int) -> float:
        overhead_seconds = SYNCHRONISATION_SECONDS + SIGNAL_SECONDS * (process_count - 1)
        return math.ceil(num_envs / process_count) * wall_seconds + overhead_seconds

    process_count = min(range(1, max_count + 1), key=predict_batch_seconds)
    speed_up = num_envs * wall_seconds / predict_batch_seconds(process_count)
    return process_count if wall_seconds >= MIN_STEP_SECONDS and speed_up >= MIN_SPEED_UP else 0
