"""The `VectorEnv` of a JAX environment, and its pure rollout with auto-reset."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpy.typing import NDArray

from plywise.core.agent import Decision
from plywise.core.environment import CompiledEnvironment
from plywise.core.prng import offset_key, split_key, wrap_key
from plywise.core.pytree import PackedLayout, select_tree
from plywise.core.timestep import TimeStep, Transition
from plywise.envs.jax_auto_reset import choose_reset_strategy


class RolloutState(NamedTuple):
    state: PyTree
    time_step: TimeStep
    carry: PyTree
    """The agent's carry in a rollout, or each instance's PRNG key when stepped from Python."""


def _drop_outcome(time_step: TimeStep) -> TimeStep:
    """Keeps only the fields that the next step reads, as each array in a carry costs a kernel."""
    return TimeStep(
        time_step.observation, time_step.action_mask, time_step.player, None, None, None
    )


class JaxVectorEnv:
    """Vectorises `env` with `vmap`.

    `reset` and `step` update this object's state from Python. `init_rollout`, `collect_rollout`
    and `step_active_instances` are pure, and are traced into the training and evaluation loops.
    """

    state: RolloutState

    def __init__(self, env: CompiledEnvironment):
        self._env, self.parameters, self.spec = env, env.parameters, env.spec
        self._reset_batch = jax.vmap(env.reset, (None, 0))
        self._step_batch = jax.vmap(env.step, (None, 0, 0, 0))
        self._jitted_reset = jax.jit(self._reset_from_seeds)
        self._jitted_step = jax.jit(self.step_active_instances)
        self._jitted_select = jax.jit(select_tree)

    def _reset_from_seeds(self, parameters: PyTree, seeds: Array) -> RolloutState:
        keys = jax.vmap(split_key)(wrap_key(jnp.stack([seeds, seeds], axis=1)))
        state, time_step = self._reset_batch(parameters, keys[:, 1])
        return RolloutState(state, time_step, keys[:, 0])

    def step_active_instances(
        self, parameters: PyTree, previous_state: RolloutState, actions: Array, active_mask: Array
    ) -> RolloutState:
        keys = jax.vmap(split_key)(previous_state.carry)
        state, time_step = self._step_batch(parameters, previous_state.state, actions, keys[:, 1])
        observation = self.spec.observations.replace_unusable_terminals(
            time_step.observation, previous_state.time_step.observation, time_step.terminated
        )
        next_state = RolloutState(state, time_step._replace(observation=observation), keys[:, 0])
        return select_tree(active_mask, next_state, previous_state)

    def _get_time_step(self) -> TimeStep:
        return jax.tree.map(np.asarray, self.state.time_step)

    def reset(self, seeds: Sequence[int], indices: Sequence[int] | None = None) -> TimeStep:
        if indices is None:
            self.state = self._jitted_reset(self.parameters, np.array(seeds, np.uint32))
        else:
            all_seeds = np.full(len(self.state.carry), -1)
            all_seeds[list(indices)] = seeds
            new_state = self._jitted_reset(self.parameters, all_seeds.astype(np.uint32))
            self.state = self._jitted_select(all_seeds >= 0, new_state, self.state)
        return self._get_time_step()

    def step(
        self,
        actions: NDArray,
        active_mask: NDArray[np.bool_] | None = None,
        raw_actions: Sequence[object] | None = None,
    ) -> TimeStep:
        active_mask = np.ones(len(actions), bool) if active_mask is None else active_mask
        self.state = self._jitted_step(self.parameters, self.state, actions, active_mask)
        return self._get_time_step()

    def get_states(self) -> PyTree:
        return self.state.state

    def get_raw_observation(self) -> object:
        codec = self.spec.multi_agent_codec if self.spec.agents else self.spec.observations
        return codec.decode_row(np.asarray(self.state.time_step.observation)[0])

    def init_rollout(
        self, parameters: PyTree, carry: PyTree, key: PRNGKeyArray, num_envs: int
    ) -> RolloutState:
        state, time_step = self._reset_batch(parameters, split_key(key, num_envs))
        return RolloutState(state, time_step, carry)

    def collect_rollout(
        self,
        parameters: PyTree,
        rollout_state: RolloutState,
        act: Callable[[RolloutState, PRNGKeyArray], Decision],
        initial_carry: PyTree,
        key: PRNGKeyArray,
        step_count: int,
    ) -> tuple[RolloutState, Transition]:
        """Runs `act` for `step_count` steps, and returns the state and a trajectory.

        The trajectory has the leading axes [time, envs]. An instance whose episode ends is reset,
        and its carry is set to `initial_carry`.
        """
        num_envs = len(rollout_state.time_step.player)
        reset_finished = choose_reset_strategy(self._env, num_envs)
        # Offsets from these keys cost one addition per step, and nothing if a key is unused.
        act_key, step_key, reset_key = jax.random.key_data(split_key(key, 3))

        def reset_batch(keys: Array) -> tuple[PyTree, TimeStep]:
            state, time_step = self._reset_batch(parameters, wrap_key(keys))
            return state, _drop_outcome(time_step)

        def step_envs(
            loop_carry: tuple[Array, RolloutState], _: None
        ) -> tuple[tuple[Array, RolloutState], PyTree]:
            step_index, rollout_state = loop_carry
            time_step = rollout_state.time_step
            key_offsets = step_index * num_envs + jnp.arange(num_envs, dtype=jnp.uint32)
            action, carry, extras = act(rollout_state, wrap_key(offset_key(act_key, step_index)))
            env_state, next_time_step = self._step_batch(
                parameters, rollout_state.state, action, wrap_key(offset_key(step_key, key_offsets))
            )
            done_mask = next_time_step.terminated | next_time_step.truncated
            env_state, reset_time_step = reset_finished(
                reset_batch,
                offset_key(reset_key, key_offsets),
                done_mask,
                (env_state, _drop_outcome(next_time_step)),
            )
            rollout_state = RolloutState(
                env_state, reset_time_step, select_tree(done_mask, initial_carry, carry)
            )
            # Each scan output costs one kernel per step, so all but the observations are packed.
            transition: Transition = Transition.from_time_steps(
                time_step, action, extras, next_time_step
            )
            other_fields = transition._replace(observation=None, next_observation=None)
            layout = PackedLayout(other_fields, batch_ndim=1)
            return (step_index + 1, rollout_state), (
                transition.observation,
                transition.next_observation,
                layout.pack_tree(other_fields),
                layout,
            )

        first_time_step = rollout_state.time_step
        loop_carry = jnp.uint32(0), rollout_state._replace(time_step=_drop_outcome(first_time_step))
        (_, rollout_state), (observation, next_observation, packed_fields, layout) = jax.lax.scan(
            step_envs, loop_carry, length=step_count
        )
        time_step = first_time_step._replace(
            observation=rollout_state.time_step.observation,
            action_mask=rollout_state.time_step.action_mask,
            player=rollout_state.time_step.player,
        )
        rollout_state = rollout_state._replace(time_step=time_step)
        other_fields = layout.unpack_tree(packed_fields)
        next_observation = self.spec.observations.replace_unusable_terminals(
            next_observation, observation, other_fields.terminated
        )
        return rollout_state, other_fields._replace(
            observation=observation, next_observation=next_observation
        )
