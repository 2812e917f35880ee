"""The device that a thread computes on, its compiler options, and background compilation.

JAX's default backend is the GPU whenever there is one, even for a run on the CPU. Code that depends
on the device therefore calls `get_platform` or `uses_cpu_kernels`, never `jax.default_backend`.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jax
from jaxtyping import PyTree

from plywise.core.jax_settings import PREALLOCATION_VARIABLE
from plywise.core.sharding import count_shards, use_mesh
from plywise.core.spec import Spec

Platform = Literal["cpu", "gpu"]
type CompilerOptions = dict[str, str | int | bool]

SMALL_OBSERVATION_SIZE, LARGE_OBSERVATION_SIZE = 64, 4096
"""A small observation is rarely an image, whose convolutions reuse each parameter many times."""
LARGE_GRADIENT_COST = 2**24
YNN_FUSION_TYPES = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
"""The operations that YNNPACK runs: XLA's default except convolutions, which Eigen runs faster."""

_IS_DETERMINISTIC = contextvars.ContextVar("is_deterministic", default=True)
_NULL_CONTEXT = contextlib.nullcontext()


@functools.cache
def init_backends() -> None:
    """Creates JAX's clients without GPU preallocation, unless the user has configured that.

    Unless the user has set their number, it requests two CPU devices for `core.task_parallelism`.
    JAX creates all clients at its first operation, so a later call has no effect.
    """
    has_device_count = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not has_device_count:
        request_cpu_devices(2)
    is_configured = PREALLOCATION_VARIABLE in os.environ
    os.environ.setdefault(PREALLOCATION_VARIABLE, "false")
    try:
        jax.devices()
    finally:
        if not is_configured:
            del os.environ[PREALLOCATION_VARIABLE]


def request_cpu_devices(device_count: int) -> None:
    """Splits the CPU into at least `device_count` devices, unless JAX has already started."""
    if device_count > max(1, jax.config.values["jax_num_cpu_devices"]):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", device_count)


def list_devices(platform: Platform) -> list[jax.Device]:
    """Returns this process's devices of `platform`, if any, with the default device first.

    If JAX's default backend is another accelerator, such as a TPU, "gpu" selects that.
    """
    init_backends()
    is_default_accelerator = platform == "gpu" and jax.default_backend() != "cpu"
    try:
        devices = jax.local_devices(
            backend=jax.default_backend() if is_default_accelerator else platform
        )
    except RuntimeError:
        return []
    return sorted(devices, key=lambda device: device != jax.config.jax_default_device)


def get_device() -> jax.Device:
    """Returns the device on which this thread runs a program whose inputs are uncommitted."""
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        init_backends()
        return jax.local_devices(backend=device)[0]
    return device


def get_platform() -> str:
    """Returns the platform of `get_device`. JAX traces a function again if that device changes."""
    device = jax.config.jax_default_device
    if device is None:
        init_backends()
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform


def uses_cpu_kernels() -> bool:
    """Returns whether the program being traced is for one CPU device.

    XLA cannot partition the CPU workarounds, so several CPU devices run the code of a GPU.
    """
    return get_platform() == "cpu" and count_shards() == 1


def prevent_fusion[Tree](tree: Tree) -> Tree:
    """Returns `tree`. On a CPU, XLA then materialises it, and does not fuse it into consumers."""
    return jax.lax.optimization_barrier(tree) if uses_cpu_kernels() else tree


@contextlib.contextmanager
def use_devices(devices: Sequence[jax.Device], *, is_deterministic: bool = True) -> Iterator[None]:
    """Makes this thread compute on the first of `devices`, and shard batches across all of them.

    On a GPU, float32 products are not rounded to TF32, unless the user has set
    `jax_default_matmul_precision`. `is_deterministic` applies to `get_compiler_options`.
    """
    with contextlib.ExitStack() as stack:
        # Where the CPU is already the default, setting it would only invalidate cached traces.
        if devices[0] != get_device() or get_platform() != "cpu":
            stack.enter_context(jax.default_device(devices[0]))
        if get_platform() != "cpu" and jax.config.jax_default_matmul_precision is None:
            stack.enter_context(jax.default_matmul_precision("highest"))
        stack.enter_context(use_mesh(devices))
        stack.callback(_IS_DETERMINISTIC.reset, _IS_DETERMINISTIC.set(is_deterministic))
        yield


def use_cpu_by_default() -> contextlib.AbstractContextManager[object]:
    """Returns a context that selects the CPU, unless `jax.default_device` is set."""
    if jax.config.jax_default_device is not None or get_platform() == "cpu":
        return _NULL_CONTEXT
    # `JAX_PLATFORMS` may exclude the CPU.
    return jax.default_device(next(iter(list_devices("cpu")), None))


def get_compiler_options(
    spec: Spec, gradient_cost: int = 0, *, has_nested_loops: bool = False
) -> CompilerOptions:
    """Returns the XLA options for the current device.

    On a GPU they select deterministic kernels, which exact resuming needs. On a CPU they limit
    multithreading unless the observations are large.

    `gradient_cost` is the parameter count times the batch size, or 0 if no gradient is computed. On
    a CPU, XLA splits even small operations across threads, and waking the threads takes longer than
    the computation. Large matrix multiplications use a library that runs on all cores regardless of
    these options, except for some in the backward pass.

    With `has_nested_loops`, loop-invariant code is not hoisted on a CPU. Hoisting reruns all of
    XLA's simplification passes for each level of nesting, and splits the code into more kernels.
    """
    if get_platform() != "cpu":
        return {"xla_gpu_deterministic_ops": True} if _IS_DETERMINISTIC.get() else {}
    observation_size = spec.observations.size
    options: CompilerOptions = {"xla_cpu_prefer_vector_width": 512}
    if observation_size >= SMALL_OBSERVATION_SIZE:
        options["xla_cpu_experimental_ynn_fusion_type"] = YNN_FUSION_TYPES
    if observation_size >= LARGE_OBSERVATION_SIZE:
        return options
    return options | {
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner"
        + ",while-loop-invariant-code-motion" * has_nested_loops,
        "xla_cpu_multi_thread_eigen": observation_size >= SMALL_OBSERVATION_SIZE
        or gradient_cost >= LARGE_GRADIENT_COST,
    }


def _compile_at_first_call(function: jax.stages.Wrapped) -> Callable[..., PyTree]:
    """Compiles `function` once, and moves later arguments to the shardings of the first ones."""
    executable: jax.stages.Compiled | None = None

    def call_compiled(*values: PyTree) -> PyTree:
        nonlocal executable
        executable = executable or function.lower(*values).compile()
        try:
            return executable(*values)
        except ValueError:
            return executable(*jax.device_put(values, executable.input_shardings[0]))
        except TypeError:
            return function(*values)

    return call_compiled


def compile_in_background(
    function: jax.stages.Wrapped, *arguments: PyTree
) -> Callable[..., PyTree]:
    """Starts to compile the jitted `function` for the shapes and dtypes of `arguments`.

    It is traced now and compiled on another thread, so the caller can trace its next program on a
    second core. The first call waits for that thread. Unlike `jax.jit`, the result does not
    recompile when a weakly typed array, such as an initial value, is replaced by a computed one.

    Tracing fixes the device, so the other thread needs none of this thread's settings. With several
    devices, `function` is compiled at its first call, for the shardings of those arguments.
    """
    if jax.config.jax_disable_jit:
        return function
    if count_shards() > 1:
        return _compile_at_first_call(function)
    executor = ThreadPoolExecutor(1)
    get_compiled = functools.cache(executor.submit(function.lower(*arguments).compile).result)
    executor.shutdown(wait=False)

    def call_compiled(*values: PyTree) -> PyTree:
        try:
            return (function if jax.config.jax_disable_jit else get_compiled())(*values)
        except TypeError:
            # A custom agent may change a dtype in its state, which requires another program.
            return function(*values)

    return call_compiled
