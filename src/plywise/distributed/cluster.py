"""Assembles a run's collector, replay buffer and evaluator on a Ray cluster."""

import contextlib
from collections.abc import Callable
from typing import Any

import cloudpickle
import jax
import numpy as np
import ray
from jaxtyping import PyTree

from plywise.collectors.factory import create_collector
from plywise.config.run_options import RunOptions
from plywise.core.agent import Agent, Schedule
from plywise.core.environment import CompiledEnvironment
from plywise.core.errors import UsageError
from plywise.distributed import connection
from plywise.distributed.actor_base import PlywiseReplay, PlywiseWorker
from plywise.distributed.actor_pool import ActorPool
from plywise.distributed.code_bundle import CodeBundle
from plywise.distributed.remote_collector import ClusterCollector
from plywise.distributed.remote_replay import RemoteReplayBuffer
from plywise.distributed.rollout_worker import EvaluationConfig, WorkerConfig
from plywise.envs.factory import EnvFactory
from plywise.envs.host_vector_env import HostVectorEnv
from plywise.envs.workers.serialisation import serialise_factory
from plywise.evaluation.evaluator import Evaluator
from plywise.evaluation.results import EvaluationOptions
from plywise.evaluation.step_records import BatchResult
from plywise.replay.buffer import ReplayBuffer


class Cluster:
    def __init__(
        self,
        options: RunOptions,
        env_factory: EnvFactory,
        agent: Agent,
        policy_shapes: PyTree,
        stack: contextlib.ExitStack,
        is_recovering: bool,
    ):
        assert options.cluster and isinstance(options.workers, int)
        schedule = agent.schedule(options.num_envs)
        if schedule.sampling is None:
            options.reject_inactive_options(
                ["max_staleness", "remote_replay"], "on an algorithm without a replay buffer"
            )
        template_collector = create_collector(env_factory, agent, schedule, 1, policy_shapes)
        envs_per_worker = [
            len(x) for x in np.array_split(np.arange(options.num_envs), options.workers)
        ]
        self._evaluation_config = _make_evaluation_config(
            options, env_factory, min(envs_per_worker)
        )
        service_factories = self._serialise_worker_configs(
            env_factory, agent, schedule, envs_per_worker
        )
        code_bundle = CodeBundle.from_current_process(
            options.cluster_files, options.cluster_variables
        )

        stack.enter_context(connection.join_cluster(options.cluster, options.cluster_wait))
        actor_classes = [PlywiseWorker] * options.workers + [PlywiseReplay] * options.remote_replay
        if is_recovering:
            actors = connection.start_replacement_actors(actor_classes, options.worker_cpus)
        else:
            actors = connection.start_actors(actor_classes, options)
        code_bundle_ref = ray.put(code_bundle)
        worker_actors, replay_actors = actors[: options.workers], actors[options.workers :]
        stack.callback(lambda: connection.stop_actors([*worker_actors, *replay_actors]))
        self.actor_pool = ActorPool(
            worker_actors, code_bundle_ref, service_factories, options.worker_cpus
        )
        stack.callback(self.actor_pool.cancel_pending_calls)

        self.collector = ClusterCollector(
            self.actor_pool,
            template_collector,
            envs_per_worker,
            schedule,
            options.max_staleness,
            policy_shapes,
        )
        self._replay_actors, self._code_bundle_ref = replay_actors, code_bundle_ref

    def make_remote_replay(self, buffer: ReplayBuffer, batch_count: int) -> RemoteReplayBuffer:
        """Loads `buffer` into the replay actor, which samples `batch_count` minibatches at once."""
        return RemoteReplayBuffer(
            self._replay_actors[0], self._code_bundle_ref, buffer, batch_count
        )

    def _serialise_worker_configs(
        self, env_factory: EnvFactory, agent: Agent, schedule: Schedule, envs_per_worker: list[int]
    ) -> list[bytes]:
        shared_fields = (
            envs_per_worker,
            serialise_factory(env_factory.make_factory),
            agent.options,
            env_factory.spec.to_json(),
            schedule,
        )
        try:
            return [
                cloudpickle.dumps(WorkerConfig(index, *shared_fields, self._evaluation_config))
                for index in range(len(envs_per_worker))
            ]
        except Exception as error:
            raise UsageError(
                f"could not serialise the algorithm for the workers: {error}"
            ) from error

    def make_evaluator(self, env_factory: EnvFactory) -> Evaluator | None:
        """Returns an evaluator that runs on the workers, or None if the learner should evaluate."""
        return self._evaluation_config and _RemoteEvaluator(
            env_factory, self._evaluation_config, self.actor_pool
        )


def _make_evaluation_config(
    options: RunOptions, env_factory: EnvFactory, max_envs: int
) -> EvaluationConfig | None:
    if not options.eval_episodes or isinstance(env_factory.first_env, CompiledEnvironment):
        return None
    num_envs = min(max_envs, -(-options.eval_episodes // int(options.workers)))
    evaluation_options = EvaluationOptions(episodes=options.eval_episodes, num_envs=num_envs)
    opponent = options.eval_opponent if env_factory.spec.players > 1 else None
    return EvaluationConfig(options.eval_env_kwargs, evaluation_options, opponent)


class _RemoteEvaluator(Evaluator):
    """Distributes the episode batches of an evaluation over the workers, round-robin."""

    def __init__(self, env_factory: EnvFactory, config: EvaluationConfig, actor_pool: ActorPool):
        super().__init__(env_factory, config.options, None)
        self._actor_pool = actor_pool

    def _make_vector_env(self) -> HostVectorEnv:
        return HostVectorEnv([])

    def run_episode_batches(
        self,
        policy: Any,
        seed: int,
        error_context: str,
        on_step: Callable[[], None],
        batch_slice: slice = slice(None),
    ) -> list[BatchResult]:
        weights = ray.put(jax.tree.map(np.array, policy.weights))
        call_id = self._actor_pool.submit_call(
            "evaluate_policy", weights, seed, error_context, self.deterministic
        )
        worker_results = self._actor_pool.get_results(call_id, on_step)
        batch_count = sum(map(len, worker_results))
        return [
            worker_results[index % len(worker_results)][index // len(worker_results)]
            for index in range(batch_count)
        ][batch_slice]
