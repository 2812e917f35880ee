"""Collects from host environments, with a Python loop around the agent's `act`."""

import logging
from functools import partial

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from plywise.collectors.action_log_selection import make_action_log
from plywise.collectors.base import StepCounters, TruncatedEpisodes
from plywise.collectors.compiled_actor import ActorOutput, CompiledActor, unpack_action
from plywise.collectors.numpy_actor import make_numpy_actor
from plywise.core import pytree
from plywise.core.agent import Agent, Schedule
from plywise.core.devices import compile_in_background
from plywise.core.errors import RunError
from plywise.core.finite_checks import require_finite
from plywise.core.prng import DUMMY_KEY, Stream, derive_key, offset_key
from plywise.core.timestep import TimeStep, Transition
from plywise.envs.factory import EnvFactory
from plywise.envs.host_vector_env import make_time_step_template

logger = logging.getLogger("plywise")


class HostCollector:
    """The collector for environments that run in Python.

    With a replay buffer, an iteration's first actions are computed before the preceding update
    phase. They lag by that one phase, which then overlaps with the environment's step.
    `may_prefetch` is false if the caller overlaps whole rollouts with the updates instead.
    """

    def __init__(
        self,
        env_factory: EnvFactory,
        agent: Agent,
        schedule: Schedule,
        num_envs: int,
        policy_shapes: PyTree,
        may_prefetch: bool = True,
    ):
        search_bridge = (
            env_factory.search_bridge
            if agent.options.requirements.simulator_access == "in_act"
            else None
        )
        self._actor = CompiledActor(
            agent, env_factory.spec, explore=True, search_bridge=search_bridge
        )
        self._env_factory, self._spec = env_factory, env_factory.spec
        self._num_envs = num_envs
        self._vector_env = env_factory.make_training_env(num_envs, searchable=bool(search_bridge))
        self._rollout_steps, self._steps_per_action = (
            schedule.rollout_steps,
            schedule.steps_per_move,
        )
        # A search in the simulator blocks, so nothing would overlap with it.
        self._prefetches_actions = (
            schedule.sampling is not None and may_prefetch and not search_bridge
        )
        self.steps_per_iteration = num_envs * schedule.rollout_steps * schedule.steps_per_move
        carry = jax.eval_shape(lambda: agent.init_carry(num_envs))
        self._carry = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), carry)
        self._has_carry = bool(jax.tree.leaves(carry))
        self._prefetched_output: ActorOutput | None = None
        """The actor output for the next step, if it is already computed."""
        self._has_warned_of_bounds = False
        template = make_time_step_template(self._spec, len(env_factory.info_keys), num_envs)
        self._device_masks = {template.action_mask.tobytes(): jax.device_put(template.action_mask)}
        """The mask that allows every action, by its bytes. Most steps need not transfer one."""
        is_first = template.terminated if self._has_carry else None
        inputs = self._carry, is_first, *template[:2]
        arguments = policy_shapes, *inputs, DUMMY_KEY
        self._actor_output_spec = self._actor.act.eval_shape(*arguments)
        self._numpy_actor = self._act = None
        if not (search_bridge or self._prefetches_actions):
            self._numpy_actor = make_numpy_actor(
                self._actor.act, policy_shapes, inputs, self._rollout_steps
            )
        if not (search_bridge or self._numpy_actor):
            self._act = compile_in_background(self._actor.act, *arguments)
        self._layout: pytree.PackedLayout = self._actor_output_spec.layout
        action, extras = self._layout.unpack_tree(np.zeros((num_envs, self._layout.width)))
        self.trajectory_spec = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((self._rollout_steps, *leaf.shape), leaf.dtype),
            Transition.from_time_steps(template, action, extras, template),
        )

    def _init_action_log(self, seed: int) -> None:
        self._seed, self._key = seed, derive_key(seed, Stream.COLLECTION)
        self._action_log = make_action_log(
            self._vector_env, self._env_factory.first_env, seed, self._num_envs
        )

    def start_collection(self, seed: int) -> None:
        self._init_action_log(seed)
        self._action_log.begin_episodes()
        self._check_observations("at the start")
        self._save_snapshot()

    def _check_observations(self, error_context: str) -> None:
        observations = self._action_log.time_step.observation
        self._spec.observations.require_finite(observations, error_context)

    def _save_snapshot(self) -> None:
        """Records the state that `get_state_dict` returns."""
        self._snapshot = self._carry, self._prefetched_output, self._action_log.get_snapshot()

    def _get_actor_inputs(self) -> tuple[PyTree, NDArray | None, NDArray, NDArray]:
        is_first = self._action_log.get_first_step_mask() if self._has_carry else None
        return self._carry, is_first, *self._action_log.time_step[:2]

    def _call_compiled_actor(
        self, policy: PyTree, keys: NDArray, step_index: int, *inputs: PyTree
    ) -> ActorOutput:
        *other_inputs, action_mask = inputs
        action_mask = self._device_masks.get(action_mask.tobytes(), action_mask)
        arguments = policy, *other_inputs, action_mask, keys[step_index]
        if self._act:
            return self._act(*arguments)
        states, player = self._vector_env.get_states(), self._action_log.time_step.player
        return self._actor.act_with_search(arguments, states, player, np.ones(len(player), bool))

    def collect_trajectory(self, policy: PyTree, counters: StepCounters) -> Transition:
        first_index, step_records = counters.iterations * self._rollout_steps, []
        keys = offset_key(self._key, np.arange(first_index, first_index + self._rollout_steps + 1))
        if self._numpy_actor and not self._numpy_actor.accepts_policy(policy):
            self._numpy_actor, self._act = None, self._actor.act
        act = (
            self._numpy_actor.begin_rollout(policy, keys[:-1])
            if self._numpy_actor
            else partial(self._call_compiled_actor, policy, keys)
        )
        for step_index in range(self._rollout_steps):
            packed_output, self._carry, _ = self._prefetched_output or act(
                step_index, *self._get_actor_inputs()
            )
            self._prefetched_output = None
            if not self._numpy_actor:
                self._action_log.flush_steps()
            step = counters.steps + (step_index + 1) * self._num_envs * self._steps_per_action
            step_records.append(self._step(np.asarray(packed_output), f"at step {step}"))
            if step_index == 0 and self._env_factory.choose_workers(self._vector_env):
                self._move_to_workers()
                return self.collect_trajectory(policy, counters)
        if self._prefetches_actions:
            self._prefetched_output = act(self._rollout_steps, *self._get_actor_inputs())
        self._save_snapshot()
        trajectory = self._build_trajectory(step_records)
        if not self._has_warned_of_bounds and (
            violation := self._spec.observations.describe_bounds_violation(
                trajectory.next_observation, ~trajectory.terminated
            )
        ):
            self._has_warned_of_bounds = True
            logger.warning(
                "%s. It is used unchanged: learning does not rely on those bounds", violation
            )
        return trajectory

    def _move_to_workers(self) -> None:
        """Restores the state before this iteration in new instances, in worker processes.

        In a new run no action is replayed, so the simulator need not be deterministic.
        """
        self._vector_env = self._env_factory.make_vector_env(self._num_envs)
        if self.load_state_dict(self._seed, self.get_state_dict()):
            raise RunError(
                "replaying the episodes in a worker process gave different results; set workers "
                "to 0"
            )

    def _step(self, packed_output: NDArray, error_context: str) -> tuple[NDArray | None, ...]:
        """Steps every instance with the actions in `packed_output`, and resets those that finish.

        Returns the observations, action masks and players before the step, `packed_output`, and the
        fields of the next time step.
        """
        time_step = self._action_log.time_step
        next_time_step = self._action_log.step(
            unpack_action(packed_output, self._layout, error_context)
        )
        require_finite("reward", next_time_step.rewards, error_context)
        self._check_observations(error_context)
        is_done = next_time_step.terminated | next_time_step.truncated
        if (
            self._spec.players > 1
            and ((next_time_step.player == time_step.player) & ~is_done).any()
        ):
            raise RunError(
                f"turns must alternate, but a player moved twice in a row {error_context}"
            )
        if done_indices := is_done.nonzero()[0].tolist():
            self._action_log.begin_next_episodes(done_indices)
            self._check_observations(error_context)
        return *time_step[:3], packed_output, *next_time_step

    def _build_trajectory(self, step_records: list[tuple[NDArray | None, ...]]) -> Transition:
        """Stacks the records of `_step` into a trajectory [time, num_envs, ...]."""
        observation, action_mask, player, packed_output, *next_fields = (
            None if values[0] is None else np.array(values)
            for values in zip(*step_records, strict=True)
        )
        time_step = TimeStep(observation, action_mask, player, *next_fields[3:])
        action, extras = self._layout.unpack_tree(packed_output)
        return Transition.from_time_steps(time_step, action, extras, TimeStep(*next_fields))

    def get_state_dict(self) -> pytree.Arrays:
        carry, prefetched_output, snapshot = self._snapshot
        fields = {"carry": carry, "prefetched": prefetched_output}
        return pytree.flatten_to_arrays("collector", fields | self._action_log.to_arrays(snapshot))

    def load_state_dict(self, seed: int, checkpoint: pytree.Arrays) -> TruncatedEpisodes | None:
        self._init_action_log(seed)
        arrays = pytree.select_by_prefix("collector/", checkpoint)
        truncated_episodes = self._action_log.restore_episodes(arrays)
        self._check_observations("on resuming")
        self._carry = pytree.unflatten_from_arrays("collector/carry", checkpoint, self._carry)
        self._prefetched_output = None
        # A prefetched output is valid only for the inputs that it was computed from.
        saved_inputs = arrays["observation"], arrays["action_mask"]
        has_same_inputs = not truncated_episodes and all(
            map(np.array_equal, saved_inputs, self._action_log.time_step[:2], strict=True)
        )
        if has_same_inputs and "prefetched/packed" in arrays:
            self._prefetched_output = pytree.unflatten_from_arrays(
                "collector/prefetched", checkpoint, self._actor_output_spec
            )
        self._save_snapshot()
        return truncated_episodes
