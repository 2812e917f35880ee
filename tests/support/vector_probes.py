"""Vector environments whose true transitions can be computed from their observations.

An observation is (instance, episode index, step index). Even episodes terminate, and odd ones are
truncated. Exactly one of the three actions is legal.
"""

import functools

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

OBSERVATION_SPACE, ACTION_SPACE = spaces.Box(0, 1e6, (3,)), spaces.Discrete(3, start=5)


def get_episode_length(instance, episode):
    return 1 + (instance % 4) * (1 + episode % 3)


def get_legal_index(instance, step):
    return (instance + step) % 3


def get_reward(instance, step):
    return 1 + 10 * instance + step


class CountingEnv(gymnasium.Env):
    observation_space, action_space = OBSERVATION_SPACE, ACTION_SPACE

    def __init__(self, instance):
        self.instance, self.episode, self.step_index = instance, -1, 0

    def _observe(self):
        observation = np.array([self.instance, self.episode, self.step_index], np.float32)
        mask = np.arange(3) == get_legal_index(self.instance, self.step_index)
        return observation, {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        self.episode, self.step_index = self.episode + 1, 0
        return self._observe()

    def step(self, action):
        assert action - 5 == get_legal_index(self.instance, self.step_index)
        reward = get_reward(self.instance, self.step_index)
        self.step_index += 1
        is_done = self.step_index == get_episode_length(self.instance, self.episode)
        observation, info = self._observe()
        info |= {"cost": float(self.step_index)} if self.instance % 2 else {}
        is_even = self.episode % 2 == 0
        return observation, reward, is_done and is_even, is_done and not is_even, info


def make_counting_envs(mode, num_envs=4, vectoriser=SyncVectorEnv, **kwargs):
    env_fns = [functools.partial(CountingEnv, index) for index in range(num_envs)]
    return vectoriser(env_fns, autoreset_mode=mode, **kwargs)


class NativeCountingEnvs(VectorEnv):
    """Overwrites its observation array, and honours `reset_mask` only with the mode DISABLED."""

    single_observation_space, single_action_space = OBSERVATION_SPACE, ACTION_SPACE
    get_episode_length = staticmethod(get_episode_length)

    def __init__(self, mode, num_envs=4):
        self.mode, self.num_envs, self.metadata = mode, num_envs, {"autoreset_mode": mode}
        self.state = np.zeros((num_envs, 3), np.int64)
        self.state[:, 0], self.state[:, 1] = np.arange(num_envs), -1
        self.is_done = np.zeros(num_envs, bool)

    def _start_episodes(self, mask):
        self.state[mask, 1] += 1
        self.state[mask, 2], self.is_done = 0, self.is_done & ~mask

    def _make_info(self):
        legal_indices = get_legal_index(self.state[:, 0], self.state[:, 2])
        return {"action_mask": np.arange(3) == legal_indices[:, None]}

    def reset(self, *, seed=None, options=None):
        assert seed is None or type(seed) is int
        is_partial = options and self.mode is AutoresetMode.DISABLED
        self._start_episodes(options["reset_mask"] if is_partial else np.ones(self.num_envs, bool))
        return self.state, self._make_info()

    def step(self, actions):
        (instance, episode, step), is_reset_step = self.state.T, self.is_done
        assert self.mode is AutoresetMode.NEXT_STEP or not is_reset_step.any()
        assert (is_reset_step | (actions - 5 == get_legal_index(instance, step))).all()
        rewards = np.where(is_reset_step, 0, get_reward(instance, step))
        step += 1
        self._start_episodes(is_reset_step)
        is_done = self.is_done = step == self.get_episode_length(instance, episode)
        terminated, truncated = is_done & (episode % 2 == 0), is_done & (episode % 2 == 1)
        info = self._make_info() | {"cost": step.copy(), "_cost": instance % 2 == 1}
        if self.mode is AutoresetMode.SAME_STEP and is_done.any():
            final_entries = {"final_obs": self.state.copy(), "final_info": info}
            self._start_episodes(is_done)
            info = info | final_entries | self._make_info()
            info["cost"] = step.copy()
        return self.state, rewards, terminated, truncated, info
