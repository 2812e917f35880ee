"""pi-IW on probe environments with known optimal values."""

import gymnasium
import numpy as np
import pytest
from probe_envs import SMALL_PI_IW, CounterEnv
from simulator_envs import CloneableLineWalkEnv

import plywise
from plywise.envs.factory import EnvFactory

pytestmark = pytest.mark.slow


def test_value_bootstraps_through_truncation_but_not_termination():
    options = {"discount": 0.5, "steps": 4000, "learning_rate": 0.03, "updates_per_step": 0.25}

    def make_env(end_type):
        env = CounterEnv(length=1, end_type=end_type, reward=1000)
        return gymnasium.wrappers.TransformObservation(env, np.zeros_like, None)

    for end_type, expected in (("truncated", 2000), ("terminated", 1000)):
        run = plywise.train(
            "pi-iw", make_env, env_kwargs={"end_type": end_type}, **SMALL_PI_IW | options
        )
        value = plywise.load(run, "latest").activations([0.0])["value"]
        assert value == pytest.approx(expected, rel=0.1)


class StepCountingEnv(CloneableLineWalkEnv):
    call_count = 0

    def step(self, action):
        StepCountingEnv.call_count += 1
        return super().step(action)


def test_steps_count_simulator_calls_and_the_policy_learns_without_planning():
    def make_env():
        return gymnasium.wrappers.TimeLimit(StepCountingEnv(), 12)

    options = SMALL_PI_IW | {
        "steps": 4000,
        "learning_rate": 0.01,
        "eval_episodes": 0,
        "discount": 0.8,
    }
    with EnvFactory(make_env, {}) as envs:
        envs.make_simulator(1)
    probe_call_count, StepCountingEnv.call_count = StepCountingEnv.call_count, 0
    run = plywise.train("pi-iw", make_env, **options)
    steps = run.summary["steps"]
    assert StepCountingEnv.call_count - probe_call_count == steps < 4000 + 2 * 9
    assert run.summary["updates"] == (steps - 50) // 20
    assert plywise.evaluate(run.policy, make_env, episodes=1).lengths == [4]
