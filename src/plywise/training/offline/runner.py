"""Applies the updates of an offline run. A step of such a run is one update."""

import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.collectors.base import StepCounters
from plywise.core.agent import AgentState
from plywise.core.devices import CompilerOptions, compile_in_background
from plywise.core.prng import DUMMY_KEY, KeyData, offset_key
from plywise.core.pytree import Arrays
from plywise.core.timestep import Transition
from plywise.replay.dataset_replay import DatasetSampler, DatasetSubset
from plywise.training.host_runner import SECONDS_PER_CALL, RunnerOutput, RunnerState
from plywise.training.metric_layout import MetricSums
from plywise.training.train_step import BatchSource, Count, Learner, apply_updates
from plywise.training.update_schedule import IterationRange

UPDATES_PER_ITERATION = 50

type UpdateLoop = Callable[[AgentState, KeyData, int, int], tuple[AgentState, MetricSums]]
"""Maps (state, update key, first update, stop update) to the next state and the metric sums."""


def compile_update_loop(
    learner: Learner,
    sampler: DatasetSampler,
    subset: DatasetSubset,
    state_shapes: AgentState,
    compiler_options: CompilerOptions,
) -> UpdateLoop:
    """Returns `apply_updates` on `subset`. It compiles in a thread, and donates the state."""
    source = BatchSource(sampler.sample, sampler.write_back)

    def run_updates(
        state: AgentState, subset: DatasetSubset, key: KeyData, first_update: Count, count: Count
    ) -> tuple[AgentState, MetricSums]:
        state, _, metric_sums = apply_updates(
            learner, source, state, subset, offset_key(key, first_update), count
        )
        return state, metric_sums

    jitted_loop = jax.jit(run_updates, donate_argnums=0, compiler_options=compiler_options)
    compiled_loop = compile_in_background(
        jitted_loop, state_shapes, subset, DUMMY_KEY, np.uint32(0), np.int32(0)
    )
    return lambda state, key, start, stop: compiled_loop(
        state, subset, key, np.uint32(start), np.int32(stop - start)
    )


class OfflineRunner:
    """Runs one seed. An iteration ends at each multiple of `UPDATES_PER_ITERATION`."""

    def __init__(self, update_loop: UpdateLoop, masked_actions: NDArray[np.bool_]):
        self._update_loop, self._masked_actions = update_loop, masked_actions

    def __call__(
        self, run_states: Sequence[RunnerState], iteration_range: IterationRange
    ) -> list[RunnerOutput]:
        (run_state,), deadline = run_states, time.monotonic() + SECONDS_PER_CALL
        step_counts, metric_sums = [iteration_range.start_step], list[NDArray]()
        while not metric_sums or (
            step_counts[-1] < iteration_range.stop_step and time.monotonic() < deadline
        ):
            start, state = step_counts[-1], run_state.train_state
            next_multiple = (start // UPDATES_PER_ITERATION + 1) * UPDATES_PER_ITERATION
            step_counts.append(min(next_multiple, iteration_range.stop_step))
            agent_state, iteration_sums = self._update_loop(
                state.agent, state.update_key, start, step_counts[-1]
            )
            run_state.train_state = state._replace(agent=agent_state)
            metric_sums.append(np.asarray(iteration_sums))
        return [
            RunnerOutput(
                np.array(step_counts[1:]), None, np.array(metric_sums), self._masked_actions, None
            )
        ]


class NullCollector:
    """The `Collector` of an offline run, which has no state to save and nothing to collect."""

    steps_per_iteration = UPDATES_PER_ITERATION

    def __init__(self, trajectory_spec: Transition):
        self.trajectory_spec = trajectory_spec

    def start_collection(self, seed: int) -> None:
        pass

    def collect_trajectory(self, policy: PyTree, counters: StepCounters) -> Transition:
        raise AssertionError("an offline run collects no transitions")

    def get_state_dict(self) -> Arrays:
        return {}

    def load_state_dict(self, seed: int, checkpoint: Arrays) -> None:
        pass
