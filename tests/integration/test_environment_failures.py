"""Environments that exit, hang, fork or are killed, in the main process and in workers."""

import concurrent.futures
import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from probe_envs import SMALL_ON_POLICY, CounterEnv
from probe_games import Nim

import plywise
from plywise import RunError, UsageError
from plywise.core.errors import Stopped
from plywise.envs.factory import EnvFactory
from plywise.envs.guards import call_guard

TIMEOUT_SECONDS = 60


def run_infinite_retry_loop():
    while True:
        try:
            time.sleep(TIMEOUT_SECONDS)
        except Exception:
            continue


def hang_holding_gil():
    Path("hanging").write_text(str(os.getpid()))
    # PyDLL holds the GIL, and a signal does not interrupt a deadlock on a mutex.
    mutex = ctypes.create_string_buffer(128)
    libc = ctypes.PyDLL(None)
    libc.pthread_mutex_init(mutex, None)
    for _ in range(2):
        libc.pthread_mutex_lock(mutex)


def exit_with_code_zero():
    sys.exit(0)


def terminate_forked_child():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(TIMEOUT_SECONDS,))
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM


class FailingEnv(CounterEnv):
    """Calls `failure_callback` in `method`, once it has taken `failure_step` steps."""

    def __init__(self, failure_callback, method="step", failure_step=0):
        super().__init__()
        self.failure_callback, self.method, self.failure_step = (
            failure_callback,
            method,
            failure_step,
        )
        self.inject_failure("__init__")

    def inject_failure(self, method):
        if method == self.method and self.total_step_count >= self.failure_step:
            self.failure_callback()

    def reset(self, **kwargs):
        self.inject_failure("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self.inject_failure("step")
        return super().step(action)

    def close(self):
        self.inject_failure("close")


def step_hanging_worker():
    step_host_env(EnvFactory(FailingEnv, {"failure_callback": hang_holding_gil}, workers=1))


def step_host_env(env_factory):
    vector_env = env_factory.make_vector_env(1)
    vector_env.reset([0])
    return vector_env.step(np.zeros(1, np.int32))


@pytest.mark.parametrize("workers", [0, 1])
def test_sys_exit_in_step_saves_and_fails_the_run(workers):
    with pytest.raises(RunError, match=r"step called sys.exit\(0\) \(.*test_environment_failures"):
        plywise.train(
            "a2c",
            lambda: FailingEnv(exit_with_code_zero, failure_step=6),
            workers=workers,
            out="run",
            **SMALL_ON_POLICY,
        )
    assert plywise.load("run").steps == 8


@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_sys_exit_fails_evaluate_and_check(method):
    def make_env():
        return FailingEnv(exit_with_code_zero, method)

    with pytest.raises(RunError, match=r"called sys.exit\(0\)"):
        plywise.evaluate(lambda _: 0, make_env)
    report = plywise.check(make_env, steps=5)
    assert not report.ok and "sys.exit(0)" in str(report.findings)


def test_sys_exit_in_close_preserves_the_result(caplog):
    result = plywise.evaluate(lambda _: 0, lambda: FailingEnv(exit_with_code_zero, "close"))
    assert result.mean == 8 and "close called sys.exit(0)" in caplog.text


def test_sys_exit_in_a_game_is_an_error():
    class ExitingGame(Nim):
        def play(self, state, move):
            sys.exit(3)

    with pytest.raises(RunError, match=r"move called sys.exit\(3\)"):
        EnvFactory(ExitingGame, {})


@pytest.mark.parametrize(
    ("failure_callback", "method", "workers", "message"),
    [
        (run_infinite_retry_loop, "step", 0, "step did not return within step_timeout=0.3 seconds"),
        (run_infinite_retry_loop, "reset", 0, "reset did not return"),
        (run_infinite_retry_loop, "step", 1, r"step did not return.*test_environment_failures"),
        (hang_holding_gil, "reset", 1, "step_timeout=0.3 seconds, and its worker process was"),
    ],
)
def test_step_timeout_interrupts_a_call(failure_callback, method, workers, message):
    children, handler = set(psutil.Process().children()), signal.getsignal(signal.SIGVTALRM)
    with (
        pytest.raises(RunError, match=message),
        EnvFactory(
            lambda: FailingEnv(failure_callback, method), {}, workers=workers, step_timeout=0.3
        ) as env_factory,
    ):
        step_host_env(env_factory)
    assert set(psutil.Process().children()) <= children
    assert signal.getsignal(signal.SIGVTALRM) == handler


def test_step_timeout_is_rejected_where_unsupported():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(EnvFactory, CounterEnv, {}, step_timeout=1)
    with pytest.raises(UsageError, match="only on the main thread"):
        future.result()
    with pytest.raises(UsageError, match="cannot interrupt the search of alphazero"):
        plywise.train("alphazero", CounterEnv, step_timeout=1)
    with pytest.raises(UsageError, match="step_timeout has no effect"):
        EnvFactory("pgx/tic_tac_toe", {}, step_timeout=1)


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_request_interrupts_a_hanging_call(workers, monkeypatch):
    monkeypatch.setattr(call_guard, "STOP_GRACE_SECONDS", 0.1)

    def sleep_until_timeout():
        Path("hanging").touch()
        time.sleep(TIMEOUT_SECONDS)

    with (
        pytest.raises(Stopped),
        EnvFactory(lambda: FailingEnv(sleep_until_timeout), {}, workers=workers) as env_factory,
    ):
        env_factory.watch_stop_request(Path("hanging").exists)
        step_host_env(env_factory)


@pytest.mark.skipif(sys.platform != "linux", reason="needs real-time signals")
def test_worker_killed_by_a_real_time_signal_is_reported():
    signal_number = signal.SIGRTMIN + 1
    kwargs = {"failure_callback": lambda: os.kill(os.getpid(), signal_number)}
    with (
        pytest.raises(RunError, match=f"worker process died of signal {signal_number}"),
        EnvFactory(FailingEnv, kwargs, workers=1) as env_factory,
    ):
        step_host_env(env_factory)


def test_worker_can_terminate_a_forked_child_and_forwards_warnings_to_the_logger(caplog):
    generator = np.random.default_rng()

    class ForkingEnv(CounterEnv):
        def step(self, action):
            terminate_forked_child()
            return super().step(int(generator.integers(2)))

    def make_env():
        env = ForkingEnv()
        env.generator = generator
        return env

    with EnvFactory(make_env, {}, workers=1) as env_factory:
        assert step_host_env(env_factory).rewards.tolist() == [[1.0]]
    assert "ForkingEnv.generator" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="needs the parent-death signal")
def test_worker_hanging_in_native_code_exits_with_its_parent():
    program = (
        f"import sys; sys.path[:] = {sys.path!r}\n"
        f"from {__name__} import step_hanging_worker\n"
        "step_hanging_worker()"
    )
    marker = Path("hanging")
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        while parent.poll() is None and not (marker.exists() and marker.read_text()):
            time.sleep(0.05)
        worker = psutil.Process(int(marker.read_text()))
        parent.kill()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.05)
        is_alive = worker.status() != psutil.STATUS_ZOMBIE
        worker.kill()
        assert not is_alive


def test_sigterm_saves_a_run_whose_worker_hangs(monkeypatch):
    monkeypatch.setattr(call_guard, "STOP_GRACE_SECONDS", 0.1)

    def signal_parent_and_hang():
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(TIMEOUT_SECONDS)

    with pytest.raises(Stopped, match="stopped at step 8 and saved"):
        plywise.train(
            "a2c",
            lambda: FailingEnv(signal_parent_and_hang, failure_step=6),
            workers=1,
            out="run",
            **SMALL_ON_POLICY,
        )
    assert plywise.load("run").steps == 8


def test_step_timeout_during_evaluation_saves_and_fails_the_run():
    kwargs = {"env_kwargs": {"failure_step": 10**6}, "eval_env_kwargs": {"failure_step": 3}}
    with pytest.raises(RunError, match=r"step did not return within step_timeout=0\.5"):
        plywise.train(
            "a2c",
            lambda failure_step: FailingEnv(run_infinite_retry_loop, failure_step=failure_step),
            step_timeout=0.5,
            out="run",
            **SMALL_ON_POLICY | kwargs,
        )
    assert plywise.load("run").steps == 24
