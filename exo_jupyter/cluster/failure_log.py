"""Keeps the failures of actions for which nobody may be waiting, each with its own log."""

import secrets
import time
from collections.abc import Iterable
from typing import Any

from exo_jupyter.protocol.status import FailedAction, FailureInfo, LogLine

MOST_FAILURES = 20
_LONGEST_MESSAGE = 10_000  # characters; every snapshot carries them all


class FailureLog:
    """The latest failures that nobody has dismissed."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[FailureInfo, tuple[LogLine, ...]]] = {}

    def add(
        self,
        name: str,
        action: FailedAction,
        message: str,
        lines: Iterable[LogLine],
        options: dict[str, Any] | None = None,
    ) -> str:
        """Keep a failure, and return its id."""
        log = tuple(lines)
        failure = FailureInfo(
            id=secrets.token_hex(8),
            name=name,
            action=action,
            message=message[:_LONGEST_MESSAGE].encode(errors="replace").decode(),  # a path may be no UTF-8
            time=time.time(),
            options=options,
            has_log=bool(log),
        )
        self._kept[failure.id] = failure, log
        if len(self._kept) > MOST_FAILURES:
            del self._kept[next(iter(self._kept))]
        return failure.id

    def listed(self) -> tuple[FailureInfo, ...]:
        return tuple(failure for failure, _ in self._kept.values())

    def log(self, failure: str) -> tuple[LogLine, ...] | None:
        return self._kept[failure][1] if failure in self._kept else None

    def dismiss(self, failure: str) -> None:
        self._kept.pop(failure, None)
