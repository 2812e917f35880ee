"""CartPole and Pendulum with the velocities removed, which only a recurrent policy can infer."""

import gymnasium
from gymnasium.wrappers import TransformObservation


def _make_partially_observed(name, indices):
    env = gymnasium.make(name, disable_env_checker=True)
    low, high = env.observation_space.low[indices], env.observation_space.high[indices]
    return TransformObservation(
        env, lambda observation: observation[indices], gymnasium.spaces.Box(low, high)
    )


def make_cartpole():
    return _make_partially_observed("CartPole-v1", [0, 2])


def make_pendulum():
    return _make_partially_observed("Pendulum-v1", [0, 1])
