"""Reduces the time that tests spend in XLA. JAX has no public hook for either technique."""

import contextlib
import threading
from collections import OrderedDict
from unittest import mock

import jax
from jax._src import compilation_cache, compiler

from plywise.storage.system_info import enable_compilation_cache

MAX_CACHED_EXECUTABLES = 128
"""Each loaded executable holds hundreds of memory mappings, whose number Linux limits."""


@contextlib.contextmanager
def cache_executables_in_memory():
    """Adds an LRU cache of loaded executables in front of JAX's persistent compilation cache.

    Every run jits new closures, so it would otherwise load each of its programs from disk again,
    which is a third of the time of a short run. Both caches use the same keys.
    """
    enable_compilation_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    read_entry = compilation_cache.get_executable_and_time
    write_entry = compilation_cache.put_executable_and_time
    executables, lock = OrderedDict(), threading.Lock()

    def store_executable(key, executable):
        with lock:
            executables[key] = executable
            executables.move_to_end(key)
            if len(executables) > MAX_CACHED_EXECUTABLES:
                executables.popitem(last=False)

    def read_executable(key, compile_options, backend, devices, host_callbacks):
        # An executable is bound to the Python callbacks that it was loaded with.
        executable, seconds = None if host_callbacks else executables.get(key), 0
        if executable is None:
            executable, seconds = read_entry(key, compile_options, backend, devices, host_callbacks)
        if executable is not None:
            store_executable(key, executable)
        return executable, seconds

    def write_executable(key, module_name, executable, *arguments):
        store_executable(key, executable)
        write_entry(key, module_name, executable, *arguments)

    with mock.patch.multiple(
        compilation_cache,
        get_executable_and_time=read_executable,
        put_executable_and_time=write_executable,
    ):
        yield


@contextlib.contextmanager
def override_optimization_level(level):
    """Compiles at LLVM optimisation level `level`, whatever `XLA_FLAGS` selects."""
    get_default_options = compiler.get_compile_options

    def get_compile_options(*args, **kwargs):
        options = get_default_options(*args, **kwargs)
        options.executable_build_options.debug_options.xla_backend_optimization_level = level
        return options

    with mock.patch.object(compiler, "get_compile_options", get_compile_options):
        yield
