"""Builds the training components that all seeds of a configuration share."""

import contextlib
import functools
import logging
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from plywise.agents import registry
from plywise.collectors.base import Collector
from plywise.collectors.factory import create_collector
from plywise.collectors.jax_collector import JaxCollector
from plywise.collectors.lagged_collector import LaggedCollector, get_actor_device
from plywise.collectors.numpy_actor import MIN_ROLLOUT_STEPS
from plywise.config.run_config import RunConfig
from plywise.config.scaling import warn_of_unscaled_options
from plywise.config.warm_start import WarmStart, load_warm_start
from plywise.core.action_bounds import describe_wide_action_bounds
from plywise.core.agent import Agent
from plywise.core.agent_protocols import SupportsParallelTasks
from plywise.core.devices import get_device
from plywise.core.environment import CompiledEnvironment
from plywise.core.errors import require_extra
from plywise.core.precision import use_precision
from plywise.core.prng import Stream, derive_key
from plywise.core.spec import check_spec_compatibility
from plywise.core.task_parallelism import compile_on_task_mesh, make_task_mesh
from plywise.core.timestep import Transition
from plywise.datasets.dataset import load_dataset
from plywise.envs.factory import EnvFactory
from plywise.envs.registry import EnvSource, needs_user_code
from plywise.evaluation.elo import EloEvaluator
from plywise.evaluation.evaluator import Evaluator
from plywise.evaluation.results import EvaluationOptions
from plywise.inference.policy import Policy
from plywise.replay.stateful_buffer import StatefulReplayBuffer
from plywise.storage.fingerprints import (
    compute_environment_fingerprint,
    compute_factory_fingerprint,
    compute_network_fingerprint,
)
from plywise.training.agent_validation import validate_agent
from plywise.training.critic_warmup import make_critic_warmup
from plywise.training.dataset_prefill import apply_dataset_option, check_dataset
from plywise.training.device_selection import check_device_options
from plywise.training.goal_relabeller import GoalRelabeller
from plywise.training.host_runner import HostRunner, Runner
from plywise.training.jax_runner import JaxRunner
from plywise.training.learner_builder import LearnerBuilder
from plywise.training.offline.components import OfflineComponents
from plywise.training.offline.dataset import OfflineDataset
from plywise.training.signals import StopRequest
from plywise.training.staged_train_step import make_staged_train_step
from plywise.training.train_state import TrainState
from plywise.training.train_step import TrainStep, train_step
from plywise.training.training_environments import TrainingEnvironments
from plywise.training.vector_env_options import validate_vector_env_options

if TYPE_CHECKING:
    from plywise.distributed.cluster import Cluster
    from plywise.distributed.remote_replay import RemoteReplayBuffer
    from plywise.exporters.api import Exporter

MAX_STAGED_BYTES = 32 * 2**20
"""The maximum size of the minibatches that a staged training step samples at once."""

logger = logging.getLogger("plywise")


class TrainingComponents:
    """The environment factory, collector, learner, evaluators and exporter of a configuration.

    Construction validates the configuration against the environment, and writes no files.
    """

    def __init__(
        self,
        config: RunConfig,
        env: EnvSource | None,
        exit_stack: contextlib.ExitStack,
        *,
        is_recovering: bool = False,
    ):
        """`exit_stack` closes the environments. `is_recovering` marks a retry after actor loss."""
        source = OfflineDataset(config.run_options, None) if env is None else env
        dataset = source if isinstance(source, OfflineDataset) else None
        self._environments = environments = TrainingEnvironments(
            config, source.spec if isinstance(source, OfflineDataset) else source, exit_stack
        )
        self.device_selection = selection = environments.device_selection
        self.env_factory = env_factory = environments.training_factory
        """None in an offline run without an environment."""
        self.spec = environments.spec
        config = environments.config
        self._options = options = config.run_options
        if env_factory:
            validate_vector_env_options(env_factory, options)
        agent, num_envs = config.algorithm.build(self.spec), options.num_envs
        if message := describe_wide_action_bounds(self.spec.action_space):
            logger.warning("%s", message)
        if registry.get_algorithm_name(config.algorithm) not in registry.ALGORITHMS:
            validate_agent(agent, self.spec, num_envs)
        self.fingerprints: dict[str, Any] = {
            "network": compute_network_fingerprint(config.algorithm, self.spec),
            "factory": compute_factory_fingerprint(env),
            "environment": compute_environment_fingerprint(env) if env else None,
        }
        self.load_dataset = functools.cache(self._read_dataset)
        self.load_warm_start = functools.cache(self._read_warm_start)
        """Both loaders are called only for a new run, so resuming does not need their files."""
        self.schedule, self.input_descriptions = (
            apply_dataset_option(agent.schedule(num_envs), options),
            agent.input_descriptions | (env_factory.atari_descriptions if env_factory else {}),
        )
        check_device_options(config, self.schedule, selection.placement)
        warn_of_unscaled_options(options, self.schedule)
        exit_stack.enter_context(use_precision(options.precision))
        self.transitions_per_iteration = num_envs * self.schedule.rollout_steps
        sampling = self.schedule.sampling
        relabeller = (
            GoalRelabeller(env_factory)
            if env_factory and sampling and sampling.hindsight_fraction
            else None
        )
        learner_builder = LearnerBuilder(agent, self.spec)
        policy_shapes = learner_builder.agent_shapes.policy
        self.cluster: Cluster | None = None
        self.collector: Collector
        self.offline: OfflineComponents | None = None
        if env_factory is None or config.algorithm.requirements.is_offline:
            dataset = dataset or OfflineDataset(options, self.spec)
            self.fingerprints["dataset"] = dataset.fingerprint
            self.offline = OfflineComponents(
                agent, learner_builder, dataset, options, has_env=env is not None
            )
            self.collector = self.offline.collector
        elif options.cluster:
            self.cluster = _connect_cluster(
                options, env_factory, agent, policy_shapes, exit_stack, is_recovering
            )
            self.collector = self.cluster.collector
        else:
            make_collector = functools.partial(
                create_collector, env_factory, agent, self.schedule, num_envs, policy_shapes
            )
            if self._needs_policy_lag(agent, env_factory):
                self.collector = LaggedCollector(
                    functools.partial(make_collector, may_prefetch=False), policy_shapes
                )
            else:
                self.collector = make_collector()
        self.jax_collector = self.collector if isinstance(self.collector, JaxCollector) else None
        """The collector if it is compiled into the training loop, and otherwise None."""
        self._traced_learner = (
            self.offline.traced_learner
            if self.offline
            else learner_builder.trace_learner(
                self.collector.trajectory_spec,
                self.schedule.sampling,
                self._make_task_mesh(agent),
                is_replay_remote=options.remote_replay,
                relabeller=relabeller,
            )
        )
        self.learner = self._traced_learner.learner._replace(
            critic_warmup=make_critic_warmup(config, self.schedule)
        )
        self.state_shapes = self._traced_learner.state_shapes
        self.remote_replay = self._make_remote_replay()
        self.policy = Policy(agent, self.spec, None)
        self.exporter = self._make_exporter()
        self.evaluator: Evaluator | None = None
        self.elo_evaluator: EloEvaluator | None = None
        if env_factory and options.eval_episodes:
            if options.eval_env_kwargs:
                env_factory = environments.open_factory(
                    options.env_kwargs | options.eval_env_kwargs, options.log_info
                )
                check_spec_compatibility(
                    self.spec, env_factory.spec, "with eval_env_kwargs, the training environment"
                )
            self._build_evaluators(env_factory)

    def resolve_config(self, config: RunConfig) -> RunConfig:
        """Returns `config` with the defaults for this environment and these devices."""
        return self._environments.resolve_config(config)

    def _needs_policy_lag(self, agent: Agent, env_factory: EnvFactory) -> bool:
        """Returns whether whole rollouts overlap the updates, and validates `overlap_learning`."""
        reject_overlap = functools.partial(
            self._options.reject_inactive_options, ["overlap_learning"]
        )
        if isinstance(env_factory.first_env, CompiledEnvironment):
            reject_overlap("on a JAX environment, which is compiled into the training step")
            return False
        if agent.options.requirements.simulator_access != "none":
            reject_overlap("on an algorithm that searches in the simulator")
            return False
        if self.schedule.sampling:
            reject_overlap("with a replay buffer, whose updates always overlap collection")
            is_off_policy = agent.options.family == "off_policy"
            return is_off_policy and self.schedule.rollout_steps >= MIN_ROLLOUT_STEPS
        if self._options.overlap_learning and get_actor_device() == get_device():
            logger.warning(
                "overlap_learning saves no time, because JAX started without a second CPU device; "
                "set JAX_NUM_CPU_DEVICES=2"
            )
        return self._options.overlap_learning

    def _make_task_mesh(self, agent: Agent) -> Mesh | None:
        has_parallel_tasks = isinstance(agent, SupportsParallelTasks) and agent.has_parallel_tasks
        # Each core of a task mesh repeats the rollout, which must therefore have no side effect.
        has_external_calls = self.jax_collector and self.jax_collector.has_external_calls
        needs_one_device = has_external_calls or self._options.overlap_learning
        return make_task_mesh() if has_parallel_tasks and not needs_one_device else None

    def _make_remote_replay(self) -> RemoteReplayBuffer | None:
        buffer = self.learner.replay_buffer
        if not (self._options.remote_replay and self.cluster and buffer):
            return None
        return self.cluster.make_remote_replay(buffer, self._count_staged_batches())

    def _count_staged_batches(self) -> int:
        """Returns the number of minibatches that a staged training step samples at once."""
        updates_per_iteration = math.ceil(
            self.schedule.updates_per_step * self.collector.steps_per_iteration
        )
        max_batch_count = MAX_STAGED_BYTES // self._traced_learner.batch_bytes
        return max(1, min(updates_per_iteration, max_batch_count))

    def init_train_state(self, seed: int) -> TrainState:
        """Returns the initial state of `seed`, without a collector state."""
        if self.remote_replay:
            self.remote_replay.init()
        agent_state, replay = self._traced_learner.init_arrays(derive_key(seed, Stream.WEIGHTS))
        return TrainState(agent_state, replay, jax.device_put(derive_key(seed, Stream.UPDATES)))

    def _make_exporter(self) -> Exporter | None:
        if self._options.export_format is None:
            return None
        from plywise.exporters.api import Exporter

        abstract_policy = self.policy.replace_weights(self.state_shapes.agent.policy, 0, ())
        return Exporter(abstract_policy, self._options.export_format)

    @use_precision("float32")
    def _build_evaluators(self, env_factory: EnvFactory) -> None:
        options, num_envs = self._options, self._options.num_envs
        # A custom environment may allow no more instances than training uses.
        is_builtin_simulator = env_factory.is_simulator and not (
            options.simulator or needs_user_code(env_factory.name)
        )
        if is_builtin_simulator or isinstance(env_factory.first_env, CompiledEnvironment):
            num_envs = max(num_envs, EvaluationOptions.num_envs)
        evaluation_options = EvaluationOptions(episodes=options.eval_episodes, num_envs=num_envs)
        self.evaluator = (self.cluster and self.cluster.make_evaluator(env_factory)) or Evaluator(
            env_factory,
            evaluation_options,
            options.eval_opponent if self.spec.players > 1 else None,
            shares_policy=self.spec.players > 1,
        )
        if self.spec.players > 1:
            if not env_factory.is_simulator:
                options.reject_inactive_options(["eval_rollouts"], "unless simulator is set")
            rollout_count = options.eval_rollouts * env_factory.is_simulator
            self.elo_evaluator = EloEvaluator(
                env_factory, self.policy, evaluation_options.episodes, num_envs, rollout_count
            )

    def _read_dataset(self) -> Transition | None:
        if self._options.data is None or self.offline:
            return None
        dataset = load_dataset(self._options.data, self.spec, self._options.dataset_options)
        check_dataset(self, dataset)
        return dataset

    def _read_warm_start(self) -> WarmStart | None:
        if (source_run := self._options.start_from) is None:
            return None
        return load_warm_start(source_run, self.policy.agent, self.spec, self.state_shapes.agent)

    def compile_train_step(self) -> TrainStep:
        """Returns `train_step` for a host loop. It compiles in a thread; the first call waits."""
        buffer, compiler_options = self.learner.replay_buffer, self._traced_learner.compiler_options
        if buffer and (self.remote_replay or self.learner.relabeller):
            replay = self.remote_replay or StatefulReplayBuffer(
                buffer, self._count_staged_batches(), compiler_options
            )
            return make_staged_train_step(
                self.learner, replay, self._traced_learner, self.collector.trajectory_spec
            )
        step = functools.partial(train_step, self.learner)
        jitted_step = jax.jit(step, donate_argnums=0, compiler_options=compiler_options)
        return compile_on_task_mesh(
            self.learner.task_mesh,
            jitted_step,
            self.state_shapes,
            self.collector.trajectory_spec,
            np.uint32(0),
            np.int32(0),
        )

    def make_runner(self, lane_count: int, stop_request: StopRequest) -> Runner:
        """Returns the collector's runner. A `JaxRunner` trains `lane_count` seeds at a time."""
        for env_factory in self._environments.factories:
            env_factory.watch_stop_request(lambda: stop_request.is_requested)
        if self.offline:
            return self.offline.make_runner()
        if self.jax_collector:
            state_shapes = self.state_shapes._replace(collector=self.jax_collector.state_shapes)
            return JaxRunner(
                self.jax_collector,
                self.learner,
                [state_shapes] * lane_count,
                self._traced_learner.compiler_options,
            )
        if self.cluster:
            self.cluster.actor_pool.is_stopping = lambda: stop_request.is_requested
        return HostRunner(self.collector, self.compile_train_step(), stop_request)


def _connect_cluster(*args: Any) -> Cluster:
    require_extra("cluster", "cluster", "ray")
    from plywise.distributed.cluster import Cluster

    return Cluster(*args)
