"""DQN and PQN on probe environments with known Q-values."""

import itertools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import EpisodeEndEnv, RecallEnv

import plywise
from plywise.core.pytree import unflatten_from_arrays

pytestmark = pytest.mark.slow

COMMON_OPTIONS = {
    "eval_episodes": 0,
    "hidden_sizes": (32,),
    "learning_rate": 5e-3,
    "learning_rate_half_life": 400,
    "discount": 0.9,
}
DQN_OPTIONS = COMMON_OPTIONS | {
    "steps": 3200,
    "warmup_steps": 200,
    "batch_size": 64,
    "updates_per_step": 0.5,
    "replay_size": 4000,
    "target_rate": 0.2,
}
PQN_OPTIONS = COMMON_OPTIONS | {
    "steps": 16_000,
    "num_envs": 8,
    "rollout_steps": 16,
    "batch_size": 32,
    "epsilon_steps": 8000,
}
RAINBOW_OPTIONS = {"distributional": True, "noisy": True, "prioritised": True, "double_q": True}


def compute_q_values(run, observations):
    """Returns the Q-values, [observations, actions], in the environment's reward units."""
    agent, weights = run.policy.agent, run.policy.weights
    checkpoint, _ = run._run_directory.load_latest_checkpoint()

    @jax.jit
    def decode_q_values():
        scaler_state = unflatten_from_arrays(
            "agent/learner/scaler", checkpoint, agent.scaler.init()
        )
        transform = agent.scaler.get_transform(scaler_state)
        network = agent.q_policy.layout.unflatten_parameters(weights.network)
        outputs = network(network.encoder.step(weights.statistics, observations, None))
        return transform.value_offset + transform.scale * agent.value_head.decode_value(outputs).T

    return np.asarray(decode_q_values())


@pytest.mark.parametrize(
    ("algorithm", "reward", "options"),
    [
        ("dqn", 1e-5, DQN_OPTIONS | {"munchausen": False}),
        ("pqn", 1e5, PQN_OPTIONS | {"final_epsilon": 0.5}),
    ],
    ids=["dqn", "pqn"],
)
def test_q_values_are_learned_for_each_episode_end_and_reward_scale(algorithm, reward, options):
    env_kwargs = {"discrete": True, "reward": reward}
    run = plywise.train(algorithm, EpisodeEndEnv, env_kwargs=env_kwargs, **options)
    q_values = compute_q_values(run, np.eye(3, dtype=np.float32)) / reward
    np.testing.assert_allclose(q_values[0], 10, atol=0.6)
    np.testing.assert_allclose(q_values[1:], [[1, 1, 1], [0, 0.5, 1]], atol=0.2)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("dqn", DQN_OPTIONS | RAINBOW_OPTIONS | {"burn_in": 3, "sequence_length": 2, "atoms": 11}),
        ("pqn", PQN_OPTIONS | {"sequence_length": 8}),
    ],
    ids=["dqn", "pqn"],
)
def test_recurrent_state_retains_a_cue(algorithm, options):
    kwargs = {"env_kwargs": {"discrete": True}}
    run = plywise.train(algorithm, RecallEnv, recurrent=True, memory_size=8, **kwargs | options)
    assert min(plywise.evaluate(run.policy, RecallEnv, **kwargs).returns) == 1
    if options.get("noisy"):
        plywise.export(run.path, "policy.onnx", deterministic=False)


class SignEnv(gymnasium.Env):
    """Rewards 10,000, plus 1 for the action that equals the sign of the observation.

    `outliers` maps indices of steps, counted over all instances, to a reward and an observation.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, step_counter, outliers):
        self.step_counter, self.outliers = step_counter, outliers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.step_count = self.np_random.uniform(-0.5, 0.5), 0
        return np.float32([self.target]), {}

    def step(self, action):
        reward = 1e4 + (action == np.sign(self.target))
        self.target, self.step_count = self.np_random.uniform(-0.5, 0.5), self.step_count + 1
        reward, observation = self.outliers.get(next(self.step_counter), (reward, self.target))
        return np.float32([observation]), reward, False, self.step_count == 10, {}


def test_outliers_and_a_reward_offset_do_not_stop_learning():
    counter, outliers = itertools.count(), {0: (1e30, 1e6), 700: (-1e6, -1e30)}
    policy = plywise.train("dqn", lambda: SignEnv(counter, outliers), **DQN_OPTIONS).policy
    assert [policy.act(np.float32([x])) for x in (-0.4, -0.1, 0.1, 0.4)] == [-1, -1, 1, 1]
