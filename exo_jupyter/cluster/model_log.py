"""Keeps what users can read of a model's life: its recent log, and the progress of its load."""

import re
import time
from collections import deque
from collections.abc import Callable

from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.status import LogLine, ProgressLine

_MOST_LINES = 2000
_LONGEST_LINE = 2000
_MOST_QUOTED, _LONGEST_QUOTED = 30, 300
_RANK_TAG = re.compile(r"\[\d+,(\d+)\]<std(?:out|err)>: ?")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")


class ModelLog:
    """The last lines from a model's ranks and from the Manager, as `%exo logs` shows them."""

    def __init__(self) -> None:
        self.lines: deque[LogLine] = deque(maxlen=_MOST_LINES)
        self._output: deque[LogLine] = deque(maxlen=_MOST_LINES)  # those that processes printed

    def add(self, text: str, rank: int | None = None) -> list[LogLine]:
        cleaned = (_TERMINAL_CODES.sub("", line[:_LONGEST_LINE]) for line in text.splitlines())
        added = [LogLine(time.time(), rank, line) for line in cleaned]
        self.lines += added
        return added

    def add_output(self, line: str, rank: int | None = None) -> None:
        self._output += self.add(line, rank)

    def add_tagged(self, line: str, rank: int | None = None) -> None:
        """From mpirun or an agent, which say whose each line is. One that has no tag is `rank`'s."""
        tag = _RANK_TAG.match(line)
        self.add_output(line[tag.end() :] if tag else line, int(tag[1]) if tag else rank)

    def tail(self, rank: int | None, since: float = 0.0) -> str:
        """The last lines that `rank` printed, set out to end an error message."""
        lines = [line.text for line in self._output if line.rank == rank and line.time >= since]
        shown = [line[:_LONGEST_QUOTED] for line in lines if line.strip("- ")][-_MOST_QUOTED:]
        return "".join(f"\n    {line}" for line in ["Its last output:", *shown]) if shown else ""


class LoadProgress:
    """The progress lines of one load, which tells its watchers of each change."""

    def __init__(self, log: ModelLog) -> None:
        self.log = log
        self._lines: dict[str, ProgressLine] = {}
        self.watchers: set[Callable[[], None]] = set()

    def snapshot(self) -> tuple[ProgressLine, ...]:
        return tuple(self._lines.values())

    def clear(self) -> None:
        self._lines.clear()

    def advance(self, label: str, progress: Progress, rank: int | None = None) -> None:
        self._set(ProgressLine(label, progress.activity, progress.done, progress.total), rank)

    def finish(self, label: str, outcome: str, rank: int | None = None) -> None:
        self._set(ProgressLine(label, outcome, finished=True), rank)

    def _set(self, line: ProgressLine, rank: int | None) -> None:
        before = self._lines.get(line.label)
        self._lines[line.label] = line
        if before is None or before.activity != line.activity:
            self.log.add(line.activity if rank is not None else f"{line.label}: {line.activity}", rank)
        for watcher in list(self.watchers):
            watcher()
