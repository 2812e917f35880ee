"""The checkpoint is authoritative: corruption of any other file is repaired or rejected."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from assertions import assert_same_run
from policy_factories import read_directory_contents
from probe_envs import SMALL_SAC, CounterEnv, RandomWalkEnv

import plywise
from plywise import RunError, Stopped, UsageError
from plywise.storage import atomic_files
from plywise.storage.run_directory import RunDirectory

OPTIONS = SMALL_SAC | {"checkpoint_every": 40, "eval_every": 30, "replay_size": 100, "steps": 120}


def train_sac(output_directory, env=RandomWalkEnv, **options):
    return plywise.train(
        "sac", env, out=output_directory, simulator=True, resume=True, **OPTIONS | options
    )


def make_stop_callback(steps):
    def request_stop(row, policy):
        if row["steps"] == steps:
            raise Stopped

    return request_stop


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return train_sac(tmp_path_factory.mktemp("reference")).path


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("stopped")
    with pytest.raises(Stopped):
        train_sac(path, callbacks=make_stop_callback(80))
    return path


def assert_same_result(expected, actual):
    assert_same_run(expected, actual)
    for policy_name in ("best", "latest"):
        paths = (RunDirectory(run).get_policy_path(policy_name) for run in (expected, actual))
        np.testing.assert_equal(*map(atomic_files.read_arrays, paths))
    summaries = [plywise.Run(run).summary for run in (expected, actual)]
    np.testing.assert_equal(
        *({k: v for k, v in x.items() if "seconds" not in k} for x in summaries)
    )
    assert summaries[1]["finished"]


def list_files(path):
    names = sorted(str(x.relative_to(path)) for x in Path(path).rglob("*") if x.is_file())
    return [name for name in names if name != ".lock"]


@pytest.mark.parametrize("source", ["stopped_run", "reference_run"])
def test_truncating_any_file_resumes_to_the_same_result_or_is_rejected(
    request, reference_run, source
):
    source, generator = request.getfixturevalue(source), np.random.default_rng(0)
    for index, name in enumerate(list_files(source)):
        path = shutil.copytree(source, Path(str(index))) / name
        os.truncate(path, generator.integers(path.stat().st_size - 2))
        if name in ("config.toml", "run.json"):
            with pytest.raises(UsageError, match=f"{name}.*; delete"):
                train_sac(str(index))
            path.unlink()
        train_sac(str(index))
        assert_same_result(reference_run, str(index))


@pytest.mark.parametrize("seed", range(4))
def test_full_disk_at_any_write_does_not_change_the_result(reference_run, monkeypatch, seed):
    fsync_path, write_count = atomic_files._fsync_path, 0
    # Seed 0 fails between the last checkpoint and the policy files.
    first_failing_write = np.random.default_rng(seed).integers(8, 22) if seed else None

    def fsync_path_or_fail(path):
        nonlocal write_count
        write_count += path.is_file()
        follows_last_checkpoint = (
            Path("run/checkpoints/000000000120.safetensors").exists() and path.is_file()
        )
        if follows_last_checkpoint or write_count >= (first_failing_write or np.inf):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync_path(path)

    with monkeypatch.context() as patch:
        patch.setattr(atomic_files, "_fsync_path", fsync_path_or_fail)
        with pytest.raises(RunError, match="No space left"):
            train_sac("run")
    assert not plywise.Run("run").summary["finished"]
    if not seed:
        assert plywise.load("run", "latest").steps == 120
    train_sac("run")
    assert_same_result(reference_run, "run")


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: os.truncate(path, 200)])
def test_load_recovers_the_best_policy_from_the_checkpoint_with_a_warning(
    reference_run, caplog, corrupt_file
):
    corrupt_file(shutil.copytree(reference_run, Path("run")) / "policies/best.safetensors")
    initial_contents, policy, expected = (
        read_directory_contents(Path("run")),
        plywise.load("run"),
        plywise.load(reference_run),
    )
    assert "using its copy in the checkpoint" in caplog.text
    assert (
        policy.steps == expected.steps and read_directory_contents(Path("run")) == initial_contents
    )
    np.testing.assert_array_equal(policy.weights.actor.vector, expected.weights.actor.vector)


@pytest.mark.parametrize(
    ("edit_config", "name"),
    [
        (lambda text: text.replace('activation = "relu"', 'activation = "tanh"'), "activation"),
        (lambda text: text[: text.index("\nhidden_sizes")], "hidden_sizes"),
        (lambda text: text.replace("seed = 0", "seed = 1"), "seed"),
    ],
)
def test_edited_option_is_rejected_by_name(stopped_run, edit_config, name):
    config_path = shutil.copytree(stopped_run, Path("run")) / "config.toml"
    config_path.write_text(edit_config(config_path.read_text()))
    for open_run in (plywise.load, train_sac, lambda run: plywise.resume(run, env=RandomWalkEnv)):
        with pytest.raises(UsageError, match=f"config.toml differs.* {name} is"):
            open_run("run")


def test_config_with_bom_and_crlf_is_unchanged(reference_run):
    config_path = shutil.copytree(reference_run, Path("run")) / "config.toml"
    config_path.write_text(
        "# notes\n" + config_path.read_text(), encoding="utf-8-sig", newline="\r\n"
    )
    assert train_sac("run").policy.steps == plywise.load(reference_run).steps


def test_run_without_checkpoints_is_finished_only_if_its_policies_are_intact(reference_run):
    shutil.rmtree(shutil.copytree(reference_run, Path("run")) / "checkpoints")
    assert train_sac("run").summary["finished"]
    os.truncate("run/policies/best.safetensors", 200)
    with pytest.raises(UsageError, match="no checkpoint to continue from"):
        train_sac("run")


def test_changed_default_does_not_prevent_resuming(stopped_run, monkeypatch):
    shutil.copytree(stopped_run, "run")
    monkeypatch.setattr(plywise.agents.registry, "get_preset", lambda *_: {"target_rate": 0.5})
    assert train_sac("run").config["target_rate"] == plywise.SAC.target_rate
    overrides = {name: x for name, x in OPTIONS.items() if name != "batch_size"}
    with pytest.raises(UsageError, match="batch_size is 32 in the stored configuration"):
        plywise.train("sac", RandomWalkEnv, out="run", resume=True, **overrides)


def test_malformed_files_are_rejected_with_the_reason(stopped_run, caplog):
    record_path = shutil.copytree(stopped_run, Path("run")) / "run.json"
    original_record = json.loads(record_path.read_text())
    for spec in (None, {"players": 1}):
        record_path.write_text(json.dumps(original_record | {"spec": spec}))
        with pytest.raises(UsageError, match="no valid 'spec'"):
            train_sac("run")
    record_path.write_text(json.dumps(original_record))
    Path("run/metrics.jsonl").write_text('{"loss/total": 1}\n')
    assert train_sac("run").history[0]["steps"] == 20
    assert "metrics.jsonl is corrupt" in caplog.text
    Path("deep.toml").write_text("a = " + "[" * 5000 + "]" * 5000)
    with pytest.raises(UsageError, match=r"nested too deeply|recursion"):
        plywise.train("sac", RandomWalkEnv, config="deep.toml")


TASK_SOURCE = """
from probe_envs import CounterEnv
class Task(CounterEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, {reward}, *rest
"""


def test_scores_of_previous_environment_code_are_discarded(caplog):
    Path("task.py").write_text(TASK_SOURCE.format(reward=100.0))
    train_sac("run", "task.py:Task", steps=30)
    Path("task.py").write_text(TASK_SOURCE.format(reward=1.0))
    with pytest.raises(Stopped):
        plywise.resume("run", env="task.py:Task", steps=120, callbacks=make_stop_callback(40))
    assert "code has changed" in caplog.text
    assert plywise.Run("run").summary["best_return"] is None
    assert plywise.load("run").steps == 40
    run = plywise.resume("run", env="task.py:Task")
    assert (run.policy.steps, run.summary["best_return"]) == (120, 8)
    # Rewriting a finished run's files evaluates nothing, so it must keep the scores.
    Path("task.py").write_text(TASK_SOURCE.format(reward=2.0))
    Path("run/summary.json").unlink()
    assert plywise.resume("run", env="task.py:Task").summary["best_return"] == 8


def test_seed_resumes_exactly_after_the_rest_of_its_batch_has_finished():
    pytest.importorskip("gymnax")
    options = {"steps": 400, "num_envs": 2, "log_every": 100, "eval_episodes": 0, "seeds": 2}

    def train_seeds(output_directory, callback):
        plywise.train(
            "a2c", "gymnax/CartPole-v1", out=output_directory, callbacks=callback, **options
        )

    def end_first_seed(row, policy):
        return row["seed"] == 0

    def stop_second_seed(row, policy):
        if row["steps"] >= 200:
            raise Stopped
        return end_first_seed(row, policy)

    train_seeds("uninterrupted", end_first_seed)
    with pytest.raises(Stopped):
        train_seeds("resumed", stop_second_seed)
    plywise.resume("resumed/seed-1")
    assert_same_run("uninterrupted/seed-1", "resumed/seed-1")


@pytest.mark.parametrize(
    ("algorithm", "options", "expected"),
    [
        ("ppo", {"hidden_sizes": (10**6, 10**6)}, "the networks.*lower hidden_sizes"),
        ("ppo", {"rollout_steps": 10**11}, "one rollout.*lower rollout_steps"),
        ("sac", {"batch_size": 2 * 10**9}, "one update.*lower batch_size"),
    ],
)
def test_options_that_cannot_fit_in_memory_are_rejected_by_name(algorithm, options, expected):
    with pytest.raises(UsageError, match=expected):
        plywise.train(algorithm, CounterEnv, out="run", **options)
    assert not Path("run").exists()
