import os
import subprocess
import sys

import gymnasium
import jax
import numpy as np
import pytest

from plywise.cli import main
from plywise.core import devices, jax_settings, prng
from plywise.core.spec import Spec
from plywise.replay.sum_tree import SumTree

SPEC = Spec(
    observation_space=gymnasium.spaces.Discrete(2), action_space=gymnasium.spaces.Discrete(2)
)


@pytest.fixture
def _mock_gpu_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def has_barrier():
    return "barrier" in str(jax.make_jaxpr(lambda: prng.split_update_key(prng.DUMMY_KEY))())


@pytest.mark.usefixtures("_mock_gpu_backend")
def test_cpu_workarounds_follow_the_current_device_and_not_the_default_backend():
    assert not has_barrier()
    assert devices.get_compiler_options(SPEC) == {"xla_gpu_deterministic_ops": True}
    with devices.use_devices(jax.devices("cpu")[:1]):
        assert has_barrier()
        assert "xla_cpu_multi_thread_eigen" in devices.get_compiler_options(SPEC)


@pytest.mark.usefixtures("_mock_gpu_backend")
def test_an_entry_point_uses_the_cpu_unless_the_caller_has_selected_a_device():
    get_platform = jax_settings.apply_jax_settings(devices.get_platform)
    assert (get_platform(), devices.get_platform()) == ("cpu", "gpu")
    with jax.default_device("gpu"):
        assert get_platform() == "gpu"


@pytest.mark.parametrize(("default_backend", "expected"), [("tpu", "tpu"), ("cpu", "gpu")])
def test_another_accelerator_counts_as_a_gpu(monkeypatch, default_backend, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: default_backend)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [backend])
    assert (devices.list_devices("gpu"), devices.list_devices("cpu")) == ([expected], ["cpu"])


def test_a_gpu_run_disables_tf32_unless_the_user_has_chosen_a_precision(monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: "gpu")
    with devices.use_devices(jax.devices()[:1], is_deterministic=False):
        assert jax.config.jax_default_matmul_precision == "highest"
        assert devices.get_compiler_options(SPEC) == {}
    with jax.default_matmul_precision("tensorfloat32"), devices.use_devices(jax.devices()[:1]):
        assert jax.config.jax_default_matmul_precision == "tensorfloat32"


@pytest.mark.usefixtures("_mock_gpu_backend")
def test_duplicate_priorities_do_not_depend_on_their_order_on_a_gpu():
    write_priorities = jax.jit(lambda tree, *values: tree.write_priorities(*values))
    slots, values = np.array([1, 1, 35, -1]), np.float32([2, 3, 4, 50])
    full_tree = write_priorities(SumTree.init(40), slots, np.float32([9, 9, 9, 9]))
    for order in (slice(None), slice(None, None, -1)):
        tree = write_priorities(full_tree, slots[order], values[order])
        assert np.asarray(tree.levels[1])[0, :2].tolist() == [3, 4]


@pytest.mark.parametrize("user_value", [None, "true"])
def test_preallocation_is_off_only_while_the_backends_start(monkeypatch, user_value):
    environment = {jax_settings.PREALLOCATION_VARIABLE: user_value} if user_value else {}
    monkeypatch.setattr(os, "environ", dict(environment))
    observed_values = []
    monkeypatch.setattr(jax, "devices", lambda: observed_values.extend(os.environ.values()))
    devices.init_backends.__wrapped__()
    assert (observed_values, os.environ) == ([user_value or "false"], environment)


@pytest.mark.parametrize(
    ("command", "environment", "expected_platforms"),
    [
        ("serve run", {}, "cpu"),
        ("serve run", {"JAX_DEFAULT_DEVICE": "gpu"}, None),
        ("eval run", {"JAX_PLATFORMS": "cuda"}, "cuda"),
        ("train ppo Task-v0", {}, None),
        ("train ppo Task-v0 --device cpu", {}, "cpu"),
        ("resume run --device=cpu", {}, "cpu"),
    ],
)
def test_only_a_command_that_may_need_a_gpu_creates_its_client(
    monkeypatch, command, environment, expected_platforms
):
    monkeypatch.setattr(os, "environ", dict(environment))
    jax_settings.limit_gpu_memory(allow_gpu=main._may_train_on_gpu(command.split()))
    assert os.environ.get("JAX_PLATFORMS") == expected_platforms
    assert os.environ[jax_settings.PREALLOCATION_VARIABLE] == "false"


@pytest.mark.slow
def test_imports_start_no_backend_and_background_compilation_keeps_the_device():
    script = """if True:
        import jax, numpy, plywise
        from plywise.core import devices
        [getattr(plywise, name) for name in plywise.__all__]
        devices.request_cpu_devices(2)
        _, device = devices.list_devices("cpu")
        with devices.use_devices([device]):
            function = devices.compile_in_background(jax.jit(lambda x: x + 1), numpy.float32(0))
            assert function(numpy.float32(0)).devices() == {device}
    """
    subprocess.run([sys.executable, "-c", script], check=True)
