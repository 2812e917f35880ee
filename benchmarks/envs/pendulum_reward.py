"""The reward function for timing PETS. peers/mbrl_speed.py uses the same formula."""


def compute_reward(observation, action, next_observation):
    return next_observation[0] - 0.1 * next_observation[2] ** 2
