"""Collects on a cluster, concatenating the workers' trajectories along the environment axis.

Workers return rollout batches of several iterations. While the learner consumes one batch, the
workers collect the next. When it has finished, it requests the batch after that, with the latest
weights. The weights used for each iteration therefore depend only on counters, and no result
depends on the speed or the failure of a worker.
"""

import collections
import time
from typing import NamedTuple

import jax
import numpy as np
import ray
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.collectors.base import (
    CollectionInterrupted,
    Collector,
    StepCounters,
    TruncatedEpisodes,
)
from plywise.core import pytree
from plywise.core.agent import Schedule
from plywise.core.prng import Stream, derive_long_seed
from plywise.core.timestep import Transition
from plywise.core.types import NumpyOrJaxArray
from plywise.distributed.actor_pool import ActorPool
from plywise.distributed.rollout_worker import RolloutBatch

MAX_BATCH_STEPS = 64
"""The maximum steps per environment instance in one rollout batch.

Additional steps would not reduce overhead, and would be discarded when the run ends.
"""


class RolloutRequest(NamedTuple):
    weights: PyTree
    start_counters: StepCounters
    """`start_counters.updates` is the version of `weights`."""
    iteration_count: int


def compute_pipeline_shape(
    schedule: Schedule, steps_per_iteration: int, max_staleness: int
) -> tuple[int, int]:
    """Returns the iterations per rollout batch and the pending batches. (1, 1) is synchronous."""
    if schedule.sampling is None:
        return 1, 1
    # Weights are stalest in the last iteration of their batch: two batches minus one iteration
    # after the request.
    max_lag_iterations = int(max_staleness / (schedule.updates_per_step * steps_per_iteration))
    if not max_lag_iterations:
        return 1, 1
    return max(1, min((max_lag_iterations + 1) // 2, MAX_BATCH_STEPS // schedule.rollout_steps)), 2


class ClusterCollector:
    def __init__(
        self,
        actor_pool: ActorPool,
        template_collector: Collector,
        envs_per_worker: list[int],
        schedule: Schedule,
        max_staleness: int,
        policy_shapes: PyTree,
    ):
        """`template_collector` has one environment instance, and supplies the trajectory shapes."""
        self._actor_pool, self.envs_per_worker = actor_pool, envs_per_worker
        self._nominal_iteration_steps = template_collector.steps_per_iteration * sum(
            envs_per_worker
        )
        self.steps_per_iteration = self._nominal_iteration_steps
        self._iterations_per_batch, self._pipeline_depth = compute_pipeline_shape(
            schedule, self.steps_per_iteration, max_staleness
        )
        self._versions: list[int] = []
        self._staleness, self._wait_seconds = 0, 0.0
        self._policy_shapes = policy_shapes
        self.trajectory_spec = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                (x.shape[0], sum(envs_per_worker), *x.shape[2:]), x.dtype
            ),
            template_collector.trajectory_spec,
        )

    def _make_zero_trajectories(self, iteration_count: int) -> Transition:
        return jax.tree.map(
            lambda x: np.zeros((iteration_count, *x.shape), x.dtype), self.trajectory_spec
        )

    def start_collection(self, seed: int) -> None:
        self._init_workers(seed, [{} for _ in self.envs_per_worker])
        self._trajectories = self._make_zero_trajectories(0)
        self._step_counts, self._version = np.zeros(0, np.int64), 0
        self._current_observations = jax.tree.map(
            lambda x: x[0, -1], _get_next_observations(self._make_zero_trajectories(1))
        )

    def _init_workers(self, seed: int, worker_states: list[pytree.Arrays]) -> None:
        self._seeds = [
            derive_long_seed(seed, Stream.WORKERS, worker_index)
            for worker_index in range(len(self.envs_per_worker))
        ]
        self._requests: collections.deque[tuple[RolloutRequest, int]] = collections.deque()
        self._record_worker_states(worker_states)
        self._actor_pool.restore_workers()

    def _record_worker_states(self, worker_states: list[pytree.Arrays]) -> None:
        self._worker_states = worker_states
        self._actor_pool.restore_calls = [
            ("init_collector", *x) for x in zip(self._seeds, worker_states, strict=True)
        ]

    def _submit_request(self, request: RolloutRequest) -> None:
        # With one `ray.put`, the weights are transferred only once per machine.
        self._requests.append(
            (
                request,
                self._actor_pool.submit_call(
                    "collect_rollouts", ray.put(request.weights), *request[1:]
                ),
            )
        )

    def collect_trajectory(self, policy: PyTree, counters: StepCounters) -> Transition:
        if not len(self._step_counts):
            self._fill_pipeline(policy, counters)
            if truncation := self._receive_batches():
                raise CollectionInterrupted(truncation)
        trajectory = jax.tree.map(lambda x: x[0], self._trajectories)
        self._trajectories = jax.tree.map(lambda x: x[1:], self._trajectories)
        self.steps_per_iteration = int(self._step_counts[0])
        self._step_counts = self._step_counts[1:]
        self._current_observations = tuple(x[-1] for x in _get_next_observations(trajectory))
        self._versions.append(self._version)
        self._staleness = max(self._staleness, int(counters.updates) - self._version)
        return trajectory

    def _fill_pipeline(self, policy: PyTree, counters: StepCounters) -> None:
        # Copy the weights, because the next update overwrites the learner's arrays.
        weights = jax.tree.map(np.array, policy)
        while len(self._requests) < self._pipeline_depth:
            pending_iterations = sum(request.iteration_count for request, _ in self._requests)
            start_steps = counters.steps + pending_iterations * self._nominal_iteration_steps
            start_counters = StepCounters(
                counters.iterations + pending_iterations, int(start_steps), int(counters.updates)
            )
            self._submit_request(
                RolloutRequest(weights, start_counters, self._iterations_per_batch)
            )

    def _receive_batches(self) -> TruncatedEpisodes | None:
        def raise_if_stopping() -> None:
            if self._actor_pool.is_stopping():
                raise CollectionInterrupted

        (request, call_id), start_time = self._requests[0], time.monotonic()
        batches: list[RolloutBatch] = self._actor_pool.get_results(call_id, raise_if_stopping)
        self._wait_seconds += time.monotonic() - start_time
        self._requests.popleft()
        trajectories, step_counts, worker_states, truncations = zip(*batches, strict=True)
        self._trajectories = jax.tree.map(
            lambda *parts: np.concatenate(parts, axis=2), *trajectories
        )
        self._step_counts, self._version = (
            np.sum(step_counts, axis=0),
            request.start_counters.updates,
        )
        self._record_worker_states(list(worker_states))
        if not any(truncations):
            return None
        pairs = zip(truncations, self.envs_per_worker, strict=True)
        env_mask = np.concatenate(
            [
                truncation.env_mask if truncation else np.zeros(num_envs, bool)
                for truncation, num_envs in pairs
            ]
        )
        observation, action_mask = self._current_observations
        return TruncatedEpisodes(
            env_mask, observation, action_mask, next(filter(None, truncations)).reason
        )

    def pop_versions(self) -> NDArray[np.int64]:
        """Returns the policy version of each iteration that was collected since the last call."""
        versions, self._versions = self._versions, []
        return np.array(versions)

    def get_behaviour_version(self, latest_version: int) -> int:
        """Returns the policy version that collects the next iteration."""
        if len(self._step_counts):
            return self._version
        return self._requests[0][0].start_counters.updates if self._requests else latest_version

    def flush_metrics(self, elapsed_seconds: float) -> dict[str, float]:
        """Returns and resets the cluster metrics of the last `elapsed_seconds` of training."""
        metrics = {
            "cluster/staleness": self._staleness,
            "cluster/replaced": self._actor_pool.replacement_count,
        }
        wait_metrics = {"cluster/waiting": min(1.0, self._wait_seconds / elapsed_seconds)}
        self._staleness, self._wait_seconds, self._actor_pool.replacement_count = 0, 0.0, 0
        return metrics | wait_metrics

    def get_state_dict(self) -> pytree.Arrays:
        requests = [request for request, _ in self._requests]
        state = {
            "observation": self._current_observations[0],
            "action_mask": self._current_observations[1],
            "trajectories": self._trajectories,
            "step_counts": self._step_counts,
            "version": self._version,
            "staleness": self._staleness,
            "weights": [request.weights for request in requests],
            "requests": np.array(
                [[*request.start_counters, request.iteration_count] for request in requests],
                np.int64,
            ),
            "workers": self._worker_states,
        }
        return pytree.flatten_to_arrays("collector", state)

    def load_state_dict(self, seed: int, state_dict: pytree.Arrays) -> None:
        """Restores the state. Episodes that a worker cannot rebuild are truncated later.

        The worker reports them with its next rollout batch.
        """
        prefixes = (
            f"collector/workers/{worker_index}/"
            for worker_index in range(len(self.envs_per_worker))
        )
        self._init_workers(
            seed, [pytree.select_by_prefix(prefix, state_dict) for prefix in prefixes]
        )
        self._current_observations = (
            state_dict["collector/observation"],
            state_dict["collector/action_mask"],
        )
        self._version, self._staleness = (
            int(state_dict[f"collector/{name}"]) for name in ("version", "staleness")
        )
        self._step_counts = state_dict["collector/step_counts"]
        self._trajectories = pytree.unflatten_from_arrays(
            "collector/trajectories",
            state_dict,
            self._make_zero_trajectories(len(self._step_counts)),
        )
        for request_index, (*start_counters, iteration_count) in enumerate(
            state_dict["collector/requests"].tolist()
        ):
            weights = pytree.unflatten_from_arrays(
                f"collector/weights/{request_index}", state_dict, self._policy_shapes
            )
            self._submit_request(
                RolloutRequest(weights, StepCounters(*start_counters), iteration_count)
            )


def _get_next_observations(trajectory: Transition) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
    return trajectory.next_observation, trajectory.next_action_mask
