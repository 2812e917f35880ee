"""A goal-conditioned reaching task with a sparse reward. It needs only Gymnasium and NumPy."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

LINK_LENGTH, MAX_JOINT_STEP, EPISODE_STEPS = 0.5, 0.2, 50
START_ANGLE_BOUNDS = (-1.5, 0.5), (1.5, 2.5)


def compute_fingertip(joint_angles):
    link_angles = np.cumsum(joint_angles)
    return LINK_LENGTH * np.float32([np.cos(link_angles).sum(), np.sin(link_angles).sum()])


class GoalReachEnv(gymnasium.Env):
    """A planar two-link arm, whose actions are joint velocities.

    The reward is 0 while the fingertip is within `tolerance` of the goal, and otherwise -1.
    """

    def __init__(self, tolerance=0.05):
        self._tolerance, self.action_space = tolerance, Box(-1, 1, (2,))
        sizes = {"observation": 4, "achieved_goal": 2, "desired_goal": 2}
        self.observation_space = Dict({key: Box(-1, 1, (size,)) for key, size in sizes.items()})

    def compute_reward(self, achieved_goal, desired_goal, info):
        distance = np.linalg.norm(achieved_goal - desired_goal, axis=-1)
        return np.where(distance > self._tolerance, -1.0, 0.0)

    def _make_observation(self):
        return {
            "observation": np.float32([*np.cos(self._angles), *np.sin(self._angles)]),
            "achieved_goal": compute_fingertip(self._angles),
            "desired_goal": self._goal.copy(),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._angles, goal_angles = self.np_random.uniform(*START_ANGLE_BOUNDS, (2, 2))
        self._goal, self._step_count = compute_fingertip(goal_angles), 0
        return self._make_observation(), {}

    def step(self, action):
        self._angles = self._angles + MAX_JOINT_STEP * np.clip(action, -1, 1)
        self._step_count += 1
        observation = self._make_observation()
        reward = float(self.compute_reward(observation["achieved_goal"], self._goal, {}))
        truncated = self._step_count >= EPISODE_STEPS
        return observation, reward, False, truncated, {"is_success": reward == 0}
