"""Turns an environment's `sys.exit`, or a call that does not return, into an exception.

A watchdog thread compares the start time of the current call with its deadline, and signals the
main thread, so a call itself costs no system call. Python runs signal handlers only between
bytecodes: native code that hangs can be ended only in a worker process.
"""

import contextlib
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from plywise.core.errors import RunError, Stopped

STOP_GRACE_SECONDS = 5.0
"""The time for which a call may continue after a stop request."""
POLL_SECONDS = 0.2
INTERRUPT_SIGNAL = signal.SIGVTALRM
"""Environments use SIGALRM for their own timeouts, and schedulers use SIGUSR1 and SIGUSR2."""

_previous_handlers: list[Callable[[int, FrameType | None], object] | int | None] = []
"""One handler per running watchdog. The first is restored last, in whatever order they end."""


class _Interrupt(BaseException):
    """Not an `Exception`, so that a retry loop in the environment does not catch it."""


def describe_exit(error: SystemExit) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"called sys.exit({error.code!r}) ({frame.filename}, line {frame.lineno})"


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_subprocess_interruption(error: BaseException) -> bool:
    """Returns whether `error` may result from a signal to the environment's subprocesses.

    Their pipes then break, or `AsyncVectorEnv` raises a `KeyboardInterrupt` with the child's as its
    argument. One without arguments is a second Ctrl-C, which must exit without saving.
    """
    return bool(error.args) or not isinstance(error, KeyboardInterrupt)


def _interrupt_overdue_call(signal_number: int, frame: FrameType | None) -> None:
    # The call may have returned since the signal was sent, or may run on another thread.
    for outer_frame, _ in traceback.walk_stack(frame):
        is_guard = (
            outer_frame.f_code.co_qualname == "CallGuard.wrap_function.<locals>.call_with_guard"
        )
        if is_guard and outer_frame.f_locals["self"].is_overdue():
            raise _Interrupt


class CallGuard:
    """Guards the calls to all instances of one environment, which run one at a time."""

    def __init__(self, step_timeout: float | None):
        self.step_timeout = step_timeout
        self.is_stop_requested: Callable[[], bool] = lambda: False
        self._call_start = self._stop_time = math.inf
        self._process_id = os.getpid()

    def wrap_function[T](self, function: Callable[..., T], method_name: str) -> Callable[..., T]:
        """Returns `function` with the guard. Errors refer to it as `method_name`."""

        def call_with_guard(*arguments: object) -> T:
            try:
                try:
                    self._call_start = time.monotonic()
                    return function(*arguments)
                finally:
                    self._call_start = math.inf
            except SystemExit as error:
                # A child that the environment forked must exit, instead of continuing to save the
                # run.
                if os.getpid() != self._process_id:
                    raise
                raise RunError(f"the environment's {method_name} {describe_exit(error)}") from error
            except (EOFError, ConnectionError, KeyboardInterrupt) as error:
                if self.is_stop_requested() and _is_subprocess_interruption(error):
                    raise Stopped from None
                raise
            except _Interrupt as error:
                self._call_start = math.inf
                if self.is_stop_requested():
                    raise Stopped from None
                frame = traceback.extract_tb(error.__traceback__)[-2]
                raise RunError(
                    f"the environment's {method_name} did not return within step_timeout="
                    f"{self.step_timeout:g} seconds ({frame.filename}, line {frame.lineno})"
                ) from error

        return call_with_guard

    def is_overdue(self) -> bool:
        timeout_deadline = self._call_start + (self.step_timeout or math.inf)
        stop_deadline = max(self._call_start, self._stop_time) + STOP_GRACE_SECONDS
        return time.monotonic() > min(timeout_deadline, stop_deadline)

    def _watch_calls(self, shutdown_event: threading.Event, main_thread_id: int) -> None:
        while not shutdown_event.wait(min(POLL_SECONDS, (self.step_timeout or math.inf) / 4)):
            if self._stop_time == math.inf and self.is_stop_requested():
                self._stop_time = time.monotonic()
            if self.is_overdue():
                signal.pthread_kill(main_thread_id, INTERRUPT_SIGNAL)

    @contextlib.contextmanager
    def run_watchdog(self) -> Iterator[None]:
        """Runs the watchdog thread within the context, which must be entered on the main thread."""
        _previous_handlers.append(signal.signal(INTERRUPT_SIGNAL, _interrupt_overdue_call))
        shutdown_event = threading.Event()
        watchdog = threading.Thread(
            target=self._watch_calls, args=(shutdown_event, threading.get_ident()), daemon=True
        )
        watchdog.start()
        try:
            yield
        finally:
            shutdown_event.set()
            watchdog.join()
            signal.signal(INTERRUPT_SIGNAL, _previous_handlers.pop() or signal.SIG_DFL)
