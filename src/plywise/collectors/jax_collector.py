"""Collects from a JAX environment, with pure functions that are compiled into the training step."""

from collections import OrderedDict
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree
from numpy.typing import NDArray

from plywise.collectors.base import StepCounters
from plywise.collectors.compiled_actor import flatten_actor_output
from plywise.core import pytree
from plywise.core.agent import Agent, Decision, Schedule, SimulatorContext
from plywise.core.devices import compile_in_background
from plywise.core.environment import CompiledEnvironment
from plywise.core.errors import RunError
from plywise.core.prng import DUMMY_KEY, KeyData, Stream, derive_key, offset_key, wrap_key
from plywise.core.sharding import map_shards
from plywise.core.task_parallelism import calls_external_code
from plywise.core.timestep import Transition
from plywise.envs.jax_vector_env import JaxVectorEnv, RolloutState
from plywise.envs.simulators.search_bridge import step_jax_simulator


class CollectorState(NamedTuple):
    rollout: RolloutState
    key: KeyData
    """Iteration `i` collects with `offset_key(key, i)`."""


class JaxCollector:
    """Pure functions on a `CollectorState`, which a compiled loop keeps in its `TrainState`.

    The methods of the `Collector` protocol apply them to `self.state`, for a rollout worker.
    """

    state: CollectorState

    def __init__(
        self,
        env: CompiledEnvironment,
        agent: Agent,
        schedule: Schedule,
        num_envs: int,
        policy_shapes: PyTree,
    ):
        vector_env = JaxVectorEnv(env)

        @jax.jit
        def init_rollout(parameters: PyTree, key: NDArray) -> RolloutState:
            return vector_env.init_rollout(
                parameters, agent.init_carry(num_envs), wrap_key(key), num_envs
            )

        def collect_rollout(
            parameters: PyTree, policy: PyTree, rollout_state: RolloutState, key: KeyData
        ) -> tuple[RolloutState, Transition]:
            def act(rollout_state: RolloutState, key: PRNGKeyArray) -> Decision:
                state, time_step, carry = rollout_state
                search_kwargs: dict[str, SimulatorContext] = {}
                if agent.options.requirements.simulator_access == "in_act":
                    active_mask, simulator_step = (
                        jnp.ones(len(time_step.player), bool),
                        partial(step_jax_simulator, env, parameters),
                    )
                    search_kwargs["simulator_context"] = SimulatorContext(
                        state, time_step.player, active_mask, simulator_step
                    )
                return agent.act(
                    policy,
                    carry,
                    time_step.observation,
                    time_step.action_mask,
                    key,
                    explore=True,
                    **search_kwargs,
                )

            select_actions = (
                partial(map_shards, act) if agent.options.family == "self_play" else act
            )
            carry, rollout_steps = agent.init_carry(num_envs), schedule.rollout_steps
            return vector_env.collect_rollout(
                parameters, rollout_state, select_actions, carry, wrap_key(key), rollout_steps
            )

        self.parameters, self.spec, self.schedule = env.parameters, env.spec, schedule
        self.steps_per_iteration = num_envs * schedule.rollout_steps * schedule.steps_per_move
        self._init_rollout = compile_in_background(init_rollout, env.parameters, DUMMY_KEY)
        self._collect_rollout = jax.jit(collect_rollout)
        self._jitted_error_flags = jax.jit(self._compute_error_flags)
        self._jitted_collect_validated_trajectory = jax.jit(self.collect_validated_trajectory)
        rollout_shapes = jax.eval_shape(init_rollout, env.parameters, DUMMY_KEY)
        self.state_shapes = CollectorState(rollout_shapes, DUMMY_KEY)
        traced_rollout = self._collect_rollout.trace(
            env.parameters, policy_shapes, rollout_shapes, DUMMY_KEY
        )
        _, self.trajectory_spec = traced_rollout.out_info
        self.has_external_calls = calls_external_code(traced_rollout.jaxpr.jaxpr)
        """Whether a rollout leaves XLA, as with `jax.debug.print` or `jax.pure_callback`."""
        self.error_messages = list(jax.eval_shape(self._jitted_error_flags, self.trajectory_spec))

    def init_state(self, seed: int) -> CollectorState:
        rollout_state = self._init_rollout(self.parameters, derive_key(seed, Stream.RESETS))
        return CollectorState(rollout_state, jax.device_put(derive_key(seed, Stream.COLLECTION)))

    def to_arrays(self, state: CollectorState) -> pytree.Arrays:
        return pytree.flatten_to_arrays("collector", state.rollout)

    def from_arrays(self, seed: int, checkpoint: pytree.Arrays) -> CollectorState:
        rollout_state = pytree.unflatten_from_arrays(
            "collector", checkpoint, self.state_shapes.rollout
        )
        state = CollectorState(rollout_state, derive_key(seed, Stream.COLLECTION))
        return jax.device_put(state, may_alias=False)

    def collect_validated_trajectory(
        self,
        parameters: PyTree,
        policy: PyTree,
        state: CollectorState,
        iteration: Array | np.uint32,
    ) -> tuple[CollectorState, Transition, Bool[Array, " error_types"]]:
        """Returns the next state, the trajectory of `iteration`, and the flags for `make_error`."""
        rollout_state, trajectory = self._collect_rollout(
            parameters, policy, state.rollout, offset_key(state.key, iteration)
        )
        error_flags = jnp.stack(list(self._jitted_error_flags(trajectory).values()))
        return state._replace(rollout=rollout_state), trajectory, error_flags

    def make_error(self, error_flags: NDArray[np.bool_], step: int) -> RunError | None:
        """Returns the error for the first flag set in `error_flags`, or None if none is set."""
        if not error_flags.any():
            return None
        return RunError(f"{self.error_messages[error_flags.argmax()]} at step {step}")

    def start_collection(self, seed: int) -> None:
        self.state = self.init_state(seed)

    def collect_trajectory(self, policy: PyTree, counters: StepCounters) -> Transition:
        state, trajectory, error_flags = self._jitted_collect_validated_trajectory(
            self.parameters, policy, self.state, np.int64(counters.iterations).astype(np.uint32)
        )
        if error := self.make_error(
            np.asarray(error_flags), counters.steps + self.steps_per_iteration
        ):
            raise error
        self.state = state
        return jax.tree.map(np.asarray, trajectory)

    def _compute_error_flags(self, trajectory: Transition) -> dict[str, Bool[Array, ""]]:
        """Maps each error message to whether it applies to `trajectory`, root causes first."""
        spec, get_floats = self.spec, self.spec.observations.get_floats
        named_values: dict[str, PyTree] = {"observation": get_floats(trajectory.observation)}
        named_values |= flatten_actor_output(trajectory.action, trajectory.extras)
        named_values |= {
            "next observation": get_floats(trajectory.next_observation),
            "reward": trajectory.reward,
        }
        error_flags = {
            f"non-finite {name}": ~jnp.isfinite(x).all() for name, x in named_values.items()
        }
        if any(field.one_hot for field in spec.observations.fields):
            description = "observation, or one outside its discrete space,"
            error_flags = {
                name.replace("observation", description): flag for name, flag in error_flags.items()
            }
        if spec.actions.sizes:
            component_masks = jnp.split(
                trajectory.action_mask, np.cumsum(spec.actions.sizes)[:-1], axis=-1
            )
            has_legal_action = jnp.stack([mask.any(-1) for mask in component_masks])
            error_flags["the action mask allowed no action"] = ~has_legal_action.all()
        if spec.players > 1 and spec.alternating:
            is_same_player = (trajectory.player == trajectory.next_player) & ~(
                trajectory.terminated | trajectory.truncated
            )
            error_flags["turns must alternate, but a player moved twice in a row"] = (
                is_same_player.any()
            )
        # Unlike a `dict`, an `OrderedDict` keeps its order as an output of `jit`.
        return OrderedDict(error_flags)

    def get_state_dict(self) -> pytree.Arrays:
        return self.to_arrays(self.state)

    def load_state_dict(self, seed: int, checkpoint: pytree.Arrays) -> None:
        self.state = self.from_arrays(seed, checkpoint)
