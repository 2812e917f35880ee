"""Complete runs of the model-free algorithms: composite spaces, resuming, seeds and errors."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from assertions import assert_same_run
from probe_envs import CounterEnv, NestedSpacesEnv

import plywise
from plywise import RunError, Stopped, UsageError
from plywise.cli.main import main
from plywise.training.trainer import Trainer

COMMON_OPTIONS = {"hidden_sizes": (16,), "num_envs": 2, "eval_episodes": 2, "learning_rate": 0.01}
ON_POLICY_OPTIONS = COMMON_OPTIONS | {"rollout_steps": 16, "log_every": 320}
OFF_POLICY_OPTIONS = COMMON_OPTIONS | {
    "batch_size": 32,
    "replay_size": 300,
    "warmup_steps": 30,
    "log_every": 160,
}
RECURRENT_OPTIONS = {"recurrent": True, "memory_size": 4, "sequence_length": 4}


@pytest.mark.parametrize(
    ("algorithm", "action_type", "options"),
    [
        ("a2c", "mixed", ON_POLICY_OPTIONS | {"steps": 4800, "entropy": "target"}),
        (
            "ppo",
            "mixed",
            ON_POLICY_OPTIONS | RECURRENT_OPTIONS | {"steps": 1600, "batch_size": 16, "epochs": 2},
        ),
        ("trpo", "mixed", ON_POLICY_OPTIONS | {"steps": 1600, "kl_limit": 0.05}),
        ("ddpg", "boxes", OFF_POLICY_OPTIONS | {"steps": 480, "noise": "ou", "prioritised": True}),
        ("td3", "boxes", OFF_POLICY_OPTIONS | RECURRENT_OPTIONS | {"steps": 480, "burn_in": 2}),
        (
            "flash-sac",
            "boxes",
            OFF_POLICY_OPTIONS
            | {"steps": 960, "updates_per_step": 1, "residual_blocks": 1, "atoms": 11},
        ),
        ("sac", "discrete", OFF_POLICY_OPTIONS | {"steps": 960}),
        (
            "dqn",
            "discrete",
            OFF_POLICY_OPTIONS
            | {"steps": 2400, "epsilon_steps": 1000, "max_random_repeat": 3, "replay_size": 3000},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nested_masked_spaces_are_learned_and_resume_bit_for_bit(algorithm, action_type, options):
    options = options | {
        "env_kwargs": {"action_type": action_type},
        "simulator": True,
        "log_info": ["time"],
    }
    uninterrupted_run = plywise.train(algorithm, NestedSpacesEnv, out="uninterrupted", **options)
    first_record, last_record = uninterrupted_run.history[0], uninterrupted_run.history[-1]
    assert last_record["eval/mean_return"] > 0.5 * first_record["train/mean_return"]
    assert (last_record["info/time"], last_record["final_info/time"]) == (3, 5)
    plywise.train(algorithm, NestedSpacesEnv, out="parts", **options | {"steps": 96})
    plywise.resume("parts", env=NestedSpacesEnv, steps=options["steps"])
    assert_same_run("uninterrupted", "parts", compare_metrics=False)


@pytest.fixture(scope="module")
def pendulum_run(tmp_path_factory):
    options = ON_POLICY_OPTIONS | {
        "env_kwargs": {"g": 9.0},
        "eval_env_kwargs": {"max_episode_steps": 7},
    }
    return plywise.train(
        "ppo", "Pendulum-v1", steps=64, out=tmp_path_factory.mktemp("p"), **options
    )


def test_policy_acts_identically_in_a_new_process_with_frozen_normalisation(pendulum_run):
    observations = np.random.default_rng(0).normal(size=(5, 3)).tolist() * 2
    actions = [pendulum_run.policy.act(x).tolist() for x in observations]
    script = (
        f"import plywise; p = plywise.load({str(pendulum_run.path)!r});"
        f"print([p.act(x).tolist() for x in {observations}])"
    )
    stdout = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert json.loads(stdout) == actions == actions[:5] * 2
    assert pendulum_run.policy.weights.statistics.vector.sample_count == 64


def test_eval_env_kwargs_are_applied_and_the_advantage_histogram_is_logged(pendulum_run, capsys):
    record = pendulum_run.history[-1]
    assert (record["eval/mean_length"], record["train/games"], record["updates"]) == (7, 0, 20)
    assert (len(record["histogram/advantage"]), sum(record["histogram/advantage"])) == (20, 1)
    assert main(["eval", str(pendulum_run.path), "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["lengths"] == [7, 7]
    with pytest.raises(UsageError, match=r"with eval_env_kwargs.*action_space"):
        plywise.train(
            "ppo", NestedSpacesEnv, eval_env_kwargs={"action_type": "boxes"}, **ON_POLICY_OPTIONS
        )


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("shape", UsageError, r"observation has shape \(2,\)"),
        ("observation", RunError, r"non-finite observation \(nan\) at step 80"),
    ],
)
@pytest.mark.parametrize(
    ("algorithm", "options", "saved_steps"),
    [("ppo", ON_POLICY_OPTIONS, 64), ("sac", OFF_POLICY_OPTIONS, 78)],
)
def test_invalid_observation_is_reported_and_the_run_is_saved(
    algorithm, options, saved_steps, fault, error, message
):
    with pytest.raises(error, match=message):
        plywise.train(
            algorithm,
            CounterEnv,
            env_kwargs={"fault": fault, "fault_step": 40},
            out="run",
            **options,
        )
    assert plywise.load("run").steps == saved_steps


def test_all_false_action_mask_is_rejected():
    class NoLegalActionEnv(CounterEnv):
        def action_masks(self):
            return [self.count[0] < 3] * 2

    with pytest.raises(UsageError, match="the action mask allows no action"):
        plywise.train("ppo", NoLegalActionEnv, **ON_POLICY_OPTIONS)


def test_multi_seed_runs_on_a_host_environment_equal_single_runs(capsys):
    options = ["--hidden-sizes", "16", "--rollout-steps", "16", "--num-envs", "2", "--steps", "64"]
    command = ["train", "ppo", "CartPole-v1", *options, "--json"]
    assert main([*command, "--seed", "3", "--seeds", "2", "--out", "many"]) == 0
    assert [run["out"] for run in json.loads(capsys.readouterr().out)["runs"]] == [
        "many/seed-3",
        "many/seed-4",
    ]
    main([*command, "--seed", "4", "--out", "one"])
    assert_same_run("one", "many/seed-4")
    assert main(["eval", "many"]) == 2
    assert "such as many/seed-3" in capsys.readouterr().err
    assert main([*command, "--out", "many", "--resume"]) == 2
    assert "pass `seeds` again" in capsys.readouterr().err


def test_vectorised_seeds_stop_resynchronise_and_resume_individually(monkeypatch):
    pytest.importorskip("gymnax")
    options = OFF_POLICY_OPTIONS | {
        "steps": 120,
        "checkpoint_every": 40,
        "log_every": 20,
        "eval_episodes": 0,
    }

    def train_sac(output_directory, **overrides):
        return plywise.train(
            "sac", "gymnax/Pendulum-v1", out=output_directory, **options | overrides
        )

    uninterrupted_runs = train_sac("uninterrupted", seeds=2)
    losses = [run.history[-1]["loss/critics"] for run in uninterrupted_runs]
    assert losses[0] != losses[1]

    run_periodic_tasks, sent_signals = Trainer.run_periodic_tasks, []

    def run_tasks_and_stop(self):
        run_periodic_tasks(self)
        if self.state.counters.steps == 80 and not sent_signals:
            sent_signals.append(True)
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="--out parts --resume"):
        patch.setattr(Trainer, "run_periodic_tasks", run_tasks_and_stop)
        train_sac("parts", seeds=2)
    max(Path("parts/seed-0/checkpoints").iterdir()).unlink()
    train_sac("parts", seeds=2, resume=True, steps=100)
    assert [run.history[-1]["steps"] for run in map(plywise.Run, Path("parts").iterdir())] == [
        100
    ] * 2
    assert (
        plywise.Run("parts/seed-0").history[-1]["loss/critics"]
        == uninterrupted_runs[0].history[-2]["loss/critics"]
    )
    single_run = plywise.resume("parts/seed-1", steps=120)
    assert single_run.history[-1]["loss/critics"] == pytest.approx(losses[1], rel=0.01)


def test_non_finite_reward_in_a_jax_environment_saves_the_last_finite_state():
    gymnax = pytest.importorskip("gymnax")

    class NonFiniteRewardEnv(type(gymnax.make("Pendulum-v1")[0])):
        def step_env(self, key, state, action, params):
            observation, state, reward, *other_values = super().step_env(key, state, action, params)
            return observation, state, reward / (state.time != 40), *other_values

    with pytest.raises(RunError, match="non-finite reward at step 96"):
        plywise.train(
            "a2c", NonFiniteRewardEnv, out="run", **ON_POLICY_OPTIONS | {"eval_episodes": 0}
        )
    assert plywise.load("run").steps == 64


def test_missing_log_info_key_is_reported(caplog):
    plywise.train(
        "ppo",
        lambda: gymnasium.make("CartPole-v1"),
        steps=32,
        log_info=["sucess"],
        **ON_POLICY_OPTIONS,
    )
    assert "has contained a finite value for ['sucess'] yet" in caplog.text
