"""Starts, watches and ends the processes that the Manager runs on its own machine."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from exo_jupyter.agent.programs import under_reaper
from exo_jupyter.agent.reaper import kill_session
from exo_jupyter.protocol.timeouts import EXIT_SECONDS

_LONGEST_LINE = 2**20
_LAST_WORDS_SECONDS = 0.3
_KILL_SECONDS = 30.0  # releasing hundreds of gigabytes takes a while


class ProcessTree:
    """Runs one command, reads its output line by line, and ends it with all that it has started.

    The command leads a session of its own, which keeps a kernel's interrupts and terminal away from it.
    asyncio's own subprocesses would depend on the host program's event loop policy, and would not be seen
    to exit while a grandchild holds their pipes open. Whoever makes one must `stop` it.
    """

    def __init__(self, on_line: Callable[[str], None], scratch: Path | None = None) -> None:
        """With a `scratch` folder it runs under a reaper, which cleans up even if this process is killed."""
        self._on_line = on_line
        self._scratch = scratch
        self._partial = b""
        self._process: subprocess.Popen[bytes] | None = None
        self._exited, self._silent = asyncio.Event(), asyncio.Event()

    def start(
        self, command: Sequence[str], environment: Mapping[str, str] | None, stream: int | None = None
    ) -> None:
        """`on_line` gets its stderr, and its stdout too unless `stream` is given for that and for stdin."""
        self._loop = asyncio.get_running_loop()
        self._output, writing = os.pipe()
        try:
            self._process = subprocess.Popen(
                under_reaper(command, self._scratch) if self._scratch else command,
                stdin=subprocess.DEVNULL if stream is None else stream,
                stdout=writing if stream is None else stream,
                stderr=writing,
                env=environment,
                start_new_session=True,
            )
        except BaseException:
            os.close(self._output)
            raise
        finally:
            os.close(writing)
        self._loop.add_reader(self._output, self._read)
        threading.Thread(target=self._reap, args=(self._process,), name="exo-child", daemon=True).start()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def exits_within(self, seconds: float | None) -> int | None:
        """Its exit status or minus its signal, once its last words have been read; None if it runs on."""
        if not self._process:
            return None
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), seconds)
            await asyncio.wait_for(self._silent.wait(), _LAST_WORDS_SECONDS)
        return self._process.returncode if self._exited.is_set() else None

    async def stop(self, *, gently: bool = False) -> None:
        """Kill the whole tree, and return when it is gone. `gently` first gives it a SIGTERM and a moment."""
        try:
            # A reaper that was killed leaves its session behind. Any other's id may since have been reused.
            if self._process and (self.running or self._scratch):
                if gently:
                    self._process.terminate()
                    await self.exits_within(EXIT_SECONDS)
                deadline = self._loop.time() + _KILL_SECONDS
                while kill_session(self._process.pid) and self._loop.time() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                await self.exits_within(1)
        finally:
            self._close_output()
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _close_output(self) -> None:
        if self._process and not self._silent.is_set():
            self._silent.set()
            self._loop.remove_reader(self._output)
            os.close(self._output)

    def _reap(self, process: "subprocess.Popen[bytes]") -> None:
        process.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited.set)

    def _read(self) -> None:
        data = os.read(self._output, 2**16)
        *lines, partial = (self._partial + (data or b"\n").replace(b"\0", b"")).split(b"\n")
        self._partial = partial[-_LONGEST_LINE:]
        if not data:
            self._close_output()
        for line in filter(bytes.strip, lines):
            self._on_line(line.decode(errors="replace").rstrip())


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
