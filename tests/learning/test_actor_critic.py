"""The actor-critic algorithms on probe environments with known solutions."""

import json

import jax
import numpy as np
import pytest
from probe_envs import EpisodeEndEnv, ImageSideEnv, RecallEnv

import plywise
from plywise.core.pytree import select_by_prefix, unflatten_from_arrays
from plywise.maths.running_statistics import RewardStatistics

pytestmark = pytest.mark.slow


COMMON_OPTIONS = {"eval_episodes": 0, "hidden_sizes": (32,), "learning_rate": 5e-3}
ON_POLICY_OPTIONS = COMMON_OPTIONS | {"rollout_steps": 16, "steps": 8000}
OFF_POLICY_OPTIONS = COMMON_OPTIONS | {
    "num_envs": 2,
    "steps": 1600,
    "warmup_steps": 200,
    "batch_size": 64,
}
OFF_POLICY_OPTIONS |= {"replay_size": 4000, "target_rate": 0.2}
LOW_TEMPERATURE_OPTIONS = {"initial_temperature": 0.01, "temperature_learning_rate": 0}


@pytest.mark.parametrize(
    ("algorithm", "env_kwargs", "options"),
    [
        (
            "a2c",
            {"reward": 1e5},
            ON_POLICY_OPTIONS | {"steps": 20_000, "rollout_steps": 8, "gae_lambda": 1},
        ),
        (
            "ppo",
            {"reward": 1e-5},
            ON_POLICY_OPTIONS | {"batch_size": 64, "distribution": "squashed"},
        ),
        ("trpo", {"discrete": True}, ON_POLICY_OPTIONS),
        ("ddpg", {"reward": 1e-5}, OFF_POLICY_OPTIONS | {"noise": "ou", "value_loss": "huber"}),
        (
            "td3",
            {"reward": 1e5},
            OFF_POLICY_OPTIONS | {"prioritised": True, "priority_correction": 1},
        ),
        ("sac", {}, OFF_POLICY_OPTIONS | LOW_TEMPERATURE_OPTIONS),
        ("sac", {"discrete": True, "reward": 100}, OFF_POLICY_OPTIONS | LOW_TEMPERATURE_OPTIONS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_and_optimal_action_are_learned_for_each_episode_end_and_reward_scale(
    algorithm, env_kwargs, options
):
    options = options | {"discount": 0.9, "learning_rate_half_life": 600}
    run = plywise.train(algorithm, EpisodeEndEnv, env_kwargs=env_kwargs, **options)
    policy, observations = run.policy, np.eye(3, dtype=np.float32)
    agent, mask = policy.agent, np.ones((3, 3 * env_kwargs.get("discrete", 0)), bool)
    checkpoint, _ = run._run_directory.load_latest_checkpoint()

    @jax.jit
    def estimate_values():
        carry, key = agent.init_carry(3), jax.random.key(0)
        if "warmup_steps" not in options:
            critic = agent._get_network(policy.weights, -1)
            return agent._apply_network(policy.weights, -1, critic, None, observations)[2]
        action = agent.act(policy.weights, carry, observations, mask, key, explore=False).action
        network = agent.critics_layout.assemble_module(
            select_by_prefix("agent/learner/critics/", checkpoint)
        )
        features = network.encoder.step(policy.weights.statistics, observations, None)
        scaled_values = agent._action_head.compute_q_values(
            lambda x: network.critic(features, x), action
        )[0]
        statistics = unflatten_from_arrays(
            "agent/learner/reward_statistics", checkpoint, RewardStatistics.init()
        )
        transform = statistics.get_transform(0.9)
        return transform.value_offset + transform.scale * scaled_values

    truncated_value, terminated_value, _ = estimate_values() / env_kwargs.get("reward", 1)
    assert (truncated_value, terminated_value) == (
        pytest.approx(10, abs=0.6),
        pytest.approx(1, abs=0.25),
    )
    assert policy.act(observations[2]) == pytest.approx(8, abs=0.5)


def test_flash_sac_learns_a_value_beyond_every_observed_return():
    options = OFF_POLICY_OPTIONS | LOW_TEMPERATURE_OPTIONS | {"updates_per_step": 1}
    options |= {"discount": 0.95, "learning_rate_half_life": 600, "initial_temperature": 1e-3}
    options |= {"log_every": 200, "hidden_sizes": (128,)}
    run = plywise.train("flash-sac", EpisodeEndEnv, env_kwargs={"reward": 1e5}, **options)
    # Task 0 has 47% of the steps and the value 20, although its 8 steps return only 6.7.
    assert run.history[-1]["learner/value"] / 1e5 == pytest.approx(0.47 * 20 + 0.5, rel=0.15)
    assert run.policy.act(np.float32([0, 0, 1])) == pytest.approx(8, abs=0.5)


@pytest.mark.parametrize(
    ("algorithm", "discrete", "options"),
    [
        (
            "flash-sac",
            False,
            OFF_POLICY_OPTIONS | {"burn_in": 3, "sequence_length": 2, "updates_per_step": 1},
        ),
        ("ppo", True, ON_POLICY_OPTIONS | {"batch_size": 64, "sequence_length": 8, "steps": 4000}),
        ("trpo", False, ON_POLICY_OPTIONS | {"kl_limit": 0.05, "epochs": 2}),
        ("sac", True, OFF_POLICY_OPTIONS | {"burn_in": 3, "sequence_length": 2}),
        ("ddpg", False, OFF_POLICY_OPTIONS | {"burn_in": 3, "sequence_length": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_recurrent_state_retains_a_cue_and_resets_between_episodes(algorithm, discrete, options):
    kwargs = {"env_kwargs": {"discrete": discrete}}
    policy = plywise.train(
        algorithm, RecallEnv, recurrent=True, memory_size=8, **kwargs | options
    ).policy
    result = plywise.evaluate(policy, RecallEnv, **kwargs)
    assert min(result.returns) > 0.5
    function_result = plywise.evaluate(policy.act, RecallEnv, **kwargs)
    assert function_result.returns == pytest.approx(result.returns, abs=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "env_kwargs", "options"),
    [
        ("ppo", {"channels_first": True}, {"steps": 256, "rollout_steps": 4, "num_envs": 8}),
        ("a2c", {}, {"steps": 384, "rollout_steps": 4}),
        ("trpo", {"size": 10}, {"steps": 256, "rollout_steps": 4, "epochs": 1}),
        (
            "sac",
            {"size": 10},
            {"steps": 150, "warmup_steps": 50, "batch_size": 8, "replay_size": 200},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_are_learned_in_either_layout_and_the_layout_is_reported(
    capsys, algorithm, env_kwargs, options
):
    options = options | {"hidden_sizes": (), "eval_episodes": 0, "progress": True}
    run, env = (
        plywise.train(algorithm, ImageSideEnv, env_kwargs=env_kwargs, **options),
        ImageSideEnv(**env_kwargs),
    )
    assert [run.policy.act(env.make_image(is_right)) for is_right in (0, 1)] == [0, 1]
    description = json.loads((run.path / "run.json").read_text())["readings"]["observation"]
    assert ("channels_first" if env.channels_first else "channels_last") in description
    assert description in capsys.readouterr().err


@pytest.mark.parametrize(
    ("discrete", "options", "target"),
    [
        (True, {"entropy_share": 0.5}, 0.5 * np.log(3)),
        (False, {"distribution": "squashed", "entropy_per_dimension": -0.5}, -0.5),
    ],
)
def test_entropy_converges_to_its_target(discrete, options, target):
    options = (
        ON_POLICY_OPTIONS
        | options
        | {"temperature_learning_rate": 0.02, "log_every": 4000, "steps": 24_000}
    )
    run = plywise.train(
        "ppo", EpisodeEndEnv, env_kwargs={"discrete": discrete}, entropy="target", **options
    )
    record = run.history[-1]
    assert record["learner/entropy_target"] == pytest.approx(target, rel=1e-4)
    assert record["learner/entropy"] == pytest.approx(target, abs=0.15)


@pytest.mark.usefixtures("_optimize_run_time")
def test_ppo_learns_gymnax_cart_pole():
    pytest.importorskip("gymnax")
    run = plywise.train("ppo", "gymnax/CartPole-v1", num_envs=16, steps=100_000, eval_every=0)
    # A random policy scores 22, and every step is rewarded with 1.
    assert run.summary["eval_return"] > 400
    final_row = [row for row in run.history if row["train/games"]][-1]
    assert final_row["train/mean_return"] == final_row["train/mean_length"] > 200
