"""Resolves the options `device`, `num_devices` and `deterministic_ops` for this machine."""

import logging
from collections.abc import Callable
from typing import Literal, NamedTuple, TypedDict

import jax

from plywise.agents import registry
from plywise.config.run_config import RunConfig
from plywise.config.run_options import RunOptions
from plywise.config.scaling import Placement
from plywise.core import devices
from plywise.core.agent import Schedule
from plywise.core.devices import Platform
from plywise.core.environment import CompiledEnvironment
from plywise.core.errors import OptionError
from plywise.core.sharding import require_divisible
from plywise.core.spec import Spec
from plywise.core.types import JsonObject, OptionValues
from plywise.envs.factory import EnvFactory
from plywise.training import device_costs
from plywise.training.device_costs import EnvSize

MIN_GPU_SPEEDUP = 2.0
"""`auto` selects the GPU only if it is estimated to be this much faster, as estimates are rough."""

logger = logging.getLogger("plywise")


class DeviceSelection(NamedTuple):
    placement: Placement
    devices: list[jax.Device]
    is_deterministic: bool
    estimates: JsonObject
    """The sizes and estimated durations that `auto` compared, or empty if it compared none."""

    def to_record(self) -> JsonObject:
        """Returns the entry of an invocation in run.json."""
        return {
            "device": self.placement.platform,
            "num_devices": len(self.devices),
            "deterministic_ops": self.is_deterministic,
        } | self.estimates


def start_backends(device: object, num_devices: int) -> None:
    """Starts JAX with the CPU devices that a run needs. Call it before any JAX operation."""
    if device == "cpu":
        devices.request_cpu_devices(num_devices)
    devices.init_backends()


def _list_candidate_platforms(options: RunOptions) -> list[Platform]:
    """Returns the platforms that `options` allow on this machine, the CPU first."""
    start_backends(options.device, options.num_devices)
    if options.device != "auto":
        return [options.device]
    # Virtual CPU devices add no throughput, so they require an explicit `device` of cpu.
    if options.num_devices > 1:
        return ["gpu"]
    platforms: list[Platform] = ["cpu", "gpu"]
    return [platform for platform in platforms if devices.list_devices(platform)]


def _require_devices(platform: Platform, options: RunOptions) -> list[jax.Device]:
    """Returns `options.num_devices` devices of `platform`, or raises `OptionError`."""
    available_devices, device_count = devices.list_devices(platform), options.num_devices
    if len(available_devices) >= device_count:
        return available_devices[:device_count]
    option_name, alternative = "num_devices", f"use at most {len(available_devices)}"
    if not available_devices:
        option_name = "num_devices" if options.device == "auto" else "device"
        fix = "check JAX_PLATFORMS"
        if platform == "gpu":
            fix = "install jax[cuda13], and check CUDA_VISIBLE_DEVICES and JAX_PLATFORMS"
        alternative = f"set device to {'cpu' if platform == 'gpu' else 'gpu'}"
    elif platform == "gpu":
        fix = "check CUDA_VISIBLE_DEVICES"
    else:
        fix = f"JAX has already started, so set JAX_NUM_CPU_DEVICES={device_count} beforehand"
    raise OptionError(
        option_name,
        f"{option_name} is {getattr(options, option_name)}, but JAX finds "
        f"{len(available_devices)} {platform.upper()} devices; {fix}, or {alternative}",
    )


def get_initial_device(options: RunOptions) -> jax.Device:
    """Returns the device on which to open the environment. Raises if a device is missing."""
    return _require_devices(_list_candidate_platforms(options)[0], options)[0]


def select_devices(
    options: RunOptions, source: EnvFactory | Spec, resolve_config: Callable[[Placement], RunConfig]
) -> DeviceSelection:
    """Returns the devices of a run. Without a GPU, nothing is traced.

    `source` is the environment's factory, or the spec of a run without one. `resolve_config`
    returns the run's configuration with the defaults of a placement.
    """
    env, spec = (None, source) if isinstance(source, Spec) else (source.first_env, source.spec)
    platforms = _list_candidate_platforms(options)
    has_jax_env, env_size = isinstance(env, CompiledEnvironment), None
    if isinstance(env, CompiledEnvironment) and "gpu" in platforms:
        env_size = device_costs.measure_env(env)
    platform, estimates = (
        _compare_platforms(resolve_config, spec, env_size)
        if len(platforms) > 1
        else (platforms[0], {})
    )
    is_deterministic = platform == "cpu" or options.deterministic_ops is not False
    has_serial_scatter = platform == "gpu" and env_size and env_size.has_ordered_scatter
    if isinstance(source, EnvFactory) and has_serial_scatter and options.deterministic_ops is None:
        is_deterministic = False
        logger.warning(
            "%s uses scatter operations that deterministic GPU kernels may serialise, so this run "
            "is not bitwise reproducible; set deterministic_ops to choose either behaviour",
            source.name,
        )
    return DeviceSelection(
        Placement(platform, has_jax_env),
        _require_devices(platform, options),
        is_deterministic,
        estimates,
    )


def _compare_platforms(
    resolve_config: Callable[[Placement], RunConfig], spec: Spec, env_size: EnvSize | None
) -> tuple[Platform, JsonObject]:
    """Returns the faster platform, each with its own defaults, and the estimates for the record."""
    cpu_config, gpu_config = (
        resolve_config(Placement(platform, env_size is not None)) for platform in ("cpu", "gpu")
    )
    cpu_flops = gpu_flops = device_costs.count_network_flops(cpu_config.algorithm.build(spec), spec)
    if gpu_config.algorithm.gpu_defaults:
        gpu_flops = device_costs.count_network_flops(gpu_config.algorithm.build(spec), spec)
    cpu_run = device_costs.measure_run(cpu_config, spec, cpu_flops)
    gpu_run = device_costs.measure_run(gpu_config, spec, gpu_flops)
    cpu_seconds = device_costs.estimate_cpu_seconds(cpu_run, env_size)
    gpu_seconds = device_costs.estimate_gpu_seconds(gpu_run, env_size)
    return "gpu" if cpu_seconds > MIN_GPU_SPEEDUP * gpu_seconds else "cpu", {
        "cpu": cpu_run._asdict() | {"estimated_seconds": cpu_seconds},
        "gpu": gpu_run._asdict() | {"estimated_seconds": gpu_seconds},
        "jax_env": env_size and env_size._asdict(),
    }


def check_device_options(config: RunConfig, schedule: Schedule, placement: Placement) -> None:
    """Raises `OptionError` if the algorithm or a size does not suit the current devices."""
    options, algorithm = config.run_options, config.algorithm
    name = registry.get_algorithm_name(algorithm)
    if not (algorithm.family or name in registry.ALGORITHMS):
        options.reject_inactive_options(["precision"], "on the networks of a custom algorithm")
    if not (algorithm.family or schedule.sampling):
        options.reject_inactive_options(["num_devices"], f"on {name}, which trains on one device")
    if placement.has_jax_env and not options.cluster:
        require_divisible(options.num_envs, "num_envs")
    if sampling := schedule.sampling:
        description = "batch_size"
        if sampling.batch_size != algorithm.to_dict().get("batch_size"):
            description = "the number of sequences in a minibatch (batch_size / sequence_length)"
        require_divisible(sampling.batch_size, description)


class DeviceOptions(TypedDict):
    device: Literal["auto"] | Platform
    num_devices: int


def restore_device_options(stored_config: OptionValues, overrides: OptionValues) -> DeviceOptions:
    """Returns `device` and `num_devices` for resuming a run, and starts JAX.

    A value in `overrides` takes priority, except for `auto`. A stored value is reused if this
    machine has the devices, and is otherwise reduced with a warning.
    """
    stored_options, requested_options = (
        RunOptions(**{name: x[name] for name in ("device", "num_devices") if name in x})  # type: ignore[arg-type]
        for x in (stored_config, overrides)
    )
    device = (
        stored_options.device if requested_options.device == "auto" else requested_options.device
    )
    num_devices = stored_options.num_devices if device == stored_options.device else 1
    if has_explicit_count := "num_devices" in overrides:
        num_devices = requested_options.num_devices
    start_backends(device, num_devices)
    if device == "auto":
        return {"device": device, "num_devices": num_devices}
    expected_values = device, num_devices
    if requested_options.device == "auto" and not devices.list_devices(device):
        device = "cpu" if device == "gpu" else "gpu"
    if not has_explicit_count:
        # A divisor of the stored count also divides `num_envs` and the minibatch.
        max_count = (
            max(1, len(devices.list_devices(device))) if device == stored_options.device else 1
        )
        num_devices = max(count for count in range(1, max_count + 1) if num_devices % count == 0)
    if (device, num_devices) != expected_values:
        logger.warning(
            "this run has device=%s and num_devices=%d, which this process lacks; continuing with "
            "device=%s and num_devices=%d",
            *expected_values,
            device,
            num_devices,
        )
    return {"device": device, "num_devices": num_devices}
