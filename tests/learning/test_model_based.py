"""PETS, MBPO and ME-PPO on an environment with a known optimal policy."""

import pytest
from cliff_env import MODEL_OPTIONS, CliffEnv

import plywise

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("pets", {"horizon": 4}),
        ("mbpo", {"batch_size": 64, "rollouts": 10, "learning_rate": 3e-3, "target_rate": 0.05}),
        ("me-ppo", {"horizon": 4, "policy_every": 50}),
    ],
)
def test_agent_learns_to_approach_the_cliff_with_one_environment_instance(algorithm, options):
    CliffEnv.instance_count = CliffEnv.total_steps = 0
    run = plywise.train(algorithm, CliffEnv, steps=400, **MODEL_OPTIONS | options)
    assert (CliffEnv.instance_count, CliffEnv.total_steps) == (1, 400)
    assert run.policy.act([-0.8])[0] > 0.3
    run.policy.reset()
    assert 0.4 < 0.9 + run.policy.act([0.9])[0] < 1
    assert run.history[-1]["model/held_out_error"] < 0.2
    assert run.policy.model.predict([[0.9]], [[0.4]]).termination[0] > 0.5
