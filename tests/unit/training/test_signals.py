"""Signals during a run, and in the processes that its environment forks."""

import multiprocessing
import os
import signal
import time

import pytest

from plywise.training.signals import StopRequest


def test_sighup_requests_a_stop_unless_it_is_ignored():
    with (stop_request := StopRequest()).install_handlers():
        os.kill(os.getpid(), signal.SIGHUP)
    assert stop_request.is_requested
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with (stop_request := StopRequest()).install_handlers():
            os.kill(os.getpid(), signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert not stop_request.is_requested


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_terminates_immediately_on_sigterm():
    with (stop_request := StopRequest()).install_handlers():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        child.start()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM and not stop_request.is_requested
