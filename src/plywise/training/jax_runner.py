"""Runs many iterations on a JAX environment in one compiled loop, for one or more seeds."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from plywise.collectors.jax_collector import CollectorState, JaxCollector
from plywise.core.devices import CompilerOptions, uses_cpu_kernels
from plywise.core.errors import UsageError
from plywise.core.pytree import PackedLayout
from plywise.core.spec import Spec
from plywise.core.task_parallelism import compile_on_task_mesh
from plywise.core.timestep import Transition
from plywise.training.host_runner import SECONDS_PER_CALL, RunnerOutput, RunnerState
from plywise.training.monitoring.episode_summary import (
    FIRST_AGENT,
    EpisodeProgress,
    EpisodeSummary,
    StepOutcomes,
    summarise_iterations,
)
from plywise.training.train_state import TrainState
from plywise.training.train_step import Count, Learner, train_step
from plywise.training.update_schedule import IterationRange

MAX_ITERATIONS_PER_CALL = 1024
"""The number of rows of the log, which has one row of a few values per iteration."""


class SeedCarry(NamedTuple):
    train_state: TrainState
    episode_progress: EpisodeProgress[Array]
    masked_actions: Bool[Array, " actions"]
    """For each entry of the action mask, whether it has been false during this call."""


class LoopCarry(NamedTuple):
    iteration_count: Int[Array, ""]
    seed_carry: SeedCarry
    log: Float[Array, "max_iterations width"]
    """Each iteration's packed `EpisodeSummary` and `MetricSums`."""
    error_flags: Bool[Array, " error_types"]


def _summarise_trajectory(
    spec: Spec, progress: EpisodeProgress[Array], trajectory: Transition
) -> tuple[EpisodeProgress[Array], EpisodeSummary[Array]]:
    """Returns the next progress, and the summary of one iteration without the iteration axis."""
    progress, summary = summarise_iterations(
        spec, progress, StepOutcomes.from_trajectory(trajectory)
    )
    return progress, jax.tree.map(itemgetter(0), summary)


def _find_static_update_count(collector: JaxCollector) -> int | None:
    """Returns the update count of every iteration after the warm-up, if that gets its own program.

    An accelerator waits for the host at each iteration of a loop whose trip count is traced. A CPU
    does not, so there a second program would only add to the compilation time.
    """
    schedule = collector.schedule
    update_count = schedule.updates_per_step * collector.steps_per_iteration
    is_constant = not schedule.bout_steps and math.isclose(update_count, round(update_count))
    has_update_loop = schedule.sampling is not None and update_count > 0
    return (
        round(update_count) if has_update_loop and is_constant and not uses_cpu_kernels() else None
    )


class JaxRunner:
    """Trains up to one run per entry of `state_shapes`, vectorised over their seeds with `vmap`."""

    def __init__(
        self,
        collector: JaxCollector,
        learner: Learner,
        state_shapes: list[TrainState],
        compiler_options: CompilerOptions,
    ):
        self._collector, self._learner, lane_count = collector, learner, len(state_shapes)
        self._lane_count, self._steps_per_iteration = lane_count, collector.steps_per_iteration
        self._compiler_options = compiler_options
        num_envs, spec = collector.trajectory_spec.reward.shape[1], collector.spec
        progress = EpisodeProgress(
            np.zeros((num_envs, FIRST_AGENT + len(spec.agents)), np.float32),
            np.zeros(num_envs, np.int32),
        )
        self._summarise_trajectory = jax.jit(partial(_summarise_trajectory, spec), inline=True)
        _, summary = jax.eval_shape(self._summarise_trajectory, progress, collector.trajectory_spec)
        self._log_layout = PackedLayout(
            (summary, np.zeros(learner.metric_layout.width, np.float32)), batch_ndim=0
        )
        argument_shapes = (
            state_shapes,
            [progress] * lane_count,
            collector.parameters,
            np.zeros((MAX_ITERATIONS_PER_CALL, 3), np.uint32),
            np.int32(0),
        )
        self._static_update_count = _find_static_update_count(collector)
        self._compiled_loops = {
            update_count: compile_on_task_mesh(
                learner.task_mesh, self._make_loop(update_count), *argument_shapes
            )
            for update_count in dict.fromkeys([None, self._static_update_count])
        }
        self._iteration_budget = self._update_budget = 1.0

    def _make_loop(self, static_update_count: int | None) -> jax.stages.Wrapped:
        """Returns the jitted training loop, with a traced update count unless one is given."""
        return jax.jit(
            partial(self._run_lanes, static_update_count),
            # Multiple seeds are copied into one batch, so donating their buffers has no benefit.
            donate_argnums=(0,) if self._lane_count == 1 else (),
            compiler_options=self._compiler_options,
        )

    def _vectorise_over_seeds[Output](
        self, function: Callable[..., Output], *counters: PyTree
    ) -> Callable[..., Output]:
        """Binds `counters` to `function`, and maps its other arguments over the seed axis.

        `counters` are not batched, so `vmap` keeps the trip count of each loop a scalar.
        """
        bound_function = partial(function, *counters)
        return jax.vmap(bound_function) if self._lane_count > 1 else bound_function

    def _collect_trajectory(
        self, parameters: PyTree, iteration_index: Array, state: TrainState
    ) -> tuple[CollectorState, Transition, Array]:
        assert state.collector
        collector_state, trajectory, error_flags = self._collector.collect_validated_trajectory(
            parameters, state.agent.policy, state.collector, iteration_index
        )
        if relabeller := self._learner.relabeller:
            error_flags = jnp.append(error_flags, relabeller.find_mismatches(trajectory).any())
        return collector_state, trajectory, error_flags

    def _train_on_trajectory(
        self,
        first_update: Array,
        update_count: Count,
        carry: SeedCarry,
        collector_state: CollectorState,
        trajectory: Transition,
    ) -> tuple[SeedCarry, Float[Array, " width"]]:
        """Returns the carry after the iteration that collected `trajectory`, and its log row."""
        train_state = carry.train_state._replace(collector=collector_state)
        train_state, metric_sums = train_step(
            self._learner, train_state, trajectory, first_update, update_count
        )
        progress, summary = self._summarise_trajectory(carry.episode_progress, trajectory)
        masked_actions = carry.masked_actions | ~trajectory.action_mask.all((0, 1))
        log_row = self._log_layout.pack_tree((summary, metric_sums))
        return SeedCarry(train_state, progress, masked_actions), log_row

    def _apply_if_valid[Value](
        self, is_valid: Array, function: Callable[[Value], Value], value: Value
    ) -> Value:
        """Returns `function(value)` if the scalar `is_valid` is true, and otherwise `value`."""
        if uses_cpu_kernels() or self._learner.replay_buffer:
            # A loop of zero or one iterations, unlike `lax.cond`, updates large arrays in place.
            trip_count = is_valid.astype(jnp.int32)
            return jax.lax.fori_loop(np.int32(0), trip_count, lambda _, x: function(x), value)
        return jax.tree.map(partial(jnp.where, is_valid), function(value), value)

    def _run_iterations(
        self,
        static_update_count: int | None,
        seed_carry: SeedCarry,
        parameters: PyTree,
        iteration_table: UInt32[Array, "max_iterations 3"],
        iteration_limit: Array,
    ) -> LoopCarry:
        """Runs up to `iteration_limit` iterations, stopping at the first that sets an error flag.

        Each row of `iteration_table` is (iteration index, index of its first update, update count).
        """
        seed_shape = seed_carry.masked_actions.shape[:-1]
        empty_row = jnp.zeros((*seed_shape, self._log_layout.width))

        def run_iteration(loop_carry: LoopCarry) -> LoopCarry:
            row_index, seed_carry, log, _ = loop_carry
            iteration_index, first_update, traced_update_count = iteration_table[row_index]
            update_count = (
                traced_update_count.astype(jnp.int32)
                if static_update_count is None
                else np.int32(static_update_count)
            )
            collect_trajectories = self._vectorise_over_seeds(
                self._collect_trajectory, parameters, iteration_index
            )
            train_seeds = self._vectorise_over_seeds(
                self._train_on_trajectory, first_update, update_count
            )
            collector_state, trajectory, error_flags = collect_trajectories(seed_carry.train_state)
            is_valid = ~error_flags.any()
            seed_carry, log_row = self._apply_if_valid(
                is_valid,
                lambda value: train_seeds(value[0], collector_state, trajectory),
                (seed_carry, empty_row),
            )
            log = jax.lax.dynamic_update_index_in_dim(log, log_row, row_index, axis=-2)
            return LoopCarry(row_index + is_valid, seed_carry, log, error_flags)

        error_count = len(self._collector.error_messages) + bool(self._learner.relabeller)
        initial_carry = LoopCarry(
            jnp.int32(0),
            seed_carry,
            jnp.zeros((*seed_shape, MAX_ITERATIONS_PER_CALL, self._log_layout.width)),
            jnp.zeros((*seed_shape, error_count), bool),
        )
        return jax.lax.while_loop(
            lambda loop_carry: (
                (loop_carry.iteration_count < iteration_limit) & ~loop_carry.error_flags.any()
            ),
            run_iteration,
            initial_carry,
        )

    def _run_lanes(
        self,
        static_update_count: int | None,
        train_states: list[TrainState],
        episode_progress: list[EpisodeProgress[Array]],
        *args: PyTree,
    ) -> list[LoopCarry]:
        """Stacks the lanes' states, runs the loop, and returns one final carry per lane."""
        masked_actions = jnp.zeros(self._collector.trajectory_spec.action_mask.shape[2:], bool)
        seed_carries = [
            SeedCarry(*states, masked_actions)
            for states in zip(train_states, episode_progress, strict=True)
        ]
        if self._lane_count == 1:
            return [self._run_iterations(static_update_count, seed_carries[0], *args)]
        iteration_count, *batched_fields = self._run_iterations(
            static_update_count, jax.tree.map(lambda *x: jnp.stack(x), *seed_carries), *args
        )
        return [
            LoopCarry(iteration_count, *jax.tree.map(itemgetter(lane_index), batched_fields))
            for lane_index in range(self._lane_count)
        ]

    def __call__(
        self, run_states: Sequence[RunnerState], iteration_range: IterationRange
    ) -> list[RunnerOutput]:
        """Runs as many iterations of `iteration_range` as take about `SECONDS_PER_CALL` seconds."""
        due_iterations = min(
            MAX_ITERATIONS_PER_CALL,
            -(
                (iteration_range.start_step - iteration_range.stop_step)
                // self._steps_per_iteration
            ),
        )
        total_updates = iteration_range.count_updates(
            iteration_range.start_step + self._steps_per_iteration * np.arange(due_iterations + 1)
        )
        cumulative_updates = total_updates - total_updates[0]
        iterations_within_budget = (
            np.searchsorted(cumulative_updates, self._update_budget, "right") - 1
        )
        iteration_count = max(1, min(int(self._iteration_budget), int(iterations_within_budget)))
        update_counts = np.diff(total_updates)
        # One call runs one program, and an iteration's update count alone selects its program.
        is_static = update_counts == self._static_update_count
        iteration_count = min(
            iteration_count, int(np.append(is_static != is_static[0], True).argmax())
        )
        compiled_loop = self._compiled_loops[self._static_update_count if is_static[0] else None]
        columns = (
            iteration_range.first_iteration + np.arange(due_iterations),
            total_updates[:-1],
            update_counts,
        )
        iteration_table = np.zeros((MAX_ITERATIONS_PER_CALL, 3), np.uint32)
        iteration_table[:iteration_count] = np.column_stack(columns)[:iteration_count]
        states_by_lane = {x.lane.lane_index: x for x in run_states}
        # Unused lanes are padded with a duplicate state, so that the compiled program is unchanged.
        lane_states = [
            states_by_lane.get(index, run_states[0]) for index in range(self._lane_count)
        ]
        episode_progress = [
            EpisodeProgress(totals.astype(np.float32), first_player)
            for totals, first_player in (x.get_episode_progress() for x in lane_states)
        ]
        episode_progress, *counters = jax.device_put(
            (episode_progress, iteration_table, np.int32(iteration_count))
        )
        start_time = time.monotonic()
        results = compiled_loop(
            [x.train_state for x in lane_states],
            episode_progress,
            self._collector.parameters,
            *counters,
        )
        outputs = []
        for run_state in run_states:
            result = results[run_state.lane.lane_index]
            run_state.train_state = result.seed_carry.train_state
            outputs.append(self._make_output(iteration_range, result))
        budget_scale = SECONDS_PER_CALL / (time.monotonic() - start_time)
        self._iteration_budget, self._update_budget = (
            budget_scale * iteration_count,
            budget_scale * cumulative_updates[iteration_count],
        )
        return outputs

    def _make_output(self, iteration_range: IterationRange, result: LoopCarry) -> RunnerOutput:
        """Copies everything in `result` but the train state to the host."""
        completed_count, (_, progress, masked_actions), log, error_flags = jax.device_get(
            result._replace(seed_carry=result.seed_carry._replace(train_state=None))  # type: ignore[arg-type]
        )
        summary, metric_sums = self._log_layout.unpack_tree(log[:completed_count])
        step_counts = iteration_range.start_step + self._steps_per_iteration * np.arange(
            1, int(completed_count) + 2
        )
        collector_flags, goal_flags = np.split(error_flags, [len(self._collector.error_messages)])
        error: Exception | None = self._collector.make_error(collector_flags, int(step_counts[-1]))
        if goal_flags.any() and not error:
            iteration_index = iteration_range.first_iteration + int(completed_count)
            error = self._make_goal_error(result.seed_carry.train_state, iteration_index)
        episodes = (progress, summary) if completed_count else None
        return RunnerOutput(step_counts[:-1], episodes, metric_sums, masked_actions, error)

    def _make_goal_error(self, state: TrainState, iteration_index: int) -> UsageError:
        """Repeats the rollout that contradicted the goal methods, to report the values."""
        assert self._learner.relabeller
        _, trajectory, _ = jax.jit(self._collect_trajectory)(
            self._collector.parameters, np.uint32(iteration_index), state
        )
        return self._learner.relabeller.make_mismatch_error(jax.device_get(trajectory))
