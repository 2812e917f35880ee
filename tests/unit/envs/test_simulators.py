"""Stepping environments from restored states, and rejecting those that cannot be restored."""

import random
import threading

import gymnasium
import jax
import numpy as np
import pytest
from simulator_envs import CloneableLineWalkEnv, LineWalkEnv

import plywise
from plywise.envs.factory import EnvFactory


class UncopyableEnv(LineWalkEnv):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class NoOpRestoreEnv(CloneableLineWalkEnv):
    def restore_state(self, state):
        pass


class StochasticTransitionEnv(LineWalkEnv):
    def step(self, action):
        return super().step(action * (self.np_random.random() < 0.7))


class PrivateRngEnv(LineWalkEnv):
    def __init__(self):
        super().__init__()
        self.game = {"generator": random.Random(0)}

    def step(self, action):
        return super().step(action * (self.game["generator"].random() < 0.7))


class StochasticRewardEnv(LineWalkEnv):
    def step(self, action):
        return self.position, self.np_random.choice([-1.0, -2.0]), False, False, {}


class LateStochasticEnv(LineWalkEnv):
    """Stochastic only beyond position 15, which a random rollout from the start does not reach."""

    def step(self, action):
        self.position += action
        noise = self.np_random.random() if self.position[0] > 15 else 0
        return self.position, float(action + noise), False, False, {}


@pytest.mark.parametrize("env_class", [LineWalkEnv, CloneableLineWalkEnv])
def test_state_can_be_stepped_repeatedly_and_includes_wrapper_state(env_class):
    with EnvFactory(lambda: gymnasium.wrappers.TimeLimit(env_class(), 3), {}) as envs:
        simulator = envs.make_simulator(2)
        state, _ = simulator.start_episode(0)
        for step_count in range(1, 4):
            (_, left_time_step), (state, right_time_step) = simulator.simulate_steps(
                [state] * 2, [0, 2]
            )
            assert (left_time_step.observation, right_time_step.observation) == (
                step_count - 2,
                step_count,
            )
            assert left_time_step.truncated == right_time_step.truncated == (step_count == 3)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (UncopyableEnv, "cannot be restored: stepping a copy of it raised TypeError"),
        (NoOpRestoreEnv, "different results"),
        (StochasticTransitionEnv, "different results"),
        (PrivateRngEnv, "different results"),
        (StochasticRewardEnv, "different results"),
        ("FrozenLake-v1", "different results"),
        ("pgx/2048", "different results"),
        ("Pendulum-v1", "Discrete actions"),
        ("pgx/tic_tac_toe", "one player"),
    ],
)
@pytest.mark.slow
def test_unsupported_environment_is_rejected_with_the_reason(env, reason, tmp_path):
    with pytest.raises(plywise.UsageError, match=reason):
        plywise.train("pi-iw", env, out="run")
    assert not (tmp_path / "run").exists()


def test_environment_whose_copy_loses_physics_state_is_rejected():
    pytest.importorskip("Box2D")
    with pytest.raises(plywise.UsageError, match="cannot be restored"):
        plywise.train("pi-iw", "LunarLander-v3")


@pytest.mark.slow
def test_stochasticity_detected_during_training_stops_the_run():
    with pytest.raises(plywise.UsageError, match="different results"):
        plywise.train(
            "pi-iw", LateStochasticEnv, features="basic", num_envs=1, eval_episodes=0, out="a"
        )
    assert plywise.Run("a").summary["steps"] > 0


def test_jax_state_survives_serialisation():
    gymnax = pytest.importorskip("gymnax")
    with EnvFactory("gymnax/Catch-bsuite", {}) as envs:
        simulator = envs.make_simulator(4)
        state, time_step = simulator.start_episode(3)
        ball_column = time_step.observation.reshape(10, 5)[0].argmax()
        for row in range(1, 10):
            outputs = simulator.simulate_steps([state] * 3, [0, 1, 2])
            state, time_step = outputs[1]
            assert time_step.observation.reshape(10, 5)[row, ball_column] == 1
            assert time_step.terminated == (row == 9)
    assert gymnax and time_step.rewards == (1 if ball_column == 2 else -1,)


def test_restorable_atari_matches_the_vector_environment():
    pytest.importorskip("ale_py")
    env_kwargs = {"noop_max": 0, "use_fire_reset": False, "frameskip": 15}
    with (
        EnvFactory("ALE/Breakout-v5", env_kwargs, restorable=True) as restorable_envs,
        EnvFactory(
            "ALE/Breakout-v5", env_kwargs | {"repeat_action_probability": 0}
        ) as reference_envs,
    ):
        simulator, total_reward = restorable_envs.make_simulator(1), 0
        state, _ = simulator.start_episode(0)
        reference_envs.first_env.reset([0])
        for action in np.random.default_rng(0).integers(4, size=40).tolist():
            simulator.simulate_steps([state], [3 - action])
            ((state, time_step),) = simulator.simulate_steps([state], [action])
            expected = reference_envs.first_env.step(np.array([action]))
            assert np.abs(time_step.observation.astype(int) - expected.observation).max() <= 1
            assert (time_step.rewards, time_step.terminated) == (
                tuple(expected.rewards[0]),
                expected.terminated[0],
            )
            total_reward += time_step.rewards[0]
            if time_step.terminated:
                break
    assert total_reward > 0


def test_atari_rules_are_reported_for_a_module_qualified_id():
    pytest.importorskip("ale_py")
    with EnvFactory(name := "ale_py:ALE/Pong-v5", {"frameskip": 5}, restorable=True) as envs:
        assert envs.atari_descriptions == {
            name: "a game without sticky actions, at 5 frames a step"
        }


@pytest.mark.slow
def test_planner_disables_sticky_actions_and_reports_it(capsys):
    pytest.importorskip("ale_py")
    options = {"steps": 30, "simulations": 5, "num_envs": 2, "replay_size": 20, "warmup_steps": 10}
    run = plywise.train("pi-hiw", "ALE/Pong-v5", **options, eval_episodes=0, progress=True)
    assert "without sticky actions, at 15 frames a step" in capsys.readouterr().err
    assert plywise.evaluate(run.policy, "ALE/Pong-v5", episodes=1).lengths[0] < 400
    with pytest.raises(plywise.UsageError, match="sticky"):
        plywise.train("pi-iw", "ALE/Pong-v5", env_kwargs={"repeat_action_probability": 0.25})


@pytest.mark.slow
def test_simulator_accepts_a_pgx_state_with_python_scalars():
    with jax.numpy_rank_promotion("allow"), EnvFactory("pgx/othello", {}) as envs:
        assert envs.make_simulator(1).start_episode(0)[1].action_mask.sum() == 4
