"""The decisions for a GPU, on a mock machine whose GPUs are the CPU device under another name."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest

import plywise
from plywise.config.run_config import RunConfig
from plywise.config.spec_resolution import resolve_for_spec
from plywise.core import devices
from plywise.envs.factory import EnvFactory
from plywise.training import device_costs, device_selection

SMALL_RUN = {"num_envs": 2, "rollout_steps": 4, "steps": 8, "hidden_sizes": [], "eval_episodes": 0}


@pytest.fixture
def set_gpu_count(monkeypatch):
    def set_gpu_count(gpu_count):
        counts = {"cpu": 1, "gpu": gpu_count}
        monkeypatch.setattr(devices, "list_devices", lambda x: jax.devices()[:1] * counts[x])

    return set_gpu_count


def select_devices(algorithm, env, **options):
    config = RunConfig.from_options(algorithm, env, options, use_preset=True)
    with EnvFactory(env, {}) as env_factory:
        resolve_config = functools.partial(resolve_for_spec, config, env_factory.spec)
        return device_selection.select_devices(config.run_options, env_factory, resolve_config)


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "expected_platform"),
    [
        ("ppo", "CartPole-v1", {}, "cpu"),
        ("ppo", "CartPole-v1", {"steps": 10**8}, "cpu"),
        ("ppo", "CartPole-v1", {"steps": 10**6, "hidden_sizes": [512, 512]}, "gpu"),
        ("ppo", "CartPole-v1", {"steps": 1000, "hidden_sizes": [512, 512]}, "cpu"),
        ("sac", "Pendulum-v1", {}, "cpu"),
        ("sac", "Pendulum-v1", {"hidden_sizes": [256, 256]}, "gpu"),
        ("muzero", "CartPole-v1", {}, "cpu"),
        ("ppo", "gymnax/CartPole-v1", {"steps": 10**5}, "cpu"),
        ("ppo", "gymnax/CartPole-v1", {"steps": 10**8}, "gpu"),
        ("ppo", "gymnax/CartPole-v1", {"steps": 10**8, "num_envs": 1}, "cpu"),
        ("ppo", "CartPole-v1", {"device": "gpu"}, "gpu"),
        ("ppo", "CartPole-v1", {"num_devices": 2}, "gpu"),
        ("ppo", "gymnax/CartPole-v1", {"steps": 10**8, "device": "cpu"}, "cpu"),
    ],
)
def test_platform_follows_the_size_of_the_run(
    set_gpu_count, algorithm, env, options, expected_platform
):
    set_gpu_count(2)
    assert select_devices(algorithm, env, **options).placement.platform == expected_platform


def test_flops_match_a_count_by_hand(set_gpu_count):
    set_gpu_count(1)
    estimates = select_devices("sac", "Pendulum-v1", hidden_sizes=[8], batch_size=10).estimates
    # The actor maps 3 inputs to 8 units, and those to a mean and a standard deviation.
    assert estimates["cpu"]["action_flops"] == 2 * (3 * 8 + 8 * 2)
    assert estimates["cpu"]["update_flops"] == 80 * (10 * 2) * 3


def test_each_platform_is_estimated_with_its_own_default_network(set_gpu_count):
    set_gpu_count(1)
    estimates = select_devices("flash-sac", "Pendulum-v1").estimates
    assert estimates["cpu"]["action_flops"] == 2 * 128 * (3 + 128 + 2)
    # Each of the 2 residual blocks has 2 layers of 128 * 512 weights.
    assert estimates["gpu"]["action_flops"] == 2 * 128 * (3 + 4 * 512 + 2)


@pytest.mark.parametrize(
    ("write", "is_ordered"),
    [
        (lambda x, indices: x.at[indices].set(1.0), True),
        (lambda x, indices: x.at[indices].add(1.0), True),
        (lambda x, indices: x.at[indices].max(1.0), False),
        (lambda x, indices: x.at[indices[0]].set(1.0), False),
        (lambda x, indices: x.astype(int).at[indices].add(1), False),
    ],
)
def test_scatters_that_depend_on_their_order_are_found(write, is_ordered):
    jaxpr = jax.make_jaxpr(jax.jit(write))(jnp.zeros(3), jnp.zeros(2, int))
    assert device_costs.measure_step(jaxpr.jaxpr).has_ordered_scatter == is_ordered


@pytest.mark.parametrize(
    ("has_scatter", "option", "expected"),
    [(False, None, True), (True, None, False), (True, True, True), (False, False, False)],
)
def test_gpu_is_deterministic_unless_the_environment_scatters(
    set_gpu_count, monkeypatch, caplog, has_scatter, option, expected
):
    set_gpu_count(1)
    env_size = device_costs.EnvSize(1, 1, has_scatter)
    monkeypatch.setattr(device_costs, "measure_env", lambda _: env_size)
    selection = select_devices("ppo", "gymnax/CartPole-v1", device="gpu", deterministic_ops=option)
    assert selection.is_deterministic == expected
    assert ("not bitwise reproducible" in caplog.text) == (has_scatter and option is None)


@pytest.mark.parametrize(
    ("gpu_count", "options", "message"),
    [
        (0, {"device": "gpu"}, "device is gpu, but JAX finds 0 GPU devices; install"),
        (2, {"num_devices": 4}, "num_devices is 4, but JAX finds 2 GPU devices; .* at most 2$"),
        (0, {"num_devices": 4}, "num_devices is 4, but JAX finds 0 GPU .* set device to cpu"),
        (0, {"num_devices": 4, "device": "cpu"}, "1 CPU devices; .* JAX_NUM_CPU_DEVICES=4"),
        (2, {"num_devices": 2, "compile": False}, "num_devices has no effect without compile"),
    ],
)
def test_missing_devices_are_rejected_before_any_file_is_written(
    set_gpu_count, tmp_path, gpu_count, options, message
):
    set_gpu_count(gpu_count)
    with pytest.raises(plywise.UsageError, match=message):
        plywise.train("ppo", "CartPole-v1", out="run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("gpu_count", "overrides", "expected", "warns"),
    [
        (8, {}, ("gpu", 4), False),
        (8, {"device": "auto"}, ("gpu", 4), False),
        (3, {}, ("gpu", 2), True),
        (0, {}, ("cpu", 1), True),
        (8, {"device": "cpu"}, ("cpu", 1), False),
        (8, {"num_devices": 8}, ("gpu", 8), False),
        (0, {"device": "gpu", "num_devices": 4}, ("gpu", 4), False),
    ],
)
def test_stored_devices_are_reused_or_reduced(
    set_gpu_count, caplog, gpu_count, overrides, expected, warns
):
    set_gpu_count(gpu_count)
    options = device_selection.restore_device_options(
        {"device": "gpu", "num_devices": 4}, overrides
    )
    assert (options["device"], options["num_devices"]) == expected
    assert ("which this process lacks" in caplog.text) == warns


@pytest.mark.slow
def test_decision_is_recorded_and_reused_and_a_gpu_run_resumes_without_one(
    set_gpu_count, monkeypatch
):
    train = functools.partial(plywise.train, "ppo", "gymnax/CartPole-v1", out="run", resume=True)
    set_gpu_count(1)
    with monkeypatch.context() as patch:
        patch.setattr(device_selection, "MIN_GPU_SPEEDUP", 0)
        assert train(**SMALL_RUN).config["device"] == "gpu"
    assert train(**SMALL_RUN | {"steps": 16}).config["device"] == "gpu"
    set_gpu_count(0)
    run = plywise.resume("run", steps=24)
    assert (run.config["device"], run.summary["steps"]) == ("cpu", 24)
    invocations = json.loads((run.path / "run.json").read_text())["sittings"]
    placements = [invocation["placement"] for invocation in invocations]
    assert [placement["device"] for placement in placements] == ["gpu", "gpu", "cpu"]
    assert placements[0]["gpu"]["estimated_seconds"] > placements[0]["cpu"]["estimated_seconds"]


@pytest.mark.slow
def test_resuming_keeps_the_scaled_values_although_steps_changes():
    options = {"num_envs": 128, "hidden_sizes": [], "eval_episodes": 0, "resume": True}
    train = functools.partial(plywise.train, "a2c", "gymnax/CartPole-v1", out="run", **options)
    config = train(steps=256).config
    assert config["rollout_steps"] == 2
    assert train(steps=1024).config == config | {"steps": 1024}
