"""The progress of a load."""

from collections.abc import Callable

from exo_jupyter.cluster.deployment.log import Log
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.status import Stage


class Stages:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._stages: dict[str, Stage] = {}
        self.watchers: set[Callable[[], None]] = set()

    def snapshot(self) -> tuple[Stage, ...]:
        return tuple(self._stages.values())

    def clear(self) -> None:
        self._stages.clear()

    def advance(self, label: str, progress: Progress, rank: int | None = None) -> None:
        self._set(Stage(label, progress.activity, progress.done, progress.total), rank)

    def finish(self, label: str, outcome: str, rank: int | None = None) -> None:
        self._set(Stage(label, outcome, finished=True), rank)

    def _set(self, stage: Stage, rank: int | None) -> None:
        before = self._stages.get(stage.label)
        self._stages[stage.label] = stage
        if before is None or before.activity != stage.activity:
            self._log.add(stage.activity if rank is not None else f"{stage.label}: {stage.activity}", rank)
        for watcher in list(self.watchers):
            watcher()
