"""The adapter for JaxMARL environments."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

from plywise.core.errors import UsageError
from plywise.core.multi_agent_codec import ABSENT, ACTING, TRUNCATED, add_error_context
from plywise.core.spec import Spec
from plywise.core.timestep import TimeStep
from plywise.envs.adapters.jax_common import decode_action, to_gymnasium_space
from plywise.envs.adapters.jax_dynamics import JaxDynamics
from plywise.envs.adapters.jaxmarl_storm import StormWrapper, is_storm

if TYPE_CHECKING:
    from jaxmarl.environments.multi_agent_env import MultiAgentEnv

# Importing jaxmarl resets `sys.stdout` and `sys.stderr`, and these contexts restore them.
with contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):
    import jaxmarl

make, registered_envs = jaxmarl.make, jaxmarl.registered_envs
TIME_LIMIT_ATTRIBUTES = ("max_steps", "num_steps", "num_inner_steps")


class JaxMarlState(NamedTuple):
    """The environment's state, the episode's step count, and a mask of the acting agents."""

    inner: PyTree
    steps: Array
    acting: Array


class JaxMarlEnvironment:
    parameters = ()

    def __init__(self, env: MultiAgentEnv, info_keys: Sequence[str]):
        if not type(env).step.__module__.startswith("jaxmarl.environments."):
            raise UsageError(
                f"{type(env).__name__} overrides step, but plywise calls only step_env; remove any "
                "JaxMARL wrapper, and move the change into step_env"
            )
        self.inner, self._info_keys, self._agents = env, info_keys, list(env.agents)
        self._max_steps = next(
            (int(getattr(env, name)) for name in TIME_LIMIT_ATTRIBUTES if hasattr(env, name)), None
        )
        self._max_steps = self._max_steps and self._max_steps * getattr(env, "num_outer_steps", 1)
        # Some JaxMARL environments end one step after their limit.
        self.time_limit = self._max_steps and self._max_steps + 1
        self._env = env = StormWrapper(env) if is_storm(env) else env
        self.spec = Spec(
            observation_space=spaces.Tuple(
                [to_gymnasium_space(env.observation_space(agent)) for agent in self._agents]
            ),
            action_space=spaces.Tuple(
                [to_gymnasium_space(env.action_space(agent)) for agent in self._agents]
            ),
            agents=tuple(map(str, self._agents)),
        )
        dynamics = JaxDynamics(type(self.inner).__name__, self.spec, (), self._reset, self._step)
        # An environment that violates JaxMARL's API is rejected while it is being created.
        dynamics.trace_functions()
        self.reset, self.step = dynamics.reset, dynamics.step

    def _reset(self, parameters: tuple[()], key: PRNGKeyArray) -> tuple[JaxMarlState, TimeStep]:
        observations, env_state = self._env.reset(key)
        agent_count = len(self._agents)
        status = jnp.full(agent_count, ACTING)
        return self._make_output(
            env_state, jnp.int32(0), observations, status, jnp.zeros(agent_count), {}
        )

    def _step(
        self, parameters: tuple[()], state: JaxMarlState, action: Array, key: PRNGKeyArray
    ) -> tuple[JaxMarlState, TimeStep]:
        actions = dict(zip(self._agents, decode_action(self.spec.actions, action), strict=True))
        observations, env_state, rewards, dones, info = self._env.step_env(
            key, state.inner, actions
        )
        agent_dones, agent_rewards = (
            jnp.stack([jnp.reshape(values[agent], ()) for agent in self._agents])
            for values in (dones, rewards)
        )
        # `dones` merges termination and truncation, so only the step count distinguishes them.
        is_episode_done, step_count = jnp.reshape(dones["__all__"], ()), state.steps + 1
        truncated = is_episode_done & (step_count >= (self._max_steps or np.inf)) & state.acting
        status = jnp.where(
            truncated, TRUNCATED, jnp.where(agent_dones | is_episode_done, ABSENT, ACTING)
        )
        return self._make_output(
            env_state, step_count, observations, status, agent_rewards.astype(jnp.float32), info
        )

    def _make_output(
        self,
        env_state: PyTree,
        step_count: Array,
        observations: Mapping[Any, PyTree],
        status: Array,
        agent_rewards: Array,
        info: Mapping[str, Array],
    ) -> tuple[JaxMarlState, TimeStep]:
        """Returns the state and the joint time step. The observations of absent agents are zero."""
        multi_agent_codec, vectors, observation_parts, masks = (
            self.spec.multi_agent_codec,
            [],
            [],
            [],
        )
        try:
            raw_masks = self._env.get_avail_actions(env_state)
        except NotImplementedError:
            raw_masks = None
        for agent, codec in zip(self._agents, multi_agent_codec.observations, strict=True):
            with add_error_context(agent):
                vectors.append(codec.as_vector(codec.encode_traced(jnp, observations[agent])))
        # At the time limit only a non-finite observation shows that an agent also terminated.
        is_finite = jnp.stack([jnp.isfinite(vector).all() for vector in vectors])
        status = jnp.where((status == TRUNCATED) & ~is_finite, ABSENT, status)
        for index, agent in enumerate(self._agents):
            all_legal_mask = multi_agent_codec.actions[index].all_legal_mask
            observation_parts.append(jnp.where(status[index] == ABSENT, 0, vectors[index]))
            mask = (
                all_legal_mask
                if raw_masks is None or not len(all_legal_mask)
                else raw_masks[agent].ravel().astype(bool)
            )
            masks.append(
                mask | ((status[index] != ACTING) & ~mask.any()) | (status[index] == ABSENT)
            )
        acting_mask, has_agents = status == ACTING, (status != ABSENT).any()
        info_values = [jnp.mean(jnp.float32(info.get(key, np.nan))) for key in self._info_keys]
        return JaxMarlState(env_state, step_count, acting_mask), TimeStep(
            observation=jnp.concatenate([*observation_parts, status.astype(jnp.float32)]),
            action_mask=jnp.concatenate(masks),
            player=jnp.int32(0),
            rewards=agent_rewards.sum()[None],
            terminated=~has_agents,
            truncated=has_agents & ~acting_mask.any(),
            info=jnp.stack(info_values) if info_values else None,
            shares=agent_rewards,
        )
