"""Signal handling and lifetime of a worker process."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

from plywise.core.jax_settings import limit_gpu_memory

STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
ORPHAN_GRACE_SECONDS = 2.0
"""The timeout for a worker to close its environments after its parent has died."""
PR_SET_PDEATHSIG = 1


def configure_worker_process(parent_id: int) -> None:
    _ignore_stop_signals()
    limit_gpu_memory(allow_gpu=False)
    threading.Thread(target=_kill_group_when_orphaned, args=(parent_id,), daemon=True).start()
    if sys.platform == "linux":
        _set_orphan_alarm()
        # Otherwise a waking worker preempts the parent before it has sent all requests.
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _ignore_stop_signals() -> None:
    """Ignores `STOP_SIGNALS`: a scheduler signals a whole job, and saving needs the workers."""
    # A handler is reset by exec, whereas SIG_IGN would be inherited.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    worker_id, forking_thread = os.getpid(), threading.local()

    def block_signals() -> None:
        # Python drops a signal that reaches the child before its handlers are reset.
        forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock_signals() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.mask)

    def reset_handlers() -> None:
        if os.getppid() == worker_id:
            for signal_number in (*STOP_SIGNALS, signal.SIGQUIT):
                signal.signal(signal_number, signal.SIG_DFL)
        unblock_signals()

    os.register_at_fork(
        before=block_signals, after_in_parent=unblock_signals, after_in_child=reset_handlers
    )


def _kill_group_when_orphaned(parent_id: int) -> None:
    """Kills the process group, including the environment's children, after the parent dies."""
    while os.getppid() == parent_id:
        time.sleep(0.25)
    time.sleep(ORPHAN_GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _set_orphan_alarm() -> None:
    """Terminates an orphan that hangs in native code with the GIL held, where no Python code runs.

    The kernel sends SIGQUIT when the parent dies. Its handler is libc's `alarm`, which takes the
    signal number, 3, as seconds; SIGALRM then terminates the process. SIGKILL as the parent-death
    signal would leave a responsive worker no time to close a physical system.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGQUIT, libc.alarm)
    libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGQUIT))
