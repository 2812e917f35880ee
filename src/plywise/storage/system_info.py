"""Information about the host and the JAX runtime: versions, memory and compilation time."""

import contextlib
import os
import platform
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import jax
import platformdirs
import psutil

from plywise.core.devices import get_device
from plywise.core.types import JsonObject
from plywise.storage.cache_repair import enable_cache_repair
from plywise.storage.cgroups import list_memory_limits

PACKAGES = ("plywise", "jax", "jaxlib", "optax", "numpy", "gymnasium", "pgx")


def get_system_info() -> JsonObject:
    """Returns the software versions and hardware description that run.json records."""
    return {
        "python": platform.python_version(),
        "packages": {name: metadata.version(name) for name in PACKAGES},
        "hardware": {
            "platform": platform.platform(),
            "processor": _get_processor_name(),
            "cores": os.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
            "devices": [device.device_kind for device in jax.devices()],
        },
    }


def _get_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()


def get_free_memory(*, on_device: bool = True, shard_count: int = 1) -> int:
    """Returns the free host memory in bytes, limited by free device memory if `on_device`.

    Host memory always applies, because checkpoints are copied through it. `shard_count` is the
    number of devices that share the allocation.
    """
    free_bytes = min(
        [psutil.virtual_memory().available, *(x.free_bytes for x in list_memory_limits())]
    )
    device_statistics = (on_device and get_device().memory_stats()) or {}
    device_bytes = device_statistics.get("bytes_limit", free_bytes)
    return min(free_bytes, shard_count * (device_bytes - device_statistics.get("bytes_in_use", 0)))


def get_memory_capacity() -> int:
    """Returns the smallest memory limit of the host, its cgroups and the device, in bytes."""
    total_bytes = min(
        [psutil.virtual_memory().total, *(x.total_bytes for x in list_memory_limits())]
    )
    return min(total_bytes, (get_device().memory_stats() or {}).get("bytes_limit", total_bytes))


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, keeping any directory that the user has set."""
    enable_cache_repair()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = platformdirs.user_cache_path("plywise") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


class CompileTimer:
    """Measures the wall time of JAX tracing and compilation. Nested spans are counted once."""

    def __init__(self) -> None:
        self.start_time = time.monotonic()
        self._spans: list[tuple[float, float]] = []

    @contextlib.contextmanager
    def record_spans(self) -> Iterator[None]:
        def record_span(event: str, start_time: float, end_time: float, **_: str | int) -> None:
            if event.startswith("/jax/core/compile/"):
                self._spans.append((start_time, end_time))

        jax.monitoring.register_event_time_span_listener(record_span)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_time_span_listener(record_span)

    @property
    def seconds(self) -> float:
        total_seconds = latest_end = 0.0
        for start, end in sorted(self._spans):
            total_seconds += max(0.0, end - max(start, latest_end))
            latest_end = max(latest_end, end)
        return total_seconds
