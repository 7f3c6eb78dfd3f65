"""Runs the steps of loading that are slow to import or cannot be cancelled, each in a process of its own."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from exo_jupyter.agent.programs import python_module
from exo_jupyter.agent.scratch import private_directory
from exo_jupyter.cluster.model_log import ModelLog
from exo_jupyter.cluster.process_tree import ProcessTree, describe_exit
from exo_jupyter.protocol.errors import Failure, LoadError
from exo_jupyter.protocol.messages.helper import MARK
from exo_jupyter.protocol.messages.rank import Copying, HelperReport, Progress
from exo_jupyter.protocol.wire import encode

_SILENT_SECONDS = 300

Result = TypeVar("Result")
_decoder: msgspec.json.Decoder[HelperReport] = msgspec.json.Decoder(HelperReport)


class HelperCrashError(LoadError):
    """A helper process has ended, or hung, without a word."""


async def run_helper(
    module: str,
    result_type: type[Result],
    request: object,
    *,
    environment: Mapping[str, str],
    log: ModelLog,
    on_progress: Callable[[Any], None],
) -> Result:
    """Run `module` on `request`, pass on its progress, and return its result or raise its error."""
    result: object = None
    silent_seconds = 0  # counted rather than read from a clock, so that time asleep is left out

    def on_line(line: str) -> None:
        nonlocal result, silent_seconds
        if not line.startswith(MARK):
            log.add_output(line)
        elif isinstance(report := _decoder.decode(line.removeprefix(MARK)), Progress | Copying):
            silent_seconds = 0
            on_progress(report)
        else:
            result = report

    began = time.time()
    scratch = private_directory()
    process = ProcessTree(on_line, scratch)
    try:
        (scratch / "request").write_bytes(encode(request))
        process.start(python_module(module, str(scratch / "request")), environment)
        while (code := await process.exits_within(1)) is None and silent_seconds < _SILENT_SECONDS:
            silent_seconds += 1
    finally:
        await process.stop()
    if isinstance(result, result_type):
        return result
    if isinstance(result, Failure):
        raise result.error()
    what = f"made no progress for {_SILENT_SECONDS} s" if code is None else describe_exit(code)
    raise HelperCrashError(f"The helper process {module} {what}.{log.tail(None, began)}")
