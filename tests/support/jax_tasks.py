"""One scalar task, adapted to the API of each supported JAX environment library."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pgx
import pytest
from gymnasium import spaces

import plywise

TIME_LIMIT = 6
PPO = {"hidden_sizes": [4], "num_envs": 2, "rollout_steps": 4, "batch_size": 8, "epochs": 1}
RUN = {"eval_every": 0, "eval_episodes": 2, "log_every": 8}


class Task(NamedTuple):
    """A scalar observation and reward. Each `make_*` function adapts it to one library's API."""

    reset: Any
    """Maps a key to a state."""
    step: Any
    """Maps a state and a key to the next state and its observation, which is also the reward."""
    is_terminal: Any = lambda state: False


def make_jax_env(task):
    class Env(plywise.JaxEnv):
        observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)
        time_limit = TIME_LIMIT

        def reset(self, key):
            return task.reset(key), jnp.zeros(1)

        def step(self, state, action, key):
            state, value = task.step(state, key)
            return state, jnp.float32([value]), jnp.nan_to_num(value), task.is_terminal(state)

    return Env()


def make_gymnax_env(task):
    environment = pytest.importorskip("gymnax.environments.environment")

    class State(NamedTuple):
        time: int
        inner: Any

    class Env(environment.Environment):
        default_params = environment.EnvParams(max_steps_in_episode=TIME_LIMIT)

        def reset_env(self, key, params):
            return jnp.zeros(1), State(0, task.reset(key))

        def step_env(self, key, state, action, params):
            task_state, value = task.step(state.inner, key)
            state, reward = State(state.time + 1, task_state), jnp.nan_to_num(value)
            return jnp.float32([value]), state, reward, task.is_terminal(task_state), {}

        def observation_space(self, params):
            return spaces.Box(0, 99, (1,))

        def action_space(self, params):
            return spaces.Discrete(2)

    return Env()


def make_jaxmarl_env(task):
    pytest.importorskip("jaxmarl")
    from jaxmarl.environments import MultiAgentEnv

    class Env(MultiAgentEnv):
        max_steps = TIME_LIMIT

        def __init__(self):
            super().__init__(1)
            self.observation_spaces = {"agent_0": spaces.Box(0, 99, (1,))}
            self.action_spaces = {"agent_0": spaces.Discrete(2)}

        def reset(self, key):
            return {"agent_0": jnp.zeros(1)}, (0, task.reset(key))

        def step_env(self, key, state, actions):
            task_state, value = task.step(state[1], key)
            done = (state[0] + 1 == TIME_LIMIT) | task.is_terminal(task_state)
            observations, dones = {"agent_0": jnp.float32([value])}, {"agent_0": done}
            rewards = {"agent_0": jnp.nan_to_num(value)}
            return observations, (state[0] + 1, task_state), rewards, dones | {"__all__": done}, {}

    return Env()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PgxState:
    inner: Any
    current_player: Any
    observation: Any
    rewards: Any
    terminated: Any
    truncated: Any
    legal_action_mask: Any
    _step_count: Any

    replace = dataclasses.replace


def make_pgx_env(task):
    class Env(pgx.Env):
        id, version, num_players = "task", "v0", 1

        def _init(self, key):
            zeros, false_flag = jnp.zeros(1), jnp.bool_(False)
            fields = (
                jnp.int32(0),
                zeros,
                zeros,
                false_flag,
                false_flag,
                jnp.ones(2, bool),
                jnp.int32(0),
            )
            return PgxState(task.reset(key), *fields)

        def _step(self, state, action, key):
            task_state, value = task.step(state.inner, key)
            return state.replace(
                inner=task_state,
                observation=jnp.float32([value]),
                rewards=jnp.nan_to_num(jnp.float32([value])),
                terminated=jnp.bool_(task.is_terminal(task_state)),
                truncated=state._step_count == TIME_LIMIT,
            )

        def _observe(self, state, player_id):
            return state.observation

    return Env()
