"""Keeps the lines of a load's progress, logs each new activity, and tells those who watch."""

from collections.abc import Callable

from exo_jupyter.cluster.deployment.log import ModelLog
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.status import ProgressLine


class LoadProgress:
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
