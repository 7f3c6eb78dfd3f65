"""The helper's end of a short conversation with the Manager: a request in a file, JSON lines out."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from exo_jupyter.protocol.errors import ExoError, Failure
from exo_jupyter.protocol.messages.rank import HelperReport

MARK = "\x1eexo "  # sets reports apart from whatever libraries print

Request = TypeVar("Request")


def tell(report: HelperReport) -> None:
    sys.stdout.write(f"\n{MARK}{msgspec.json.encode(report).decode()}\n")
    sys.stdout.flush()


def serve(job: Callable[[Request], HelperReport], kind: type[Request]) -> None:
    """Do the job, report its result, and end the process."""
    try:
        tell(job(msgspec.msgpack.decode(Path(sys.argv[1]).read_bytes(), type=kind)))
    except ExoError as error:
        tell(Failure.of(error))
    os._exit(0)  # the Manager waits, and tearing down transformers' modules would take 0.4 s
