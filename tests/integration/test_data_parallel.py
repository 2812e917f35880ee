"""Training on four CPU devices. JAX fixes their number at its start, so a subprocess trains."""

import json
import subprocess
import sys
from pathlib import Path

import data_parallel_runs
import jax
import numpy as np
import pytest
from data_parallel_runs import BATCH_SIZE, CASES, DEVICE_COUNT, NUM_ENVS, REPLAY_SIZE

import plywise
from plywise.storage import atomic_files
from plywise.storage.run_directory import RunDirectory

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data_parallel")
    subprocess.run([sys.executable, data_parallel_runs.__file__], cwd=directory, check=True)
    return directory


def read_checkpoint(run: Path):
    return atomic_files.read_arrays(RunDirectory(run).list_checkpoints()[0])[0]


def assert_checkpoints_are_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        if name.startswith(("agent/", "replay/", "collector/")):
            np.testing.assert_allclose(actual[name], expected[name], 1e-3, 1e-4, err_msg=name)


def train_on_one_device(name, **options):
    algorithm, env, case_options = CASES[name]
    return read_checkpoint(plywise.train(algorithm, env, **case_options | options).path)


@pytest.mark.parametrize("name", ["ppo", "host_td3"])
def test_result_equals_that_of_one_device(directory, name):
    assert_checkpoints_are_close(read_checkpoint(directory / name), train_on_one_device(name))


@pytest.mark.parametrize("name", CASES)
def test_each_device_multiplies_only_its_share_of_the_rows(directory, name):
    program = json.loads((directory / f"{name}.json").read_text())
    sizes = {size for shape in program["products"] for size in shape}
    assert BATCH_SIZE // DEVICE_COUNT in sizes and not sizes & {BATCH_SIZE, NUM_ENVS}
    assert (NUM_ENVS // DEVICE_COUNT in sizes) == (name != "host_td3")


@pytest.mark.parametrize("name", ["host_td3", "alphazero"])
def test_no_device_holds_the_whole_replay_buffer(directory, name):
    sizes = json.loads((directory / f"{name}.json").read_text())["leading_sizes"]
    assert REPLAY_SIZE // DEVICE_COUNT in sizes and REPLAY_SIZE not in sizes


def test_a_ppo_update_communicates_only_by_all_reduce(directory):
    assert json.loads((directory / "ppo.json").read_text())["update_collectives"] == ["all-reduce"]


def test_a_simulation_needs_no_communication(directory):
    assert not json.loads((directory / "alphazero.json").read_text())["search_collectives"]


def test_resuming_on_the_same_devices_is_exact(directory):
    expected, actual = (read_checkpoint(directory / name) for name in ("host_td3", "resumed"))
    for name in (name for name in expected if name.startswith(("agent/", "replay/"))):
        np.testing.assert_array_equal(actual[name], expected[name], name)


def test_a_checkpoint_resumes_on_fewer_devices(directory, caplog):
    steps = CASES["host_td3"][2]["steps"]
    run = plywise.resume(directory / "halfway", steps=steps)
    assert "num_devices=4, which this process lacks" in caplog.text
    assert run.config["num_devices"] == len(jax.devices()) < DEVICE_COUNT
    assert_checkpoints_are_close(read_checkpoint(run.path), read_checkpoint(directory / "host_td3"))


def test_indivisible_sizes_are_rejected_with_their_numbers(directory):
    errors = json.loads((directory / "errors.json").read_text())
    assert errors["num_envs"] == (
        "num_envs must be a multiple of num_devices=4, such as 4 or 8; got 6"
    )
    assert errors["batch_size"] == (
        "batch_size must be a multiple of num_devices=4, such as 8 or 12; got 10"
    )
    assert errors["minibatch"].startswith("the minibatch size (num_envs * rollout_steps")
    assert errors["minibatch"].endswith("num_devices=4, such as 68 or 72; got 70")
    assert errors["algorithm"].startswith("num_devices has no effect on pets")
    assert not (directory / "rejected").exists()
