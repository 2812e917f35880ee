"""Runs evaluation episodes with a width-based planner, which searches before each step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plywise.collectors.width_planner import WidthPlanner
from plywise.core.environment import Simulator
from plywise.envs.host_vector_env import stack_time_steps
from plywise.evaluation.observer import EvaluationObserver


def run_planner_episodes(
    policy: Any,
    simulator: Simulator,
    seeds: Sequence[int],
    max_steps: int,
    error_context: str,
    on_step: Callable[[], None],
    observer: EvaluationObserver | None = None,
) -> tuple[NDArray, NDArray, NDArray]:
    """Runs one episode per seed. Returns the returns, lengths and `max_steps` truncation mask."""
    planner = WidthPlanner(policy.agent, simulator, len(seeds))
    planner.inference_cache.set_policy(policy.weights, error_context)
    for env_index, seed in enumerate(seeds):
        planner.begin_episode(env_index, simulator.start_episode(seed))
        if observer:
            observer.on_reset(seed, 0, stack_time_steps([planner.outputs[env_index][1]]), None)
    returns, lengths, is_active = (
        np.full(len(seeds), initial_value) for initial_value in (0.0, 0, True)
    )
    for step_index in range(max_steps):
        if not (env_indices := np.flatnonzero(is_active).tolist()):
            break
        on_step()
        planned_steps = planner.plan_steps(
            env_indices, [seeds[env_index] << 32 | step_index for env_index in env_indices]
        )
        for env_index, planned_step in zip(env_indices, planned_steps, strict=True):
            if observer:
                search = planner.searches[env_index]
                observer.on_step(
                    np.array([planned_step.action]),
                    stack_time_steps([planned_step.next_output[1]]),
                    None,
                    search,
                )
            time_step = planner.commit_step(env_index, planned_step)
            returns[env_index] += time_step.rewards[0]
            lengths[env_index] += 1
            is_active[env_index] = not (time_step.terminated or time_step.truncated)
    return returns, lengths, is_active
