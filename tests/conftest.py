import gc
import os
import signal
import sys
import tempfile

import pytest
from local_cluster import RAY_ENVIRONMENT

# The compilation cache is shared by all test processes, and separate from the user's cache.
os.environ.setdefault("XDG_CACHE_HOME", tempfile.gettempdir() + "/plywise-test-cache")
# Compilation dominates the test time, so these flags trade run speed for compile speed.
# `XLA_FLAGS= make test` uses the default optimisation level.
FAST_COMPILE_FLAGS = (
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_cpu_experimental_enable_tiling_propagation=false",
    "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000",
)
os.environ.setdefault("XLA_FLAGS", " ".join(FAST_COMPILE_FLAGS))
# Without cached bytecode, every subprocess and Ray worker compiles plywise's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Tracing allocates many long-lived objects, which make frequent garbage collection slow.
gc.set_threshold(100_000)
os.environ.update(RAY_ENVIRONMENT)
# At Ray's default niceness, concurrent tests leave its workers too little CPU time.
os.environ.update(RAY_worker_niceness="0")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# Under nohup, subprocesses would inherit an ignored SIGHUP, and never terminate on it.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_sessionfinish():
    # Excludes live objects from the five garbage collections that pytest runs at exit.
    gc.freeze()


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _cache_executables():
    # Imports JAX, which reads the environment variables above.
    from compilation import cache_executables_in_memory

    with cache_executables_in_memory():
        yield


@pytest.fixture
def _optimize_run_time():
    """For tests that take longer to run their programs than to compile them."""
    from compilation import override_optimization_level

    with override_optimization_level(1):
        yield
