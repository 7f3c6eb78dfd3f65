"""Runs a command, and ends it with all that it started once its owner is gone, even after a SIGKILL.

    python -m exo_jupyter.agent.reaper OWNER_PID SCRATCH_DIRECTORY COMMAND...

The reaper leads a new session, which its descendants inherit. That is how they are found: mpirun gives
each rank a process group of its own, and a rank whose mpirun was killed has no parent to be found by.
"""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil

_POLL_SECONDS = 0.2


def kill_session(session: int) -> int:
    """Send SIGKILL to every process in `session` but this one. Returns how many were still alive."""
    alive = 0
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            # Where pid 1 reaps nothing, as in many containers, the dead stay listed for ever.
            if pid and pid != os.getpid() and os.getsid(pid) == session and not _is_dead(psutil.Process(pid)):
                os.kill(pid, signal.SIGKILL)
                alive += 1
    return alive


def _is_dead(process: psutil.Process) -> bool:
    # A process shows as a zombie once its main thread ends, while others may still be releasing its memory.
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def main() -> None:
    owner, scratch, command = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}")
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    waiter = threading.Thread(target=child.wait, daemon=True)
    waiter.start()
    while waiter.is_alive() and os.getppid() == owner:
        waiter.join(_POLL_SECONDS)
    code = child.returncode
    while kill_session(os.getpid()):
        time.sleep(0.01)
    shutil.rmtree(scratch, ignore_errors=True)
    if code is not None and code < 0:
        _die_of(-code)
    os._exit(1 if code is None else code)


def _die_of(number: int) -> None:
    """End as the command did, so that the owner can tell a signal from an exit status."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


if __name__ == "__main__":
    main()
