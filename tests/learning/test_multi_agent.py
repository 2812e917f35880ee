"""Multi-agent algorithms on probe environments with known solutions."""

import numpy as np
import pytest
from multi_agent_options import SMALL_OPTIONS

import plywise
from plywise.envs.factory import EnvFactory

pytestmark = pytest.mark.slow


multi_agent_envs = pytest.importorskip("multi_agent_envs", exc_type=ImportError)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (
            "maddpg",
            {"teams": {"teller": "masac", "pointer": {"algorithm": "matd3", "smoothing": "own"}}},
        ),
        ("masac", {"value_network": True, "gumbel": "soft"}),
        ("mad3pg", {"prioritised": True, "collect_with_targets": True}),
    ],
)
def test_agents_with_heterogeneous_spaces_learn_to_communicate(algorithm, options):
    run = plywise.train(
        algorithm, multi_agent_envs.SignallingEnv, steps=3000, **SMALL_OPTIONS | options
    )
    # Without communication, the maximum is 1.5 per agent.
    assert plywise.evaluate(run.policy, multi_agent_envs.SignallingEnv, episodes=50).mean > 3 * 1.8
    (action,) = plywise.load(run).act({"pointer": [0.5]}).values()
    assert action.dtype == np.float32 and action == pytest.approx([7], abs=0.7)


@pytest.mark.parametrize("algorithm", ["matd3", "mad3pg"])
@pytest.mark.parametrize(("end_type", "effective_horizon"), [("truncated", 2), ("terminated", 1)])
def test_values_bootstrap_at_truncation_only(algorithm, end_type, effective_horizon):
    options = {"env_kwargs": {"end_type": end_type, "rewards": [1000, 3000]}, "discount": 0.5}
    sharing_options = {"share_parameters": algorithm == "matd3", "learning_rate": 0.01}
    run = plywise.train(
        algorithm,
        multi_agent_envs.ConstantParallelEnv,
        steps=1600,
        **SMALL_OPTIONS | options | sharing_options,
    )
    assert run.history[-1]["learner/value/agent"] == pytest.approx(
        2000 * effective_horizon, rel=0.05
    )


def test_agents_may_join_and_leave_during_an_episode():
    with EnvFactory(multi_agent_envs.DynamicAgentsEnv, {}) as envs:
        env, time_steps = envs.first_env, []
        time_steps.append(env.reset(0))
        for _ in range(6):
            time_steps.append(env.step((0,) * 4))
    # Four observations, and then four statuses: 1 acts next, and 2 has just been truncated.
    assert [time_step.observation.tolist() for time_step in time_steps[2:]] == [
        [2, 0, 2, 0, 1, 0, 1, 0],
        [3, 0, 3, 3, 1, 0, 2, 1],
        [4, 0, 0, 4, 1, 0, 0, 1],
        [5, 0, 0, 0, 1, 0, 0, 0],
        [6, 0, 0, 0, 2, 0, 0, 0],
    ]
    assert [time_step.truncated or time_step.terminated for time_step in time_steps] == [
        False
    ] * 6 + [True]

    options = SMALL_OPTIONS | {"discount": 0.0, "log_info": ["time"], "competitive": False}
    last_record = plywise.train(
        "maddpg", multi_agent_envs.DynamicAgentsEnv, steps=1200, **options
    ).history[-1]
    returns = {"stays": 6, "early": 6, "cut": 3, "late": 2}
    for group in ("train", "eval"):
        assert {agent: last_record[f"{group}/agent/{agent}"] for agent in returns} == returns
        assert last_record[f"{group}/mean_return"] == 17
    values = [last_record[f"learner/value/{agent}"] for agent in returns]
    assert values == pytest.approx([1, 3, 1, 1], abs=0.25)
    assert last_record["final_info/time"] == 6


@pytest.mark.parametrize("algorithm", ["maddpg", "masac"])
def test_action_masks_apply_in_training_and_inference(algorithm):
    policy = plywise.train(
        algorithm, multi_agent_envs.MaskedActionsEnv, steps=1000, discount=0.5, **SMALL_OPTIONS
    ).policy
    for mask, expected_action in (([1, 1, 1], 2), ([1, 1, 0], 1)):
        observations = {"in_info": [0.0], "in_view": {"action_mask": mask}}
        assert policy.act(observations, action_mask={"in_info": mask}) == dict.fromkeys(
            observations, expected_action
        )
    assert policy.act({"in_view": {"action_mask": [0, 0, 0]}}) == {}
    for observations in (
        {"in_info": [0.0]},
        {"in_info": [0.0], "in_view": {"action_mask": [1, 1, 1]}},
    ):
        with pytest.raises(plywise.UsageError, match="requires action_mask"):
            policy.act(observations)
