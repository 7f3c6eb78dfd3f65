"""Measures an engine's speed on this machine, at most once a day."""

import contextlib
import glob
import platform
import subprocess
import time

from exo_jupyter.agent.programs import python_module
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import own_cache
from exo_jupyter.protocol.messages.agent import MeasureSpeed, Speed

_FRESH_SECONDS = 24 * 3600


def speed(request: MeasureSpeed) -> Speed:
    # Machines may share a home directory.
    record = own_cache() / "speeds" / f"{platform.node()}-{request.engine}-{request.threads}-{request.bits}"
    with contextlib.suppress(OSError, ValueError):
        if request.fresh:  # if this one was out of date, so are those for other threads and bits
            for other in record.parent.glob(f"{glob.escape(platform.node())}-{request.engine}-*"):
                other.unlink()
        elif time.time() - record.stat().st_mtime < _FRESH_SECONDS:
            return Speed(float(record.read_text()))
    command = python_module(
        "exo_jupyter.engines.speed", request.engine, str(request.threads), str(request.bits)
    )
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise LoadError(f"The {request.engine} engine does not run ({reason}). Install it there again.")
    measured = float(done.stdout.split()[-1])
    with contextlib.suppress(OSError):  # a read-only home only costs the next measurement
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(str(measured))
    return Speed(measured)
