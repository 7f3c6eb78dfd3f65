"""A process tree that the Manager owns."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from exo_jupyter.agent.programs import kept
from exo_jupyter.agent.reaper import kill_session

_LONGEST_LINE = 2**20
_LAST_WORDS_SECONDS = 0.3


class Child:
    """Leads a session of its own, which keeps a kernel's interrupts and terminal away from it.

    asyncio's own subprocesses would depend on the host program's event loop policy, and would not be seen
    to exit while a grandchild holds their pipes open. Whoever makes one must `close` it.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None,
        on_line: Callable[[str], None],
        channel: int | None = None,
    ) -> None:
        """`on_line` gets its stderr, and its stdout too unless `channel` is given for that and for stdin."""
        self._on_line = on_line
        self._partial = b""
        self._loop = asyncio.get_running_loop()
        self._exited, self._silent = asyncio.Event(), asyncio.Event()
        self._output, writing = os.pipe()
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL if channel is None else channel,
                stdout=writing if channel is None else channel,
                stderr=writing,
                env=environment,
                start_new_session=True,
            )
        except BaseException:
            os.close(self._output)
            raise
        finally:
            os.close(writing)
        self.pid = self._process.pid
        self._loop.add_reader(self._output, self._read)
        threading.Thread(target=self._reap, name="exo-child", daemon=True).start()

    @property
    def running(self) -> bool:
        return self._process.returncode is None

    async def exits_within(self, seconds: float | None) -> int | None:
        """Its exit status or minus its signal, once its last words have been read; None if it runs on."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), seconds)
            await asyncio.wait_for(self._silent.wait(), _LAST_WORDS_SECONDS)
        return self._process.returncode if self._exited.is_set() else None

    def close(self) -> None:
        if not self._silent.is_set():
            self._silent.set()
            self._loop.remove_reader(self._output)
            os.close(self._output)

    def _reap(self) -> None:
        self._process.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited.set)

    def _read(self) -> None:
        data = os.read(self._output, 2**16)
        *lines, partial = (self._partial + (data or b"\n").replace(b"\0", b"")).split(b"\n")
        self._partial = partial[-_LONGEST_LINE:]
        if not data:
            self.close()
        for line in filter(bytes.strip, lines):
            self._on_line(line.decode(errors="replace").rstrip())


_TERMINATE_SECONDS = 2.0
_KILL_SECONDS = 30.0  # releasing hundreds of gigabytes takes a while


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


class OwnedProcess:
    """A command under a keeper, with its output read line by line. Whoever makes one must `stop` it."""

    def __init__(self, scratch: Path, on_line: Callable[[str], None]) -> None:
        self._scratch = scratch
        self._on_line = on_line
        self._reaper: Child | None = None

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._reaper = Child(kept(command, self._scratch), environment, self._on_line)

    async def exits_within(self, seconds: float | None) -> int | None:
        return await self._reaper.exits_within(seconds) if self._reaper else None

    async def stop(self, *, gently: bool = False) -> None:
        """Return when the whole tree is gone."""
        if reaper := self._reaper:
            if gently and reaper.running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(reaper.pid, signal.SIGTERM)
                await reaper.exits_within(_TERMINATE_SECONDS)
            deadline = asyncio.get_running_loop().time() + _KILL_SECONDS
            while kill_session(reaper.pid) and asyncio.get_running_loop().time() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            await reaper.exits_within(1)
            reaper.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
