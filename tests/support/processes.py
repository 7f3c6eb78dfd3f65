"""Watching real processes."""

import contextlib
import time

import psutil

from exo_jupyter.protocol.timeouts import SCALE_VARIABLE

# A Manager's environment, for tests that wait out a time-out. A rank may then be silent for 5 s, which
# leaves room for a heavily loaded machine.
SHORT_TIMEOUTS = {SCALE_VARIABLE: "0.5"}


def shorten_timeouts(monkeypatch):
    """For the models that a Manager in this process loads from now on."""
    for name, value in SHORT_TIMEOUTS.items():
        monkeypatch.setenv(name, value)


def eventually(condition, seconds=30):
    """Wait until `condition()` is true, and return it. The limit only guards against a hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def alive(processes):
    """Those of `processes` (psutil's, or ids) that still run."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(process) if isinstance(process, int) else process
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def descendants(pid=None):
    return set(alive(psutil.Process(pid).children(recursive=True)))
