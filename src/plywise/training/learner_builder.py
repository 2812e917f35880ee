"""Builds a `Learner` by tracing one update, and checks its memory use before any allocation."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.agent import Agent, AgentState, Learned, Sampling
from plywise.core.devices import CompilerOptions, compile_in_background, get_compiler_options
from plywise.core.prng import DUMMY_KEY, KeyData, wrap_key
from plywise.core.spec import Spec
from plywise.core.task_parallelism import use_task_mesh
from plywise.core.timestep import Transition
from plywise.replay.buffer import ReplayBuffer
from plywise.replay.dataset_replay import DatasetSampler, DatasetSubset
from plywise.replay.samplers import ReplayState
from plywise.replay.windows import Windows
from plywise.training import memory_check
from plywise.training.agent_validation import validate_update_output
from plywise.training.goal_relabeller import GoalRelabeller
from plywise.training.memory_check import count_bytes, require_memory
from plywise.training.metric_layout import MetricLayout
from plywise.training.train_state import TrainState, init_agent_state
from plywise.training.train_step import BatchSource, Learner


class TracedLearner(NamedTuple):
    learner: Learner
    init_arrays: Callable[[KeyData], tuple[AgentState, ReplayState | None]]
    """Returns the initial agent state, and the replay buffer unless that is remote."""
    state_shapes: TrainState
    """The shapes of a `TrainState` with a local replay buffer and a host collector."""
    compiler_options: CompilerOptions
    batch_bytes: int
    """The size of the input of one update."""
    feedback_shapes: tuple[PyTree, PyTree]
    """The shapes of the errors and extras that an update writes back to the replay buffer."""


def _sample_batch(
    buffer: ReplayBuffer, relabeller: GoalRelabeller | None, replay: ReplayState, key: PRNGKeyArray
) -> tuple[Windows, Array]:
    """Returns a batch for `learn`. If the host computes its rewards, only its shapes are valid."""
    windows, slots = buffer.sample(replay, key)
    if relabeller and relabeller.is_traceable:
        return relabeller.relabel_windows(windows), slots
    return windows._replace(goal_query=None), slots


class LearnerBuilder:
    """Traces the agent's state first, because a collector needs the shapes of its policy."""

    def __init__(self, agent: Agent, spec: Spec):
        self._agent, self._spec = agent, spec
        self._init_agent_state = jax.jit(functools.partial(init_agent_state, agent))
        self.agent_shapes: AgentState = jax.eval_shape(self._init_agent_state, DUMMY_KEY)
        self._memory_requirements: dict[str, tuple[int, list[str]]] = {}
        state_bytes = memory_check.STATE_COPIES * count_bytes(self.agent_shapes)
        self._add_memory_requirement("the networks", state_bytes, ["hidden_sizes"])

    def _add_memory_requirement(self, name: str, byte_count: int, option_names: list[str]) -> None:
        """Raises `UsageError` if the requirements so far exceed the free memory."""
        self._memory_requirements[name] = byte_count, option_names
        require_memory(self._agent.options, self._memory_requirements)

    def trace_learner(
        self,
        trajectory_spec: Transition,
        sampling: Sampling | None,
        task_mesh: Mesh | None,
        *,
        is_replay_remote: bool,
        relabeller: GoalRelabeller | None = None,
    ) -> TracedLearner:
        """Traces one update, from which it derives the layouts and checks the memory use."""
        trajectory_bytes = memory_check.TRAJECTORY_COPIES * count_bytes(trajectory_spec)
        self._add_memory_requirement("one rollout", trajectory_bytes, ["rollout_steps", "num_envs"])
        buffer = source = replay_shapes = None
        if sampling:
            goal_codec = relabeller.codec if relabeller else None
            buffer = ReplayBuffer(trajectory_spec, sampling, self._spec.frames, goal_codec)
            memory_check.check_replay_size(
                buffer, sampling.replay_size, trajectory_spec, on_device=not is_replay_remote
            )
            sample = functools.partial(_sample_batch, buffer, relabeller)
            source = BatchSource(jax.jit(sample), buffer.write_back)
            replay_shapes = jax.eval_shape(buffer.init)

        @jax.jit
        def init_arrays(key: KeyData) -> tuple[AgentState, ReplayState | None]:
            return self._init_agent_state(key), (
                buffer.init() if buffer and not is_replay_remote else None
            )

        def sample_batch(
            state: TrainState, trajectory: Transition, key: PRNGKeyArray
        ) -> Windows | Transition:
            return source.sample(state.replay, key)[0] if source and state.replay else trajectory

        state_shapes = TrainState(self.agent_shapes, replay_shapes, DUMMY_KEY)
        traced_learner = self._trace_update(
            init_arrays, state_shapes, sample_batch, trajectory_spec, sampling, task_mesh
        )
        learner = traced_learner.learner._replace(
            replay_buffer=buffer, replay_source=source, relabeller=relabeller
        )
        return traced_learner._replace(learner=learner)

    def trace_offline_learner(
        self, sampler: DatasetSampler, subset: DatasetSubset
    ) -> TracedLearner:
        """Like `trace_learner`, for updates on `subset`. The `TrainState` has no replay buffer."""
        return self._trace_update(
            jax.jit(lambda key: (self._init_agent_state(key), None)),
            TrainState(self.agent_shapes, None, DUMMY_KEY),
            lambda _, subset, key: sampler.sample(subset, key)[0],
            subset,
            sampler.sampling,
            None,
        )

    def _trace_update[Inputs](
        self,
        init_arrays: jax.stages.Wrapped,
        state_shapes: TrainState,
        sample_batch: Callable[[TrainState, Inputs, PRNGKeyArray], Windows | Transition],
        inputs: Inputs,
        sampling: Sampling | None,
        task_mesh: Mesh | None,
    ) -> TracedLearner:
        """Traces an update on the result of `sample_batch`. The learner has no replay buffer."""
        agent, compiled_init_arrays = self._agent, compile_in_background(init_arrays, DUMMY_KEY)

        @jax.jit
        def learn(state: AgentState, batch: Windows | Transition, key: PRNGKeyArray) -> Learned:
            with use_task_mesh(task_mesh):
                validate_update_output(output := agent.learn(state, batch, key))
            return output

        def trace_update(state: TrainState, inputs: Inputs) -> tuple[Windows | Transition, Learned]:
            key = wrap_key(state.update_key)
            batch = sample_batch(state, inputs, key)
            return batch, learn(state.agent, batch, key)

        traced_update = jax.jit(trace_update).trace(state_shapes, inputs)
        update_bytes = memory_check.find_largest_intermediate(traced_update.jaxpr.jaxpr)
        self._add_memory_requirement("one update", update_bytes, ["batch_size"])
        batch, output = traced_update.out_info
        batch_size = sampling.batch_size if sampling else batch.reward.size
        parameter_count = sum(leaf.size for leaf in jax.tree.leaves(self.agent_shapes.policy))
        compiler_options = get_compiler_options(
            self._spec,
            parameter_count * batch_size,
            has_nested_loops=agent.options.requirements.has_nested_loops,
        )
        return TracedLearner(
            Learner(agent, learn, MetricLayout(output.metrics), None, None, task_mesh),
            compiled_init_arrays,
            state_shapes,
            compiler_options,
            count_bytes(batch),
            (output.errors if sampling and sampling.priority_exponent else None, output.extras),
        )
