"""Converts SIGINT, SIGTERM and SIGHUP into a stop request that the training loop polls."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from plywise.core.errors import Stopped
from plywise.training.monitoring.progress import show_notice

_previous_handlers: dict[
    signal.Signals, Callable[[int, FrameType | None], object] | int | None
] = {}
"""The signal handlers that the outermost active `StopRequest` has replaced."""
_fork_state = threading.local()


def _block_signals() -> None:
    """Blocks the handled signals during a fork, until the child has restored its handlers."""
    _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _previous_handlers)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork_state.mask)


def _restore_handlers() -> None:
    while _previous_handlers:
        signal.signal(*_previous_handlers.popitem())


# A process forked by an environment must not inherit the handlers, or it would ignore SIGTERM.
os.register_at_fork(after_in_child=_restore_handlers)
os.register_at_fork(
    before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_unblock_signals
)


def _discard_output_to_closed_terminal() -> None:
    """Redirects closed stdout and stderr to /dev/null, so `OSError` cannot prevent the save."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class StopRequest:
    """A flag that signal handlers set, and that training checks at safe points."""

    def __init__(self) -> None:
        self.is_requested = False

    def raise_if_requested(self) -> None:
        if self.is_requested:
            raise Stopped

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        # A second SIGINT interrupts an environment that hangs. A repeated SIGTERM does not, because
        # job schedulers routinely send several.
        if self.is_requested and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.is_requested = True
        if signal_number == signal.SIGHUP:
            _discard_output_to_closed_terminal()
        notice = "plywise: stopping to save; Ctrl-C again exits without saving"
        if signal_number == signal.SIGINT and not show_notice(notice):
            # `print` is not reentrant, and the signal may have interrupted it.
            os.write(2, f"\n{notice}\n".encode())

    @contextlib.contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Handles SIGINT, SIGTERM and SIGHUP in the context, then restores previous handlers."""
        # Python delivers signals to the main thread only.
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        # Under nohup, SIGHUP is ignored and the run must continue.
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            signal_numbers.append(signal.SIGHUP)
        previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in signal_numbers
        }
        is_outermost = not _previous_handlers
        if is_outermost:
            _previous_handlers.update(previous_handlers)
        try:
            yield
        finally:
            if is_outermost:
                _previous_handlers.clear()
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
