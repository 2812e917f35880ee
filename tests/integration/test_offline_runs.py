"""Offline runs: options, resuming, tools, and warm starts of PPO and SAC."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from assertions import assert_same_run
from gymnasium import spaces
from offline_datasets import record_chain

import plywise
from plywise import UsageError
from plywise.cli.main import main
from plywise.storage.run_directory import RunDirectory

DATA = record_chain(episode_count=20, time_limit=5)
OPTIONS = {"num_actions": 2, "hidden_sizes": [4], "batch_size": 8, "fqe_updates": 10}
OPTIONS |= {"log_every": 60, "eval_every": 60}


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "message"),
    [
        ("iql", None, {"data": None}, "IQL learns only from an offline dataset"),
        ("iql", None, {"steps": 10}, "steps has no effect in offline training"),
        ("iql", None, {"updates": None}, "updates must be an integer"),
        ("iql", None, {"warmup_steps": 10}, "unknown option"),
        ("iql", None, {"until": 1}, "until has no effect without an environment"),
        ("iql", None, {"num_envs": 2}, "num_envs has no effect without an environment"),
        ("iql", None, {"fqe_updates": 0, "eval_every": 7}, "eval_every has no effect"),
        ("bc", "CartPole-v1", {"log_info": ["x"]}, "log_info has no effect in offline"),
        ("bc", "CartPole-v1", {}, "observations"),
        ("sac", "Pendulum-v1", {"updates": 10}, "updates has no effect on an online algorithm"),
        ("sac", None, {}, "specify an algorithm and an environment"),
        ("sac", "Pendulum-v1", {"critic_warmup_steps": 1}, "unless start_from is set"),
    ],
)
def test_invalid_options_are_rejected_before_any_file_is_written(algorithm, env, options, message):
    with pytest.raises(UsageError, match=message):
        plywise.train(algorithm, env, out="run", **{"data": DATA} | options)
    assert not Path("run").exists()


def test_unordered_rows_have_no_initial_states_for_fitted_q_evaluation():
    data = DATA | {"next_observations": DATA["next_observations"] + 0.5}
    with pytest.raises(UsageError, match="requires initial states"):
        plywise.train("bc", data=data, **OPTIONS)


@pytest.mark.slow
def test_resumed_run_is_exact_and_requires_the_same_dataset(capsys):
    complete_run = plywise.train("iql", data=DATA, updates=120, out="complete", **OPTIONS)
    plywise.train("iql", data=DATA, updates=60, out="resumed", **OPTIONS)
    with pytest.raises(UsageError, match="pass it again, as data="):
        plywise.resume("resumed", updates=120)
    for total in (60, 120):
        with pytest.raises(UsageError, match="data is not the dataset that resumed was trained on"):
            plywise.resume("resumed", updates=total, data=DATA | {"rewards": DATA["rewards"] + 1})
    np.savez("logs.npz", **DATA)
    assert main(["resume", "resumed", "--updates", "120", "--data", "logs.npz"]) == 0
    assert "estimated discounted return" in capsys.readouterr().out
    assert_same_run("complete", "resumed")

    arrays, _ = RunDirectory("complete").load_latest_checkpoint()
    assert not any(name.startswith("replay/") for name in arrays)
    assert "steps" not in complete_run.config and complete_run.summary["updates"] == 120
    assert complete_run.policy.steps == 120 and "holdout/loss/critics" in complete_run.history[0]
    with pytest.raises(UsageError, match="trained offline, without an environment; pass one"):
        plywise.watch("complete", "video.gif")


@pytest.mark.slow
def test_study_and_report_score_runs_by_fitted_q_evaluation():
    np.savez("logs.npz", **DATA)
    options = {"data": "logs.npz", "updates": 120, "space": {"learning_rate": [0.001, 0.01]}}
    result = plywise.tune("iql", out="study", trials=2, confirm_seeds=0, **options | OPTIONS)
    runs = plywise.train(config=result.config, seeds=2, out="runs")
    assert runs[0].history[-1]["fqe/discounted_return"] == result.winner.score
    (score,) = plywise.report("runs").scores
    assert score["metric"] == "fqe/discounted_return" and score["environment"].startswith(
        "logs.npz"
    )


@pytest.mark.slow
def test_study_keeps_the_architecture_of_start_from_and_scores_a_holdout_metric():
    options = {"data": DATA, "num_actions": 2, "updates": 20, "fqe_updates": 0}
    options |= {"batch_size": 8, "learning_rate": 0.01}
    source_run = plywise.train("bc", hidden_sizes=[4], **options)
    options |= {"start_from": source_run, "metric": "holdout/action_accuracy"}
    with pytest.raises(UsageError, match="the search space is empty"):
        plywise.tune("bc", out="study", **options)
    options |= {"extra_space": {"learning_rate_half_life": [0, 100]}}
    result = plywise.tune("bc", out="study", trials=1, confirm_seeds=0, **options)
    assert 0 < result.winner.score <= 1


class RandomObservationEnv(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        observation = self.np_random.normal(50, 10, 3).astype(np.float32)
        return observation, float(observation[0]), self.np_random.random() < 0.2, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "action_space", "options"),
    [
        ("ppo", spaces.Box(2, 10, (2,)), {"rollout_steps": 8, "epochs": 1}),
        ("sac", spaces.Box(2, 10, (2,)), {"batch_size": 4, "warmup_steps": 8, "replay_size": 99}),
        (
            "sac",
            spaces.MultiDiscrete([2, 3]),
            {"batch_size": 4, "warmup_steps": 8, "replay_size": 99},
        ),
    ],
)
def test_cloned_policy_keeps_its_actions_until_the_critic_warm_up_ends(
    algorithm, action_space, options
):
    def make_env():
        return RandomObservationEnv(action_space)

    plywise.record("random", make_env, steps=50, out="logs.npz")
    cloning_options = {"hidden_sizes": [4], "activation": "relu", "learning_rate": 0.05}
    cloned_run = plywise.train(
        "bc", data="logs.npz", updates=50, fqe_updates=0, holdout_fraction=0, **cloning_options
    )
    observations = np.load("logs.npz")["observations"]
    expected_actions = np.array(list(map(cloned_run.policy.act, observations)))
    assert len(np.unique(expected_actions, axis=0)) > 2

    options = options | {"start_from": cloned_run, "num_envs": 1, "eval_episodes": 0}
    options |= {"learning_rate": 0.3, "critic_warmup_steps": 16, "out": "run"}
    with pytest.raises(UsageError, match="requires activation=relu, got tanh"):
        plywise.train(algorithm, make_env, activation="tanh", **options)
    with pytest.raises(UsageError, match="only ppo and sac can start from"):
        plywise.train("a2c", make_env, start_from=cloned_run)
    policy = plywise.train(algorithm, make_env, steps=16, **options).policy
    np.testing.assert_allclose(list(map(policy.act, observations)), expected_actions, atol=1e-3)

    shutil.rmtree(cloned_run)
    policy = plywise.resume("run", env=make_env, steps=48).policy
    assert not np.allclose(list(map(policy.act, observations)), expected_actions, atol=0.01)
