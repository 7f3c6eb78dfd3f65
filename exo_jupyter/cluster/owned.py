"""A process tree that the Manager owns."""

import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from exo_jupyter.agent.keeper import kill_session
from exo_jupyter.agent.programs import kept
from exo_jupyter.cluster.child import Child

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
        self._keeper: Child | None = None

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._keeper = Child(kept(command, self._scratch), environment, self._on_line)

    async def exits_within(self, seconds: float | None) -> int | None:
        return await self._keeper.exits_within(seconds) if self._keeper else None

    async def stop(self, *, gently: bool = False) -> None:
        """Return when the whole tree is gone."""
        if keeper := self._keeper:
            if gently and keeper.running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(keeper.pid, signal.SIGTERM)
                await keeper.exits_within(_TERMINATE_SECONDS)
            deadline = asyncio.get_running_loop().time() + _KILL_SECONDS
            while kill_session(keeper.pid) and asyncio.get_running_loop().time() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            await keeper.exits_within(1)
            keeper.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
