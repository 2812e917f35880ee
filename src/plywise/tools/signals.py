"""Makes SIGTERM and SIGHUP act as Ctrl-C in commands that have no training loop to handle them."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Raises `KeyboardInterrupt` on SIGTERM or SIGHUP within the context.

    A signal that has a handler or is ignored, as SIGHUP is under `nohup`, is not changed.
    """
    process_id = os.getpid()

    def raise_interrupt(signal_number: int, frame: object) -> None:
        if os.getpid() == process_id:
            raise KeyboardInterrupt
        # A forked child inherits this handler, and must still terminate.
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(signal_number) == signal.SIG_DFL:
                    stack.callback(
                        signal.signal, signal_number, signal.signal(signal_number, raise_interrupt)
                    )
        yield
