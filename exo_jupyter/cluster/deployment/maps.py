"""Follows a `Model.map`, whose requests come a few at a time, so that it is shown and cancelled as one."""

import time
from dataclasses import dataclass, field

from exo_jupyter.cluster.owners import Owner
from exo_jupyter.protocol.errors import REQUEST_CANCELLED, Failure
from exo_jupyter.protocol.status import RequestInfo

MAP_CANCELLED = Failure(
    "request", "This map was cancelled from the Exo sidebar, or over HTTP.", code=REQUEST_CANCELLED
)


@dataclass
class RunningMap:
    """The requests that share one ticket. It lasts until its client ends it, also while none is running."""

    ticket: str
    owner: Owner
    total: int  # prompts
    done: int = 0
    tokens: int = 0
    revoked: bool = False
    arrived: float = field(default_factory=time.monotonic)

    def info(self) -> RequestInfo:
        return RequestInfo(
            ticket=self.ticket,
            kind="map",
            origin=self.owner.origin,
            owner=self.owner.name,
            seconds=int(time.monotonic() - self.arrived),
            prefilled=0,
            prompt_tokens=0,
            tokens=self.tokens,
            max_tokens=None,
            paused=False,
            done=self.done,
            total=self.total,
        )
