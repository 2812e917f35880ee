"""A one-dimensional environment with known dynamics, for the model-based algorithms."""

import gymnasium
from gymnasium import spaces

MODEL_OPTIONS = {"members": 2, "model_hidden_sizes": (16,), "reward_hidden_sizes": (16, 16)}
MODEL_OPTIONS |= {"warmup_steps": 200, "model_every": 100, "log_every": 50, "replay_size": 1000}
MODEL_OPTIONS |= {"eval_episodes": 0, "discount": 0.8, "model_learning_rate": 0.01}


class CliffEnv(gymnasium.Env):
    """The reward increases with the next position. A position above 1 terminates the episode."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-0.5, 0.5, (1,))
    instance_count = total_steps = 0

    def __init__(self):
        CliffEnv.instance_count += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.uniform(-1, 1, 1), 0
        return self.position, {}

    def step(self, action):
        CliffEnv.total_steps += 1
        self.position, self.step_count = self.position + action, self.step_count + 1
        return (
            self.position,
            2 + self.position[0],
            bool(self.position[0] > 1),
            self.step_count == 5,
            {},
        )


TRUE_FUNCTIONS = {
    "transition_function": lambda observation, action, key: observation + action,
    "reward_function": lambda observation, action, next_observation: 2 + next_observation[0],
    "termination_function": lambda observation, action, next_observation: next_observation[0] > 1,
}
