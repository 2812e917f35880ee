"""Goal-conditioned probe environments: bit flipping, on the host and in JAX."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import plywise

SMALL_HER = {
    "hidden_sizes": (8,),
    "batch_size": 8,
    "replay_size": 60,
    "warmup_steps": 8,
    "rollout_steps": 8,
    "updates_per_step": 1.0,
    "num_envs": 2,
    "steps": 40,
    "log_every": 20,
    "eval_episodes": 0,
}


def make_goal_space(goal_space):
    return spaces.Dict(achieved_goal=goal_space, desired_goal=goal_space)


class BitFlipRules:
    """Each action flips one bit. The reward is -1 until all bits equal the goal's."""

    def __init__(self, bit_count=3):
        self.bit_count = self.time_limit = bit_count
        self.observation_space = make_goal_space(spaces.MultiBinary(bit_count))
        self.action_space = spaces.Discrete(bit_count)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def flip_bit(self, observation, action):
        """Returns the next observation, the reward and the termination flag."""
        bits = observation["achieved_goal"] ^ (np.arange(self.bit_count) == action)
        is_success = (bits == observation["desired_goal"]).all()
        return observation | {"achieved_goal": bits}, is_success - 1.0, is_success


class BitFlipEnv(BitFlipRules, gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        bits, goal = self.np_random.integers(0, 2, (2, self.bit_count), np.int8)
        self._observation, self._step_count = {"achieved_goal": bits, "desired_goal": goal}, 0
        return self._observation, {}

    def step(self, action):
        self._observation, reward, is_success = self.flip_bit(self._observation, action)
        self._step_count += 1
        truncated = self._step_count >= self.time_limit
        return self._observation, reward, is_success, truncated, {"is_success": is_success}


class JaxBitFlipEnv(BitFlipRules, plywise.JaxEnv):
    def reset(self, key):
        bits, goal = jax.random.bernoulli(key, shape=(2, self.bit_count)).astype(jnp.int8)
        return ({"achieved_goal": bits, "desired_goal": goal},) * 2

    def step(self, state, action, key):
        state, reward, is_success = self.flip_bit(state, action)
        return state, state, reward, is_success, {"is_success": is_success}


def record_bit_flips(episode_count):
    """Returns a dataset of `BitFlipEnv` episodes, each of which flips the first wrong bit."""
    env, steps = BitFlipEnv(), []
    for seed in range(episode_count):
        observation, is_done = env.reset(seed=seed)[0], False
        while not is_done:
            action = (observation["achieved_goal"] != observation["desired_goal"]).argmax()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            steps.append(
                {"actions": action, "rewards": reward}
                | {"terminations": terminated, "truncations": truncated}
                | {f"observations/{key}": x for key, x in observation.items()}
                | {f"next_observations/{key}": x for key, x in next_observation.items()}
            )
            observation, is_done = next_observation, terminated or truncated
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}
