"""Training on a Ray cluster: equivalence to one machine, fault tolerance and invalid input."""

import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
from assertions import assert_same_run
from local_cluster import find_actor_processes, start_local_cluster
from multi_agent_envs import SignallingEnv
from probe_envs import SMALL_MUZERO, CounterEnv, PgxNim, RandomWalkEnv

import plywise
from plywise import RunError, Stopped, UsageError
from plywise.core.agent import Sampling, Schedule
from plywise.storage.run_directory import RunDirectory

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")

SAC_OPTIONS = {
    "hidden_sizes": (8,),
    "batch_size": 8,
    "replay_size": 500,
    "warmup_steps": 12,
    "num_envs": 3,
    "workers": 2,
    "max_staleness": 21,
    "steps": 150,
    "log_every": 30,
    "eval_every": 75,
    "eval_episodes": 3,
    "checkpoint_every": 45,
    "simulator": True,
}


@pytest.fixture(scope="module")
def cluster_head():
    with start_local_cluster(cpus=3) as (address, process):
        yield address, process


@pytest.fixture(scope="module")
def train_on_cluster(cluster_head):
    def train_on_cluster(output_directory, env=CounterEnv, **options):
        return plywise.train(
            "sac", env, out=output_directory, cluster=cluster_head[0], **SAC_OPTIONS | options
        )

    return train_on_cluster


@pytest.fixture(scope="module")
def uninterrupted_run(train_on_cluster, tmp_path_factory):
    return train_on_cluster(tmp_path_factory.mktemp("unbroken"))


def make_one_shot_callback(steps, function):
    """Returns a callback that calls `function` once, when the step count equals `steps`."""
    pending_functions = [function]

    def call_function_once(record, policy):
        if record["steps"] == steps and pending_functions:
            pending_functions.pop()()

    return call_function_once


def sum_metric(run, key):
    return sum(record.get(key, 0) for record in run.history)


@pytest.mark.parametrize(
    ("updates_per_step", "rollout_steps", "max_staleness", "expected"),
    [
        (1, 1, 7, (1, 1)),
        (1, 1, 8, (1, 2)),
        (1, 1, 63, (4, 2)),
        (1, 1, 55, (3, 2)),
        (0.001, 16, 200, (4, 2)),
    ],
)
def test_request_size_and_count_match_expected_values(
    updates_per_step, rollout_steps, max_staleness, expected
):
    from plywise.distributed.remote_collector import compute_pipeline_shape

    schedule = Schedule(rollout_steps, updates_per_step, 0, Sampling(100, 1, 1))
    assert compute_pipeline_shape(schedule, 8 * rollout_steps, max_staleness) == expected
    assert compute_pipeline_shape(
        schedule._replace(sampling=None), 8 * rollout_steps, max_staleness
    ) == (1, 1)


def test_update_ratio_and_staleness_limit_hold_and_episodes_record_worker_and_version(
    uninterrupted_run,
):
    assert (uninterrupted_run.summary["steps"], uninterrupted_run.summary["updates"]) == (150, 138)
    # Rollout batches of 4 iterations with 3 updates each: the last iteration of a batch lags by 7
    # iterations.
    assert max(record["cluster/staleness"] for record in uninterrupted_run.history) == 21
    episode_counts = np.zeros(2)
    for entry in (
        entry for record in uninterrupted_run.history for entry in record.get("workers", ())
    ):
        episode_counts[entry["worker"]] += entry["games"]
        assert entry["mean_return"] == 8
    assert episode_counts.tolist() == [12, 6]
    # The episodes that end in iteration 15 use the weights requested before iteration 8.
    versions = [
        entry for record in uninterrupted_run.history for entry in record["network_versions"]
    ]
    assert [(x["version"], x["games"]) for x in versions] == [
        (n, 3) for n in (0, 12, 36, 60, 84, 108)
    ]
    assert uninterrupted_run.summary["eval_return"] == 8


def test_env_kwargs_reach_the_workers_unchanged(train_on_cluster):
    def make_env(goal, path, table):
        assert (goal, path, table.dtype) == ((0, 3), Path("map.txt"), np.int8)
        return CounterEnv()

    env_kwargs = {"goal": (0, 3), "path": Path("map.txt"), "table": np.ones(2, np.int8)}
    run = train_on_cluster("run", make_env, env_kwargs=env_kwargs, steps=15, workers=1)
    assert run.summary["eval_return"] == 8


def test_workers_use_distinct_episode_seeds(train_on_cluster):
    train_on_cluster("run", RandomWalkEnv, num_envs=2, steps=4, eval_episodes=0, eval_every=5000)
    first_observation, second_observation = RunDirectory("run").load_latest_checkpoint()[0][
        "replay/observations"
    ][:2]
    assert (
        first_observation[1] == second_observation[1] == 0
        and first_observation[0] != second_observation[0]
    )


def test_actor_failures_and_sigterm_do_not_change_the_result(
    train_on_cluster, cluster_head, uninterrupted_run
):
    """Also verifies that a remote replay buffer yields the same batches as a local one."""

    def make_kill_function(actor_name):
        return lambda: find_actor_processes(cluster_head[1], actor_name)[0].kill()

    callbacks = [
        make_one_shot_callback(30, make_kill_function("PlywiseWorker")),
        make_one_shot_callback(60, make_kill_function("PlywiseReplay")),
    ]
    callbacks.append(make_one_shot_callback(120, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    with pytest.raises(Stopped, match=f"resume run --env .* --cluster {cluster_head[0]}"):
        train_on_cluster("run", remote_replay=True, callbacks=callbacks)
    assert len(json.loads(Path("run/run.json").read_text())["sittings"]) == 2
    with pytest.raises(UsageError, match="address is never used automatically"):
        plywise.resume("run", env=CounterEnv)
    plywise.resume("run", env=CounterEnv, cluster=cluster_head[0], remote_replay=False)
    assert_same_run("run", uninterrupted_run)


def test_non_simulator_episodes_are_truncated_when_workers_die_or_change(
    train_on_cluster, cluster_head
):
    def kill_workers():
        for actor in find_actor_processes(cluster_head[1], "PlywiseWorker"):
            actor.kill()

    def make_slow_env():
        """Returns an environment whose step delay limits collection before `kill_workers`."""
        env, step = CounterEnv(length=1000), CounterEnv.step
        env.step = lambda action: time.sleep(0.01) or step(env, action)
        return env

    options = {"simulator": False, "eval_episodes": 0, "eval_every": 5000}
    run = train_on_cluster(
        "run", make_slow_env, callbacks=[make_one_shot_callback(30, kill_workers)], **options
    )
    assert sum_metric(run, "cluster/replaced") == 2
    assert sum_metric(run, "train/games") == 3
    assert run.history[-1]["replay/positions"] == 150 + 3
    plywise.resume("run", env=make_slow_env, cluster=None, steps=180)
    assert sum_metric(run, "train/games") == 6
    assert run.history[-1]["replay/positions"] == 180 + 6
    lengths = [record["train/games"] * record.get("train/mean_length", 0) for record in run.history]
    assert sum(lengths) == 150


def test_only_user_code_and_declared_files_are_sent_to_workers(cluster_head, monkeypatch):
    monkeypatch.setenv("SCALE", "3")
    Path("home").mkdir()
    Path("home/rules.py").write_text("LENGTH = 5")
    Path("home/base_reward.txt").write_text("2")
    Path("home/bonus.txt").write_text("")
    Path("home/secret.txt").write_text("")
    source = """
        import os, pathlib, posix, gymnasium, rules

        def make_env():
            directory = pathlib.Path(__file__).parent
            assert ("secret.txt" in posix.listdir(directory)) != ("plywise-" in str(directory))
            bonus = 1 if (directory / "bonus.txt").exists() else 0
            base_reward = float(pathlib.Path("home/base_reward.txt").read_text())
            base_reward *= int(os.getenv("SCALE", 1))
            env = gymnasium.make("CartPole-v1", max_episode_steps=rules.LENGTH)
            return gymnasium.wrappers.TransformReward(env, lambda reward: base_reward + bonus)
    """
    Path("home/task.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "plywise", "train", "ppo", "home/task.py:make_env", "--json"]
    command += ["--cluster", cluster_head[0], "--workers", "1", "--out", "run", "--steps", "240"]
    command += ["--rollout-steps", "10", "--num-envs", "2", "--log-every", "80"]
    failed_process = subprocess.run(command, capture_output=True, text=True)
    assert failed_process.returncode == 2 and not Path("run").exists()
    assert "base_reward.txt" in failed_process.stderr and "cluster_files" in failed_process.stderr
    command += ["--cluster-files", "home/base_reward.txt"]
    failed_process = subprocess.run(command, capture_output=True, text=True)
    assert failed_process.returncode == 2 and "variable SCALE" in failed_process.stderr
    command[-2:-2] = ["--cluster-variables", "SCALE"]
    failed_process = subprocess.run(command, capture_output=True, text=True)
    assert (
        failed_process.returncode == 2
        and "home/bonus.txt, which exists only" in failed_process.stderr
    )
    process = subprocess.run([*command, "home/bonus.txt"], capture_output=True)
    assert json.loads(process.stdout)["eval_return"] == 35, process.stderr
    for record in plywise.Run("run").history:
        assert (record["train/mean_return"], record["cluster/staleness"]) == (35, 0)


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("alphazero", PgxNim, {"simulations": 3, "steps": 480, "eval_rollouts": 0}),
        ("pi-iw", "maze/corridor", {"simulations": 3, "steps": 200, "eval_episodes": 0}),
        ("maddpg", SignallingEnv, {"steps": 60}),
    ],
)
def test_each_agent_family_collects_on_the_cluster(cluster_head, algorithm, env, options):
    base_options = {"hidden_sizes": (8,), "batch_size": 4, "warmup_steps": 16, "num_envs": 2}
    base_options |= {"updates_per_step": 0.25, "max_staleness": 8, "eval_episodes": 2}
    run = plywise.train(
        algorithm, env, cluster=cluster_head[0], workers=1, **base_options | options
    )
    summary = run.summary
    assert summary["finished"] and summary["updates"] == (summary["steps"] - 16) // 4
    assert 0 < run.history[-1]["cluster/staleness"] <= 8


def test_priorities_and_reanalysis_are_written_back_to_a_remote_replay(cluster_head):
    options = SMALL_MUZERO | {"reanalyse": 0.25, "steps": 80, "eval_episodes": 0, "workers": 1}
    # With one update per iteration, local and remote replay buffers yield the same batches.
    options |= {"updates_per_step": 0.5, "cluster": cluster_head[0], "max_staleness": 4}
    for remote_replay in (False, True):
        plywise.train(
            "muzero", CounterEnv, out=f"{remote_replay}", remote_replay=remote_replay, **options
        )
    local_checkpoint, remote_checkpoint = (
        RunDirectory(name).load_latest_checkpoint()[0] for name in ("False", "True")
    )
    assert len(np.unique(local_checkpoint["replay/priorities/levels/0"])) > 20
    for name in (name for name in local_checkpoint if name.startswith(("replay/", "agent/policy"))):
        np.testing.assert_allclose(
            remote_checkpoint[name], local_checkpoint[name], atol=2e-3, err_msg=name
        )


def test_worker_error_fails_and_saves_the_run(train_on_cluster):
    with pytest.raises(RunError, match="non-finite reward"):
        train_on_cluster("run", lambda: CounterEnv(fault="reward", fault_step=10), workers=1)
    assert plywise.Run("run").summary["steps"] == 24


def test_worker_error_after_the_last_step_is_ignored(train_on_cluster):
    run = train_on_cluster(
        "run", lambda: CounterEnv(fault="reward", fault_step=10), workers=1, steps=24
    )
    assert run.summary["eval_return"] == 8


def test_stop_request_does_not_wait_for_a_hanging_worker(train_on_cluster, monkeypatch):
    monkeypatch.setattr("plywise.distributed.connection.CLOSE_TIMEOUT_SECONDS", 0)
    learner_pid = os.getpid()

    class HangingEnv(CounterEnv):
        def step(self, action):
            os.kill(learner_pid, signal.SIGTERM)
            time.sleep(3600)

    with pytest.raises(Stopped, match="step 0"):
        train_on_cluster("run", HangingEnv, workers=1)


def test_insufficient_cpus_are_rejected_with_the_counts(train_on_cluster):
    with pytest.raises(UsageError, match=r"of 2 .* need 8 CPUs, and the cluster has 3, of which"):
        train_on_cluster("run", worker_cpus=4, cluster_wait=3)
    assert not Path("run").exists()


def test_unresponsive_cluster_is_rejected_after_the_timeout():
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        address = f"127.0.0.1:{unresponsive_server.getsockname()[1]}"
        command = [sys.executable, "-m", "plywise", "train", "ppo", "CartPole-v1", "--out", "run"]
        command += ["--cluster", address, "--workers", "2", "--cluster-wait", "1"]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 2 and f"responded at {address} within 1 s" in process.stderr
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": "local", "workers": 1}, "HOST:PORT"),
        ({"cluster": "ray://127.0.0.1:10001", "workers": 1}, "HOST:PORT"),
        ({"cluster": "auto"}, "number of workers"),
        ({"remote_replay": True}, "no effect without a cluster"),
        (
            {"cluster": "auto", "workers": 1, "max_staleness": 3},
            "no effect on an algorithm without",
        ),
        ({"cluster": "auto", "workers": 1, "cluster_files": ["lost"]}, "lost, which does not"),
        ({"cluster": "auto", "workers": 3, "num_envs": 2}, "at most num_envs"),
    ],
)
def test_invalid_options_are_rejected_before_connecting(options, message):
    with pytest.raises(UsageError, match=message):
        plywise.train("ppo", "CartPole-v1", **options)
