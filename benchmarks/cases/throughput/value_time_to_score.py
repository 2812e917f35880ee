"""Process time, excluding evaluation, until DQN and PQN reach a target score with no preset."""

from benchmarks.cases.throughput.time_to_score import format_tasks, measure_tasks

TIMEOUT_FACTOR = 3.2
"""A peer's timeout, as a multiple of plywise's time with a cold cache."""

# `settings` are the hyperparameters of RL Baselines3 Zoo. Neither peer implements PQN.
ZOO_JOB = {"algorithm": "dqn", "num_envs": 1, "threads": 2}
ZOO_SETTINGS = {"batch_size": 128, "policy_kwargs": {"net_arch": [256, 256]}}
TASKS = {
    "MountainCar-v0": ZOO_JOB
    | {
        "until": -110,
        "steps": 120_000,
        "settings": ZOO_SETTINGS
        | {"learning_rate": 4e-3, "buffer_size": 10_000, "learning_starts": 1000, "gamma": 0.98}
        | {"target_update_interval": 600, "train_freq": 16, "gradient_steps": 8}
        | {"exploration_fraction": 0.2, "exploration_final_eps": 0.07},
    },
    "LunarLander-v3": ZOO_JOB
    | {
        "until": 200,
        "steps": 100_000,
        "settings": ZOO_SETTINGS
        | {"learning_rate": 6.3e-4, "buffer_size": 50_000, "learning_starts": 0, "gamma": 0.99}
        | {"target_update_interval": 250, "train_freq": 4, "gradient_steps": -1}
        | {"exploration_fraction": 0.12, "exploration_final_eps": 0.1},
    },
    "CartPole-v1": {"algorithm": "pqn", "until": 475},
    "gymnax/Breakout-MinAtar": {
        "algorithm": "pqn",
        "until": 40,
        "flags": ["--steps", 10_000_000],
        "caches": ["cold"],
    },
}


def measure_case(quick):
    return measure_tasks(TASKS, quick, TIMEOUT_FACTOR)


def format_result(result):
    return format_tasks(TASKS, result)
