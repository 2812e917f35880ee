"""Complete model-based runs: fit intervals, resuming, offline datasets and custom functions."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_same_run
from cliff_env import MODEL_OPTIONS, TRUE_FUNCTIONS, CliffEnv

import plywise
from plywise import UsageError
from plywise.cli.main import main
from plywise.storage.run_directory import RunDirectory


def write_dataset(step_count):
    env, rows = CliffEnv(), []
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    for _ in range(step_count):
        rows.append((observation, action := env.action_space.sample(), *env.step(action)[:4]))
        observation = env.reset()[0] if any(rows[-1][4:]) else rows[-1][2]
    names = "observations", "actions", "next_observations", "rewards", "terminations", "truncations"
    np.savez("steps", **dict(zip(names, zip(*rows, strict=True), strict=True)))
    return "steps.npz"


def test_each_component_is_fitted_at_its_own_interval_and_resume_is_exact():
    options = MODEL_OPTIONS | {
        "warmup_steps": 30,
        "log_every": 10,
        "reward_every": 25,
        "model_every": 40,
    }
    options |= {"policy_every": 20, "iterations": 1, "rollouts": 8, "epochs": 1, "simulator": True}
    run = plywise.train("me-trpo", CliffEnv, steps=120, out="uninterrupted", **options)

    def get_logged_steps(name):
        return [record["steps"] for record in run.history if name in record]

    assert (
        get_logged_steps("model/transition_loss")
        == get_logged_steps("model/initial_loss")
        == [30, 70, 110]
    )
    assert get_logged_steps("model/reward_loss") == [30, 60, 80, 110]
    assert get_logged_steps("loss/policy") == [30, 50, 70, 90, 110]
    assert [record["updates"] for record in run.history] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    plywise.train("me-trpo", CliffEnv, steps=60, out="resumed", **options)
    assert_same_run(
        "uninterrupted", plywise.resume("resumed", env=CliffEnv, steps=120), compare_metrics=False
    )


def test_custom_function_returning_nan_on_real_transitions_fails_the_run():
    options = TRUE_FUNCTIONS | {
        "reward_function": lambda x, a, y: jnp.sqrt(x[0] - 9),
        "eval_episodes": 0,
    }
    with pytest.raises(plywise.RunError, match="non-finite model/reward_function_error"):
        plywise.train("pets", CliffEnv, steps=5, **options)


def test_offline_dataset_fits_the_model_before_the_first_environment_step():
    options = MODEL_OPTIONS | {"horizon": 3, "data": write_dataset(300)}
    run = plywise.train("pets", CliffEnv, steps=1, **options)
    assert run.history[0]["model/held_out_error"] < 0.2
    assert run.policy.act([-0.8])[0] > 0.3
    Path("steps.npz").unlink()
    assert plywise.resume(run, env=CliffEnv, steps=3).summary["steps"] == 3


def test_offline_dataset_prefills_the_replay_buffer_and_counts_as_warm_up():
    options = {"hidden_sizes": (8,), "eval_episodes": 0, "num_envs": 2, "data": write_dataset(31)}
    run = plywise.train("sac", CliffEnv, steps=2, warmup_steps=31, replay_size=100, **options)
    assert run.summary["updates"] == 2
    stored_observations = RunDirectory(run).load_latest_checkpoint()[0]["replay/observations"]
    assert {*np.float32(np.load("steps.npz")["observations"]).ravel()} < {
        *stored_observations.ravel()
    }
    with pytest.raises(UsageError, match="requires a replay_size of"):
        plywise.train("sac", CliffEnv, replay_size=20, **options)
    with pytest.raises(UsageError, match="data has no effect"):
        plywise.train("ppo", CliffEnv, **options)


def test_custom_function_is_loaded_from_a_flag_and_never_from_a_run_directory(capsys):
    Path("custom.py").write_text(
        "def reward(observation, action, successor):\n    return successor[0]\n"
    )
    function_flags, size_flags = (
        ["--reward-function", "custom.py:reward"],
        ["--horizon", "2", "--members", "1"],
    )
    train_command = [
        "train",
        "pets",
        "Pendulum-v1",
        "--steps",
        "2",
        "--eval-episodes",
        "0",
        "--out",
        "run",
    ]
    assert main([*train_command, *size_flags, *function_flags]) == 0
    for command in (["eval", "run"], ["resume", "run", "--steps", "3"]):
        assert main(command) == 2
        assert "--reward-function file.py:function" in capsys.readouterr().err
    assert main(["eval", "run", "--episodes", "1", "--json", *function_flags]) == 0
    assert json.loads(capsys.readouterr().out)["lengths"] == [200]
    Path("run.toml").write_text('reward_function = "custom.py:reward"')
    with pytest.raises(UsageError, match="reward_function must be a function"):
        plywise.train("pets", "Pendulum-v1", config="run.toml")
