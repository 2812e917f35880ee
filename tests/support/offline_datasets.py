"""Small datasets with known answers, in the layout of the `data` option."""

import numpy as np
from gymnasium import spaces

from plywise.core.spec import Spec
from plywise.datasets.dataset import load_dataset

VECTOR_SPEC = Spec(
    observation_space=spaces.Box(-99, 99, (1,)), action_space=spaces.Box(-1, 1, (1,))
)
COLUMNS = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"


def make_dataset(rows):
    """Each of `rows` has one value per entry of `COLUMNS`."""
    return dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


def make_episodes(*episodes):
    """Returns transitions for (rewards, "terminated" | "truncated") pairs.

    Observations count upwards, and skip a value between episodes.
    """
    rows = []
    for episode_index, (rewards, end) in enumerate(episodes):
        for step_index, reward in enumerate(rewards):
            observation, is_last = float(len(rows) + episode_index), step_index == len(rewards) - 1
            flags = (is_last and end == name for name in ("terminated", "truncated"))
            rows.append(([observation], [len(rows) / 100], reward, [observation + 1], *flags))
    return load_dataset(make_dataset(rows), VECTOR_SPEC)


def record_chain(episode_count, time_limit, seed=0):
    """Logs a walk on 3 one-hot states, which starts in state 0 and pays the state's index.

    Action 1 moves up and action 0 down, within the chain. The logs take action 1 in 70% of steps.
    """
    generator, rows = np.random.default_rng(seed), []
    for _ in range(episode_count):
        state = 0
        for step_index in range(time_limit):
            action = int(generator.random() < 0.7)
            next_state = int(np.clip(state + 2 * action - 1, 0, 2))
            observation, next_observation = np.eye(3, dtype=np.float32)[[state, next_state]]
            is_truncated = step_index == time_limit - 1
            rows.append((observation, action, float(state), next_observation, False, is_truncated))
            state = next_state
    return make_dataset(rows)
