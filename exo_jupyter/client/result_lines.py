"""Turns replies and scores into lines of a checkpoint file, and back."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import msgspec
import numpy as np

from exo_jupyter.client.journal import Line
from exo_jupyter.client.record import ARRAY_NAMES, Json, Recording, array_data
from exo_jupyter.client.reply import Alternative, Reply, Stats, Usage, end_tokens, fragments, with_parsed
from exo_jupyter.client.tools.calls import ToolCall
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.interventions import EditSpec
from exo_jupyter.protocol.llm.requests import FinishReason

Result = TypeVar("Result")
_Real = float | Literal["-inf", "inf", "nan"]  # JSON has no number for these


class _ReplyLine(Line, kw_only=True):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: FinishReason
    seed: int
    tokens: list[int]
    pieces: list[str]
    logprobs: list[_Real]
    top_logprobs: list[list[tuple[int, str, _Real]]]
    usage: Usage
    stats: Stats
    end_tokens: frozenset[int]
    fragments: dict[int, bytes]
    record: msgspec.Raw  # read only when it is asked for

    def __post_init__(self) -> None:
        if {len(self.pieces), len(self.logprobs), len(self.top_logprobs)} != {len(self.tokens)}:
            raise ValueError("A reply needs a piece, a logprob and alternatives for each token")


class _ScoresLine(Line):
    scores: list[_Real]


@dataclass(frozen=True)
class Codec(Generic[Result]):
    """How one kind of result becomes a line, and comes back with its request's edits and schema."""

    line: type[Line]
    fields_of: Callable[[Result], Json]
    result_of: Callable[[Any, Sequence[EditSpec], object], Result]


def _reply_fields(reply: Reply) -> Json:
    record = reply.record
    for edit in record["edits"]:  # they would be on every line, and the call has them
        if name := ARRAY_NAMES.get(edit["kind"]):
            edit[name]["base64"] = None
    return _shared_fields(reply, dataclasses.fields(Reply), _ReplyLine.__struct_fields__) | {
        "logprobs": _reals(reply.logprobs.tolist()),
        "top_logprobs": [
            [(a.token, a.piece, *_reals([a.logprob])) for a in top] for top in reply.top_logprobs
        ],
        "end_tokens": end_tokens(reply),
        "fragments": fragments(reply),
        "record": msgspec.Raw(msgspec.json.encode(record)),
    }


def _reply(line: _ReplyLine, edits: Sequence[EditSpec], schema: Any) -> Reply:
    written = line.record

    def record() -> Json:
        whole: Json = json.loads(bytes(written))
        for data, edit in zip(whole["edits"], edits, strict=True):
            if edit.values:
                data[ARRAY_NAMES[edit.kind]] |= array_data(edit.values)
        return whole | {"schema_class": schema.__name__ if isinstance(schema, type) else None}

    fields: Json = _shared_fields(line, dataclasses.fields(Reply), line.__struct_fields__) | {
        "logprobs": _floats(line.logprobs),
        "top_logprobs": [[Alternative(*a[:2], float(a[2])) for a in top] for top in line.top_logprobs],
    }
    reply = Reply(
        **fields, _end_tokens=line.end_tokens, _fragments=line.fragments, _recording=Recording(record)
    )
    return reply if schema is None else with_parsed(reply, schema)


def _shared_fields(source: object, fields: Iterable[dataclasses.Field[Any]], names: Sequence[str]) -> Json:
    return {each.name: getattr(source, each.name) for each in fields if each.name in names}


def _reals(values: Iterable[float]) -> list[float | str]:
    return [each if math.isfinite(each) else str(each) for each in values]


def _floats(values: Iterable[_Real]) -> Floats:
    return np.array(list(map(float, values)), np.float32)


REPLIES = Codec(_ReplyLine, _reply_fields, _reply)
SCORES = Codec[Floats](
    _ScoresLine, lambda scores: {"scores": _reals(scores.tolist())}, lambda line, *_: _floats(line.scores)
)
