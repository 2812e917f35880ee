"""The return of a uniform random policy, as the baseline of a score."""

import statistics

import numpy as np

from plywise.envs.factory import EnvFactory
from plywise.envs.random_actions import sample_random_actions


def measure_random_return(env, episode_count):
    """Returns the mean return of actions that are uniform over the legal ones."""
    generator, returns = np.random.default_rng(0), np.zeros(episode_count)
    with EnvFactory(env, {}) as env_factory:
        vector_env, codec = env_factory.make_vector_env(episode_count), env_factory.spec.actions
        time_step, active_mask = (
            vector_env.reset(range(episode_count)),
            np.ones(episode_count, bool),
        )
        while active_mask.any():
            actions = sample_random_actions(codec, time_step.action_mask, generator)
            time_step = vector_env.step(actions, active_mask)
            returns += active_mask * time_step.rewards[:, 0]
            active_mask = active_mask & ~(time_step.terminated | time_step.truncated)
    return statistics.fmean(returns)
