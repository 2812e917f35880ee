"""Wraps a learned model as a JAX environment, in which any algorithm can train."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from plywise.agents.model_based.action_masks import make_observation_inputs
from plywise.agents.model_based.dynamics_model import ModelState, WorldModel
from plywise.core.prng import split_key
from plywise.core.timestep import TimeStep


class ModelEnvState(NamedTuple):
    observation: Array
    age: Array
    """The number of steps taken in this episode."""
    member: Array
    """The index of the ensemble member that this episode uses, under TS-infinity propagation."""


class ModelEnvironment:
    def __init__(self, model: WorldModel, state: ModelState, horizon: int):
        self._model, self.spec, self.parameters, self.time_limit = model, model.spec, state, horizon

    def _make_time_step(self, observation: Array, action_mask: Array, *outcome: Array) -> TimeStep:
        reward, terminated, truncated = outcome
        return TimeStep(observation, action_mask, jnp.int32(0), reward[None], terminated, truncated)

    def reset(self, parameters: ModelState, key: PRNGKeyArray) -> tuple[ModelEnvState, TimeStep]:
        start_key, member_key, mask_key = split_key(key, 3)
        observation, is_done = (
            self._model.sample_initial_observation(parameters, start_key),
            jnp.bool_(False),
        )
        member_index = jax.random.randint(member_key, (), 0, self._model.group_count)
        env_state = ModelEnvState(observation, jnp.int32(0), member_index)
        inputs = make_observation_inputs(self.spec.actions, observation[None])
        action_mask = self._model.sample_masks(parameters, inputs, mask_key)[0]
        return env_state, self._make_time_step(
            observation, action_mask, jnp.float32(0), is_done, is_done
        )

    def step(
        self, parameters: ModelState, state: ModelEnvState, action: Array, key: PRNGKeyArray
    ) -> tuple[ModelEnvState, TimeStep]:
        group_inputs = (
            jnp.stack([x] * self._model.group_count) for x in (state.observation, action)
        )
        prediction = self._model.step(parameters, *group_inputs, key, state.member)  # type: ignore[call-arg]
        observation, reward, diverged, _, terminated, action_mask = (x[0] for x in prediction)
        truncated = (diverged | (state.age + 1 >= self.time_limit)) & ~terminated
        next_state = ModelEnvState(observation, state.age + 1, state.member)
        return next_state, self._make_time_step(
            observation, action_mask, reward, terminated, truncated
        )
