"""The wake-up between processes."""

import signal
import threading

import pytest

from convforge_server.bell import FolderBell


def test_a_waiting_listener_sees_a_signal_that_would_restart_a_read(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, interrupt)
    signal.siginterrupt(signal.SIGUSR1, False)
    sender = threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    try:
        with FolderBell(tmp_path).listen("gpu") as listener, pytest.raises(KeyboardInterrupt):
            sender.start(), listener.take()
    finally:
        signal.signal(signal.SIGUSR1, before)
