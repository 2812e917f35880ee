"""A worker: runs a standard collector on its environment instances, and part of each evaluation."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.collectors.base import StepCounters, TruncatedEpisodes
from plywise.collectors.factory import create_collector
from plywise.core.agent import Algorithm, Schedule
from plywise.core.prng import DUMMY_KEY, wrap_key
from plywise.core.pytree import Arrays
from plywise.core.spec import Spec, check_spec_compatibility
from plywise.core.timestep import Transition
from plywise.core.types import JsonObject
from plywise.distributed.code_bundle import rebase_path
from plywise.envs.factory import EnvFactory
from plywise.envs.workers.serialisation import deserialise_factory
from plywise.evaluation.evaluator import Evaluator
from plywise.evaluation.results import EvaluationOptions
from plywise.evaluation.step_records import BatchResult
from plywise.inference.policy import Policy


class RolloutBatch(NamedTuple):
    """Consecutive iterations, all collected with one version of the weights."""

    trajectories: Transition
    """Shaped [iterations, time, num_envs]."""
    step_counts: NDArray[np.int64]
    """The environment steps that each iteration adds to the step counter."""
    collector_state: Arrays
    """The collector's state after these iterations."""
    truncated_episodes: TruncatedEpisodes | None
    """Episodes that were truncated before these iterations, because they could not be restored."""


class EvaluationConfig(NamedTuple):
    env_kwargs: dict[str, object]
    """The keyword arguments that differ from those of training."""
    options: EvaluationOptions
    opponent: str | None


class WorkerConfig(NamedTuple):
    worker_index: int
    envs_per_worker: list[int]
    """The number of environment instances of each worker."""
    serialised_factory: bytes
    algorithm: Algorithm
    spec: JsonObject
    schedule: Schedule
    evaluation_config: EvaluationConfig | None

    def __call__(self, stack: contextlib.ExitStack, root: Path) -> RolloutWorker:
        return RolloutWorker(self, stack, root)


class RolloutWorker:
    def __init__(self, config: WorkerConfig, stack: contextlib.ExitStack, root: Path):
        (
            self._index,
            self._envs_per_worker,
            _,
            algorithm,
            expected_spec,
            schedule,
            self._evaluation_config,
        ) = config
        self._stack = stack
        self._env_constructor = deserialise_factory(config.serialised_factory)
        self._source, self._kwargs = self._env_constructor.args
        if isinstance(self._source, str) and self._source.startswith("/"):
            self._source = str(rebase_path(self._source, root))
        self._env_factory = env_factory = self._open_env_factory({})
        check_spec_compatibility(
            Spec.from_json(expected_spec),
            env_factory.spec,
            "on the learner's machine the environment",
        )
        agent = algorithm.build(env_factory.spec)
        num_envs = self._envs_per_worker[self._index]
        policy_shapes = jax.eval_shape(lambda: agent.init_policy(wrap_key(DUMMY_KEY)))
        self._collector = create_collector(
            env_factory, agent, schedule, num_envs, policy_shapes, may_prefetch=False
        )
        self._policy = Policy(agent, env_factory.spec, None)

    def _open_env_factory(self, kwarg_overrides: dict[str, object]) -> EnvFactory:
        env_factory = EnvFactory(
            self._source, self._kwargs | kwarg_overrides, **self._env_constructor.keywords
        )
        return self._stack.enter_context(env_factory)

    def init_collector(self, seed: int, state_dict: Arrays | None) -> None:
        """Restores the collector from `state_dict` or, if that is empty, starts new episodes."""
        self._truncated_episodes = None
        if state_dict:
            # Copy the arrays, because Ray's are read-only views of its object store.
            self._truncated_episodes = self._collector.load_state_dict(
                seed, jax.tree.map(np.array, state_dict)
            )
        else:
            self._collector.start_collection(seed)

    def collect_rollouts(
        self, weights: PyTree, start_counters: StepCounters, iteration_count: int
    ) -> RolloutBatch:
        weights, counters, trajectories = jax.device_put(weights), start_counters, []
        step_counts = np.zeros(iteration_count, np.int64)
        for iteration in range(iteration_count):
            trajectories.append(self._collector.collect_trajectory(weights, counters))
            step_counts[iteration] = self._collector.steps_per_iteration
            cluster_steps = (
                int(step_counts[iteration])
                * sum(self._envs_per_worker)
                // self._envs_per_worker[self._index]
            )
            counters = counters._replace(
                iterations=counters.iterations + 1, steps=counters.steps + cluster_steps
            )
        stacked_trajectories = jax.tree.map(lambda *leaves: np.stack(leaves), *trajectories)
        truncation, self._truncated_episodes = self._truncated_episodes, None
        return RolloutBatch(
            stacked_trajectories, step_counts, self._collector.get_state_dict(), truncation
        )

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        assert self._evaluation_config
        env_factory = (
            self._open_env_factory(self._evaluation_config.env_kwargs)
            if self._evaluation_config.env_kwargs
            else self._env_factory
        )
        return Evaluator(
            env_factory, self._evaluation_config.options, self._evaluation_config.opponent
        )

    def evaluate_policy(
        self, weights: PyTree, seed: int, error_context: str, deterministic: bool
    ) -> list[BatchResult]:
        """Runs this worker's round-robin slice of an evaluation's episode batches."""
        self._evaluator.deterministic = deterministic
        self._policy.weights = jax.device_put(weights)
        batch_slice = slice(self._index, None, len(self._envs_per_worker))
        return self._evaluator.run_episode_batches(
            self._policy, seed, error_context, lambda: None, batch_slice
        )
