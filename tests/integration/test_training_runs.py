"""The Python API and the contents of a run directory."""

import json
import shutil
import struct
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax_tasks import Task, make_jax_env
from probe_envs import SMALL_MUZERO, SMALL_SAC, CounterEnv, RandomWalkEnv
from tensorboardX.proto.event_pb2 import Event

import plywise
from plywise import MuZero, UsageError
from plywise.agents.off_policy.agent import OffPolicyAgent
from plywise.tools.reporting.run_loader import read_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = SMALL_MUZERO | {"eval_every": 100, "updates_per_step": 0.3}
    return plywise.train(
        "muzero", "CartPole-v1", steps=310, out=tmp_path_factory.mktemp("run"), **options
    )


def read_tensorboard_events(directory):
    (file,) = (directory / "tensorboard").iterdir()
    data = file.read_bytes()
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)


def test_summary_and_history_are_consistent(run):
    summary, history = run.summary, run.history
    assert (summary["steps"], summary["updates"], summary["reached"]) == (310, 87, False)
    assert 0 < summary["compile_seconds"] + summary["eval_seconds"] < summary["seconds"]
    assert [row["steps"] for row in history] == [*range(20, 310, 20), 310]
    scores = {row["steps"]: row["eval/mean_return"] for row in history if "eval/mean_return" in row}
    assert list(scores) == [100, 200, 300, 310]
    assert summary["eval_return"] == scores[310]
    assert run.policy.steps == summary["best_steps"] in scores
    assert plywise.load(run.path, "latest").steps == 310
    assert "loss/total" not in history[0]
    last_record = history[-1]
    loss_terms = [
        x for name, x in last_record.items() if name.startswith("loss/") and name != "loss/total"
    ]
    assert last_record["loss/total"] == pytest.approx(sum(loss_terms), rel=1e-5)
    versions = [entry for row in history for entry in row["network_versions"]]
    assert len({entry["version"] for entry in versions}) == len(versions)
    assert sum(entry["games"] for entry in versions) == last_record["replay/total_games"] > 0


def test_tensorboard_metrics_match_the_history(run):
    actual = {(tag, step): value for tag, step, value in read_tensorboard_events(run.path)}
    for row in run.history:
        for name in (name for name in row if "/" in name):
            assert actual[name, row["steps"]] == pytest.approx(row[name], rel=1e-6)
        for entry in row["network_versions"]:
            assert actual["network/games", entry["version"]] == entry["games"]


def test_run_record_lists_package_versions_and_hardware(run):
    (invocation,) = json.loads((run.path / "run.json").read_text())["sittings"]
    assert invocation["packages"]["jax"] == jax.__version__
    assert invocation["hardware"]["cores"] >= 1
    assert (run.path / "policies/best.safetensors").stat().st_mode == (
        run.path / "run.json"
    ).stat().st_mode


def test_saved_config_reproduces_the_run(run):
    repeated_run = plywise.train(config=run.path / "config.toml", out="again")
    assert (repeated_run.path / "config.toml").read_text() == (run.path / "config.toml").read_text()
    assert repeated_run.history[-1]["loss/total"] == run.history[-1]["loss/total"]


def test_moved_policy_gives_the_same_actions_in_a_new_process(run):
    observations = np.random.default_rng(0).normal(0, 0.2, (40, 4)).tolist()
    shutil.copytree(run.path, "moved")
    script = f"import plywise; p = plywise.load('moved'); print([p.act(x) for x in {observations}])"
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert json.loads(output) == [run.policy.act(x) for x in observations]


def test_newer_format_is_rejected(run):
    shutil.copytree(run.path, "newer")
    Path("newer/run.json").write_text('{"format": 99}')
    with pytest.raises(UsageError, match="upgrade plywise"):
        plywise.load("newer")


def test_evaluation_matches_calling_act_with_the_same_seeds():
    policy = plywise.train("sac", RandomWalkEnv, steps=60, **SMALL_SAC).policy
    created_envs = []
    result = plywise.evaluate(
        policy,
        lambda: created_envs.append(RandomWalkEnv()) or created_envs[-1],
        episodes=5,
        num_envs=1,
    )
    assert len(set(created_envs[0].seeds)) == 5
    with pytest.raises(UsageError, match="requires action_mask"):
        policy.act([0, 0])
    for seed, expected in zip(created_envs[0].seeds, result.returns, strict=True):
        env, episode_return, done = RandomWalkEnv(), 0, False
        observation, info = env.reset(seed=seed)
        while not done:
            observation, reward, *done_flags, info = env.step(
                policy.act(observation, info["action_mask"])
            )
            episode_return, done = episode_return + reward, any(done_flags)
        assert episode_return == pytest.approx(expected)
    assert plywise.evaluate(policy, RandomWalkEnv, episodes=5, num_envs=3).returns == result.returns
    assert plywise.evaluate(policy, RandomWalkEnv, episodes=5, seed=1).returns != result.returns
    with pytest.raises(UsageError, match="observation_space"):
        plywise.evaluate(policy, "CartPole-v1")


def test_evaluation_is_unbiased_by_episode_length_and_truncates_at_max_steps():
    policy = plywise.train("sac", CounterEnv, steps=2, **SMALL_SAC).policy
    lengths = iter([1, 100])
    result = plywise.evaluate(policy, lambda: CounterEnv(next(lengths)), episodes=6, num_envs=2)
    assert (result.lengths, result.mean, result.cut) == ([1, 100] * 3, 50.5, 0)
    assert plywise.evaluate(policy, lambda: CounterEnv(np.inf), episodes=2, max_steps=9).cut == 2


def test_until_stops_training_and_a_higher_step_limit_resumes_it():
    options = SMALL_SAC | {"out": "run", "steps": 200, "until": 8, "eval_every": 30}
    for _ in range(2):
        summary = plywise.train("sac", CounterEnv, resume=True, **options).summary
        assert (summary["steps"], summary["reached"]) == (30, True)
    # Simulates a config written by a release that predates the `critics` option.
    config_path = Path("run/config.toml")
    config_path.write_text(config_path.read_text().replace("critics = 2\n", "", 1))
    assert "critics" not in plywise.Run("run").config
    assert read_run(Path("run"), []).config["critics"] == 2
    assert plywise.resume("run", env=CounterEnv, steps=70).summary["steps"] == 70
    with pytest.raises(UsageError, match="steps is the new total"):
        plywise.resume("run", env=CounterEnv, steps=10)
    with pytest.raises(
        UsageError, match="seed is 0 in the stored configuration and 1 in the request"
    ):
        plywise.resume("run", env=CounterEnv, seed=1)
    with pytest.raises(
        UsageError, match="env is '<factory CounterEnv>' in the stored configuration"
    ):
        plywise.train("sac", lambda: CounterEnv(), resume=True, **options)
    with pytest.raises(UsageError, match="not the environment"):
        plywise.resume("run", env=RandomWalkEnv, steps=90)


def test_optax_optimizer_is_required_to_resume_but_not_to_load():
    optimizer = optax.adamw(1e-3)
    run = plywise.train(plywise.SAC(optimizer=optimizer), CounterEnv, steps=30, **SMALL_SAC)
    assert run.policy.act([0]) in (0, 1)
    with pytest.raises(UsageError, match="optimizer was a Python object"):
        plywise.resume(run, env=CounterEnv, steps=40)
    assert (
        plywise.resume(run.path, env=CounterEnv, steps=40, optimizer=optimizer).summary["steps"]
        == 40
    )


def test_eager_mode_passes_concrete_values_and_gives_the_same_losses(monkeypatch):
    options = SMALL_SAC | {"steps": 6, "warmup_steps": 4, "eval_episodes": 0}
    compiled_run = plywise.train("sac", CounterEnv, **options)
    original_learn, is_concrete = OffPolicyAgent.learn, []

    def record_learn_call(self, state, batch, key):
        is_concrete.append(not isinstance(batch.steps, jax.core.Tracer))
        return original_learn(self, state, batch, key)

    monkeypatch.setattr(OffPolicyAgent, "learn", record_learn_call)
    eager_run = plywise.train("sac", CounterEnv, compile=False, **options)
    assert any(is_concrete)
    assert eager_run.history[-1]["loss/total"] == pytest.approx(
        compiled_run.history[-1]["loss/total"], rel=1e-4
    )


def test_arguments_override_the_config_file_presets_and_defaults():
    Path("file.toml").write_bytes(b"\xef\xbb\xbfseed = 5\r\nlatent_size = 6\r\neval_every = 7\r\n")
    preset = plywise.agents.registry.load_presets("muzero")["pgx/tic_tac_toe"]
    overrides = {
        "steps": 1,
        "eval_rollouts": 0,
        "seed": 6,
        "search": "puct",
        "random_actions": 0,
        "config": "file.toml",
    }
    run = plywise.train("muzero", "pgx/tic_tac_toe", **overrides)
    config = tomllib.loads((run.path / "config.toml").read_text())
    assert (config["seed"], config["latent_size"], config["eval_every"]) == (6, 6, 7)
    assert config["discount"] == preset["discount"] != MuZero.discount
    # The generic game preset also applies, except for options that the arguments make inactive.
    assert (config["value_loss"], config["cut_at_random_moves"]) == ("squared", False)
    assert config["optimizer"] == MuZero.optimizer
    with pytest.raises(UsageError, match="requires action_mask"):
        run.policy.act(np.zeros((3, 3, 2)))


def test_eager_mode_trains_on_a_jax_environment():
    task = Task(lambda key: jax.numpy.float32(0), lambda state, key: (state + 1, state + 1))
    options = {"num_envs": 1, "rollout_steps": 2, "hidden_sizes": [], "eval_episodes": 0}
    run = plywise.train("a2c", lambda: make_jax_env(task), compile=False, steps=2, **options)
    assert run.summary["updates"] == 1
