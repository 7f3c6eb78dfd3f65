"""Keeps a Mac from idle sleep, which neither work nor an ssh log-in without a terminal holds off."""

import asyncio
import contextlib
import os
import platform
import subprocess
import time
from collections.abc import Callable, Iterator

_POLL_SECONDS = 1.0
# A Mac whose user is away may sleep the moment that it is let go, and a script pauses between requests.
_LINGER_SECONDS = 120.0


@contextlib.contextmanager
def awake() -> Iterator[None]:
    """Hold off sleep until this context or process ends. The display may sleep, and a closed lid wins."""
    caffeinate = None
    if platform.system() == "Darwin":
        with contextlib.suppress(OSError):  # the work can be done without it
            caffeinate = subprocess.Popen(
                ["caffeinate", "-i", "-w", str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # ssh would wait for it to close the agent's streams
                stderr=subprocess.DEVNULL,
                process_group=0,  # an interrupt of the kernel is not meant for it
            )
    try:
        yield
    finally:
        if caffeinate:
            caffeinate.kill()
            caffeinate.wait()


async def awake_while(is_busy: Callable[[], bool]) -> None:
    """Until cancelled, stay awake during work and shortly after it. An idle model lets a laptop sleep."""
    while platform.system() == "Darwin":
        while not is_busy():  # noqa: ASYNC110 - it is a state of many models, which has no one event
            await asyncio.sleep(_POLL_SECONDS)
        with awake():
            worked = time.monotonic()
            while time.monotonic() - worked < _LINGER_SECONDS:
                await asyncio.sleep(_POLL_SECONDS)
                if is_busy():
                    worked = time.monotonic()
