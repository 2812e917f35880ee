"""Starts worker processes, sends them requests, and detects those that die or hang.

A worker is a new interpreter: forking is unsafe once JAX has run, and `multiprocessing` would run
the user's script again. A pipe only ever connects this process to its own child.
"""

import collections
import contextlib
import math
import os
import pickle
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from multiprocessing import connection

from numpy.typing import NDArray

from plywise.core.errors import RunError, Stopped
from plywise.core.spec import Spec
from plywise.envs.guards import call_guard
from plywise.envs.guards.call_guard import POLL_SECONDS
from plywise.envs.guards.instrumentation import Instrumentation
from plywise.envs.workers import server
from plywise.envs.workers.server import Reply, Request
from plywise.envs.workers.shared_memory import SharedRegion, allocate_region, open_anonymous_file

CLOSE_TIMEOUT_SECONDS = 5
TIMEOUT_MARGIN_SECONDS = 1.0


def _describe_exit_status(status: int) -> str:
    if status >= 0:
        return f"with exit code {status}"
    # Real-time signals have no names.
    is_named = -status in signal.Signals
    return f"of {signal.Signals(-status).name}" if is_named else f"of signal {-status}"


def _make_environment_variables() -> dict[str, str]:
    """Returns this process's variables, changed so that JAX takes no GPU memory in a worker."""
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    variables.pop("JAX_PLATFORM_NAME", None)
    return variables


class WorkerPool:
    """The worker processes of one `EnvFactory`, and the memory that they share with it."""

    def __init__(self, instrumentation: Instrumentation):
        self.instrumentation = instrumentation
        self.workers: list[Worker] = []
        self.shared_file = open_anonymous_file()

    def start_workers(self, worker_count: int, serialised_factory: bytes) -> None:
        for _ in range(worker_count):
            self.workers.append(Worker(self))
        # Sent once all are starting, because a large message blocks until the worker reads it.
        for worker in self.workers:
            worker.send_request(Request(None, "load_factory", (serialised_factory,)))

    def allocate_arrays(
        self, templates: Mapping[str, NDArray]
    ) -> tuple[SharedRegion, dict[str, NDArray]]:
        """Returns shared arrays like `templates`, and the region by which a worker maps them."""
        try:
            region = allocate_region(self.shared_file, templates)
            return region, region.map_arrays(self.shared_file.fileno())
        except OSError as error:
            byte_count = sum(array.nbytes for array in templates.values())
            raise RunError(
                f"could not allocate {byte_count:,} bytes of shared memory for the worker "
                f"processes: {error}; reduce num_envs, or set workers to 0"
            ) from error

    def kill_busy_workers(self) -> None:
        for worker in self.workers:
            if worker.is_busy():
                worker.wait_for_exit(0)

    def close(self) -> None:
        """Closes the workers concurrently, and kills any that exceeds `CLOSE_TIMEOUT_SECONDS`."""
        for worker in self.workers:
            worker.close_pipe()
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        for worker in self.workers:
            worker.wait_for_exit(max(0, deadline - time.monotonic()))
        # Closing repeats a write that failed in `allocate_arrays`.
        with contextlib.suppress(OSError):
            self.shared_file.close()


class Worker:
    """The parent's handle to a worker process, which answers its requests in order."""

    def __init__(self, pool: WorkerPool):
        self._pool, self._slice_count = pool, 0
        self._pending_call_counts: collections.deque[int] = collections.deque()
        """For each request without a reply yet, its number of steps and resets."""
        self._pipe, child_pipe = connection.Pipe()
        # `Connection.poll` would create a selector for each call.
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._pipe, selectors.EVENT_READ)
        descriptors = child_pipe.fileno(), pool.shared_file.fileno()
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
            f"import {server.__name__} as server; server.run_worker{(*descriptors, os.getpid())}"
        )
        # A new session delivers Ctrl-C only to the parent, which saves first. The environment's
        # output goes to stderr, because stdout may carry JSON.
        self._process = subprocess.Popen(
            [sys.executable, "-c", program],
            pass_fds=descriptors,
            env=_make_environment_variables(),
            stdin=subprocess.DEVNULL,
            stdout=2,
            start_new_session=True,
        )
        child_pipe.close()

    def open_slice(self, spec: Spec, region: SharedRegion, rows: slice) -> int:
        """Requests instances for the rows `rows` of `region`, and returns their slice index."""
        self.send_request(Request(None, "open_slice", (spec.to_json(), region, rows)))
        self._slice_count += 1
        return self._slice_count - 1

    def send_request(self, request: Request, call_count: int = 0) -> None:
        """Sends `request`. Its timeout is `call_count` times step_timeout, or none for 0."""
        # A plain tuple unpickles without a class lookup.
        message = pickle.dumps(tuple(request))
        self._pending_call_counts.append(call_count)
        # A dead worker is reported by `receive_result`.
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(message)

    def receive_result(self) -> object:
        """Waits for all pending requests. Returns the result of the last, or raises an error."""
        result = None
        while self._pending_call_counts:
            result = None
            if message := self._receive_message():
                reply: Reply = pickle.loads(message)
                for topic, warning in reply.warnings.items():
                    self._pool.instrumentation.warn_once(topic, warning)
                if reply.error:
                    raise reply.error
                result = reply.result
        return result

    def _receive_message(self) -> bytes:
        try:
            if not self._selector.select(POLL_SECONDS):
                self._wait_for_reply()
            message = self._pipe.recv_bytes()
        except EOFError, OSError:
            exit_description = _describe_exit_status(self.wait_for_exit(CLOSE_TIMEOUT_SECONDS))
            raise RunError(
                f"a worker process died {exit_description} while running the environment"
            ) from None
        self._pending_call_counts.popleft()
        return message

    def _wait_for_reply(self) -> None:
        guard, call_count = self._pool.instrumentation.guard, self._pending_call_counts[0]
        timeout_deadline = stop_deadline = math.inf
        if guard.step_timeout and call_count:
            # The worker times each call itself, unless it hangs in native code.
            timeout = call_count * guard.step_timeout + TIMEOUT_MARGIN_SECONDS
            timeout_deadline = time.monotonic() + timeout
        while not self._selector.select(POLL_SECONDS):
            # A process that the worker started may hold the pipe open after its death.
            if self._process.poll() is not None:
                raise EOFError
            current_time = time.monotonic()
            if guard.is_stop_requested():
                stop_deadline = min(stop_deadline, current_time + call_guard.STOP_GRACE_SECONDS)
            if current_time > stop_deadline:
                self._pool.kill_busy_workers()
                raise Stopped
            if current_time > timeout_deadline:
                self._pool.kill_busy_workers()
                raise RunError(
                    "the environment's step or reset did not return within step_timeout="
                    f"{guard.step_timeout:g} seconds, and its worker process was killed"
                )

    def is_busy(self) -> bool:
        return bool(self._pending_call_counts) and not self._selector.select(0)

    def wait_for_exit(self, timeout: float) -> int:
        """Returns the exit status. After `timeout` seconds it kills the worker's process group."""
        try:
            return self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            return self._process.wait()

    def close_pipe(self) -> None:
        self._selector.close()
        self._pipe.close()
