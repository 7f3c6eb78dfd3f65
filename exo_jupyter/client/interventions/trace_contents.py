"""What is behind a `Trace`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from exo_jupyter.client.interventions.captures import Arrays
from exo_jupyter.client.interventions.gradients import Gradients
from exo_jupyter.client.record import Recording
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.requests import TraceRequest, Tracing


class TraceOrigin(NamedTuple):
    """Where a trace came from."""

    model: ModelProxy
    work: TraceRequest | None  # that runs it again; None if nothing can
    hooks: Sequence[HookCode]


@dataclass(frozen=True)
class TraceContents:
    header: Tracing
    arrays: Arrays
    reads: dict[str, Any]
    edit_count: int
    recording: Recording
    origin: TraceOrigin | None  # None in a copy, and in one from a file
    gradients: Gradients | None = None
