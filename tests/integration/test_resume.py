"""Resuming a run after a stop, a signal, a crash or a corrupt checkpoint."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import probe_envs
import pytest
from assertions import assert_same_run, get_reproducible_metrics
from policy_factories import make_untrained_run
from probe_envs import SMALL_MUZERO, SMALL_SAC, CounterEnv, PgxNim, RandomWalkEnv, make_cli_flags

import plywise
from plywise import RunError, Stopped, UsageError
from plywise.storage import atomic_files
from plywise.storage.run_directory import RunDirectory

COUNTER_ENV_NAME = f"{probe_envs.__file__}:CounterEnv"
RUN_OPTIONS = {"checkpoint_every": 40, "eval_every": 60, "replay_size": 100, "steps": 180}
# Under load, workers="auto" could move an environment that signals this process to a worker.
OPTIONS = SMALL_SAC | RUN_OPTIONS | {"workers": 0}
COMMAND = [sys.executable, "-m", "plywise", "train", "sac"]


def train_sac(env, output_directory, **options):
    return plywise.train("sac", env, out=output_directory, **OPTIONS | options)


def train_muzero(env, output_directory, **options):
    return plywise.train(
        "muzero", env, out=output_directory, **SMALL_MUZERO | RUN_OPTIONS | options
    )


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return train_sac(COUNTER_ENV_NAME, tmp_path_factory.mktemp("reference"), simulator=True).path


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"reanalyse": 0.25, "consistency_weight": 2}),
        (RandomWalkEnv, {"simulator": True, "rollout_steps": 3}),
        (PgxNim, {}),
    ],
)
def test_extended_run_is_bit_identical_to_an_uninterrupted_run(env, options):
    train_muzero(env, "uninterrupted", **options)
    train_muzero(env, "resumed", steps=54, **options)
    Path("resumed").rename("moved")
    plywise.resume("moved", env=None if isinstance(env, str) else env, steps=180)
    assert_same_run("uninterrupted", "moved", compare_metrics=False)


def make_faulty_env_factory(fault, fault_step, env_index=0):
    """Returns a factory whose instance `env_index` injects `fault` at step `fault_step`."""
    created_envs = []

    def make_env():
        created_envs.append(
            CounterEnv(fault=fault, fault_step=fault_step if len(created_envs) == env_index else 0)
        )
        return created_envs[-1]

    return make_env


@pytest.mark.parametrize(
    ("signal_name", "fault_step", "env_index", "steps"),
    [("SIGINT", 25, 0, 50), ("SIGTERM", 3, 2, 60), ("SIGTERM", 20, 2, 180)],
    ids=["while collecting", "in an evaluation", "in the last evaluation"],
)
def test_signal_saves_a_checkpoint_that_resumes_exactly(
    reference_run, signal_name, fault_step, env_index, steps
):
    handler = signal.getsignal(getattr(signal, signal_name))
    with pytest.raises(Stopped, match=f"step {steps}"):
        train_sac(
            make_faulty_env_factory(signal_name, fault_step, env_index), "run", simulator=True
        )
    assert signal.getsignal(getattr(signal, signal_name)) == handler
    assert not plywise.Run("run").summary["finished"]
    with pytest.raises(UsageError, match="steps is the new total"):
        train_sac(make_faulty_env_factory(None, 0), "run", simulator=True, resume=True, steps=10)
    plywise.resume("run", env=COUNTER_ENV_NAME)
    assert_same_run(reference_run, "run")


def test_same_command_resumes_after_sigterm_and_sigkill_and_is_idempotent(reference_run):
    command = [
        *COMMAND,
        COUNTER_ENV_NAME,
        "--out",
        "run",
        "--resume",
        "--simulator",
        *make_cli_flags(OPTIONS),
    ]
    command += ["--steps", "1000000"]

    def start_and_wait_for_checkpoint(min_steps):
        process, deadline = subprocess.Popen(command), time.monotonic() + 120
        while not any(
            int(path.stem) > min_steps for path in Path("run").glob("checkpoints/0*.safetensors")
        ):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        return process

    with start_and_wait_for_checkpoint(0) as process:
        try:
            with pytest.raises(UsageError, match="in use"):
                train_sac(COUNTER_ENV_NAME, "run", resume=True)
        finally:
            process.terminate()
    assert process.returncode == 75
    with start_and_wait_for_checkpoint(plywise.Run("run").summary["steps"] + 100) as process:
        process.kill()

    total_steps = (plywise.Run("run").history[-1]["steps"] // 60 + 2) * 60
    command += ["--steps", str(total_steps), "--json"]
    summary = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert (summary["steps"], summary["finished"]) == (total_steps, True)
    train_sac(COUNTER_ENV_NAME, "uninterrupted", simulator=True, steps=total_steps)
    assert_same_run("uninterrupted", "run")
    assert json.loads(subprocess.run(command, check=True, capture_output=True).stdout) == summary


class SimulatedCrash(BaseException):
    pass


@pytest.mark.parametrize("failing_write_index", [1, 2, 3, 5, 6, 8, 11, 22, 23])
def test_crash_during_a_write_resumes_exactly(reference_run, monkeypatch, failing_write_index):
    fsync_path, written_paths = atomic_files._fsync_path, []

    def fsync_path_or_crash(path):
        if path.is_file():
            written_paths.append(path)
            if len(written_paths) == failing_write_index:
                path.write_bytes(path.read_bytes()[:50])
                raise SimulatedCrash
        fsync_path(path)

    monkeypatch.setattr(atomic_files, "_fsync_path", fsync_path_or_crash)
    with pytest.raises(SimulatedCrash):
        train_sac(COUNTER_ENV_NAME, "run", simulator=True)
    Path("run/.partial").mkdir(exist_ok=True)
    Path("run/.partial/left by a kill").touch()
    if (metrics_path := Path("run/metrics.jsonl")).exists():
        metrics_path.write_text(metrics_path.read_text() + '{"steps": 9')
    train_sac(COUNTER_ENV_NAME, "run", simulator=True, resume=True)
    assert_same_run(reference_run, "run")
    assert not list(Path("run").rglob(".partial"))


def test_full_disk_preserves_the_previous_checkpoint(reference_run):
    train_sac(COUNTER_ENV_NAME, "run", simulator=True, steps=60)
    size = max(path.stat().st_size for path in Path("run/checkpoints").iterdir())
    script = (
        f"import resource, plywise; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}));"
        f"plywise.resume('run', env={COUNTER_ENV_NAME!r}, steps=180)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "RunError: could not write" in process.stderr
    assert len(list(Path("run/checkpoints").iterdir())) == 2
    plywise.resume("run", env=COUNTER_ENV_NAME)
    assert [row["steps"] for row in get_reproducible_metrics("run")] == list(range(20, 181, 20))
    assert_same_run(reference_run, "run", compare_metrics=False)


@pytest.fixture(scope="module")
def shorter_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shorter")
    return train_sac(COUNTER_ENV_NAME, directory, simulator=True, steps=100).path


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: data[:-100], lambda data: b"", lambda data: data[:-900] + b"?" + data[-899:]],
    ids=["truncated", "empty", "one byte changed"],
)
def test_corrupt_checkpoint_falls_back_to_the_previous_one(
    reference_run, shorter_run, caplog, corrupt_bytes
):
    shutil.copytree(shorter_run, "run")
    latest_checkpoint = max(Path("run/checkpoints").iterdir())
    latest_checkpoint.write_bytes(corrupt_bytes(latest_checkpoint.read_bytes()))
    plywise.resume("run", env=COUNTER_ENV_NAME, steps=180)
    assert "is corrupt" in caplog.text
    assert_same_run(reference_run, "run")


def test_run_is_not_restarted_when_every_checkpoint_is_corrupt():
    train_sac(COUNTER_ENV_NAME, "run", steps=60)
    for path in Path("run/checkpoints").iterdir():
        path.write_bytes(b"nothing")
    with pytest.raises(UsageError, match="no checkpoint to continue from"):
        plywise.resume("run", env=COUNTER_ENV_NAME, steps=180)
    assert plywise.load("run", "latest").steps == 60


@pytest.mark.parametrize(
    "simulator", [False, True], ids=["not a simulator", "reconstruction differs"]
)
def test_episode_that_cannot_be_reconstructed_is_truncated(caplog, simulator):
    created_envs = []

    def make_env():
        created_envs.append(RandomWalkEnv(seeded=not simulator))
        return created_envs[-1]

    options = SMALL_MUZERO | {"num_envs": 1, "eval_episodes": 0, "simulator": simulator}
    plywise.train("muzero", make_env, out="run", steps=3, **options)
    previous_checkpoint, _ = RunDirectory("run").load_latest_checkpoint()
    run = plywise.resume("run", env=make_env, steps=5)
    next_checkpoint, _ = RunDirectory("run").load_latest_checkpoint()
    assert "count as truncated" in caplog.text
    assert [env.total_step_count for env in created_envs] == [3, 2 + 3 * simulator]
    # The last fields of a record are the `final` flag and the 3 entries of the action mask.
    assert next_checkpoint["replay/packed_fields"][:, -4].tolist() == [0, 0, 0, 1, 0, 0]
    assert next_checkpoint["replay/observations"][:, 1].tolist() == [0, 1, 2, 3, 0, 1]
    np.testing.assert_array_equal(
        next_checkpoint["replay/observations"][3], previous_checkpoint["collector/observation"][0]
    )
    assert (run.history[-1]["train/games"], run.history[-1]["train/mean_length"]) == (1, 3)


@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_non_finite_value_stops_the_run_and_preserves_earlier_steps(reference_run, fault):
    with pytest.raises(RunError, match=f"non-finite {fault} .* at step 50"):
        train_sac(make_faulty_env_factory(fault, 25, env_index=1), "run", simulator=True)
    checkpoint, metadata = RunDirectory("run").load_latest_checkpoint()
    assert metadata["counters"]["steps"] == 48
    assert all(np.isfinite(array).all() for array in checkpoint.values())
    plywise.resume("run", env=COUNTER_ENV_NAME)
    assert_same_run(reference_run, "run")


def test_non_finite_weights_are_never_saved():
    with pytest.raises(RunError, match=r"non-finite policy/parameters.* at step 22"):
        train_muzero(
            COUNTER_ENV_NAME,
            "run",
            optimizer=optax.scale(np.inf),
            steps=22,
            eval_episodes=0,
            eval_every=5000,
        )
    assert plywise.load("run").steps == 0


def test_non_finite_loss_is_reported_with_its_name_and_step():
    options = {"reward_loss": "squared", "reward_scale": 1e30}
    with pytest.raises(RunError, match=r"non-finite loss/reward .* at step 22"):
        train_muzero(COUNTER_ENV_NAME, "run", **options)
    assert plywise.load("run").act([0]) in (0, 1)


def test_non_finite_search_output_never_reaches_the_environment():
    policy = plywise.load(make_untrained_run("run", "muzero", COUNTER_ENV_NAME, simulations=2))
    policy.weights = policy.weights._replace(
        parameters=jax.tree.map(lambda x: x * np.nan, policy.weights.parameters)
    )
    with pytest.raises(RunError, match="non-finite action"):
        policy.act([0])
