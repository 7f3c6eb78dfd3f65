"""The records of what a model generated, and how a request's outputs add up to them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from exo_jupyter.client.interventions.trace import Trace
from exo_jupyter.client.presenter import DisplayedAsHtml
from exo_jupyter.client.record import Recording, unreplayable
from exo_jupyter.client.tools.calls import ToolCall, ToolResult, tool_call
from exo_jupyter.client.tools.json_schema import answer_shape
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.requests import Emitted, Finished, FinishReason, Prefilled, token_bytes

_UNFINISHED = {
    "stop": "The answer is not JSON",
    "length": "The answer was cut off at the token limit",
    "tool_calls": "The model called a tool and did not answer",
    "cancelled": "The answer was cancelled before its end",
    None: "The answer did not reach its end",
}


class Alternative(NamedTuple):
    """One of the likeliest tokens at a position."""

    token: int
    piece: str
    logprob: float


@dataclass(frozen=True)
class Usage:
    """The tokens of a reply and of its prompt, and how many of the latter came from a cache."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Stats:
    """The speed of a reply on rank 0, in tokens a second and seconds. 0 where nothing was measured.

    Attributes:
        preemptions: How often it had to give its memory to other requests, and went on later.
        drafted: The guesses that the model was given to verify, by a draft model or by prompt lookup.
        accepted: Those that were right, each of which saved a step.
    """

    prompt_tps: float
    generation_tps: float
    time_to_first_token: float
    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Chunk:
    """A part of a stream. The rest can lag behind `tokens` while a character, a tag or a call is incomplete.

    Only a Chat's stream has `tool_results`.
    """

    text: str
    tokens: list[int]
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_results: list[ToolResult] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False)
class Reply(DisplayedAsHtml):
    """A model's answer.

    Attributes:
        text: The answer, without reasoning, tool calls, an end token or a stop string.
        tokens: The generated ids, without an end token but with those that made a stop string.
        pieces: The text of each token.
        logprobs: [tokens], before temperature, penalties and schema.
        top_logprobs: For each token, as many alternatives as were asked for, the likeliest first.
        seed: Pass it again to repeat the answer.
        finish_reason: "stop", "length", "tool_calls" or "cancelled"; None in a RankError's partial reply.
        reasoning: What the model thought before it answered.
        tool_calls: The calls that it asked for.
        parsed: With `schema`, the answer as JSON data or as an instance of that class.
        parse_error: Why `parsed` is None in spite of a schema. `text` still has all that was written.
        trace: With `capture`, the activations of the prompt's tokens and of the reply's.
        reads: What each Read among the edits has returned, by its name.
    """

    text: str
    tokens: list[int]
    pieces: list[str]
    logprobs: Floats
    top_logprobs: list[list[Alternative]]
    seed: int
    finish_reason: FinishReason | None
    usage: Usage
    stats: Stats
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    parse_error: str | None = None
    trace: Trace | None = None
    reads: dict[str, Any] = field(default_factory=dict)
    _end_tokens: frozenset[int] = frozenset()  # among the alternatives
    _fragments: dict[int, bytes] = field(default_factory=dict)  # of its tokens and their alternatives
    _recording: Recording | None = None

    @property
    def record(self) -> dict[str, Any]:
        """How it was made, as data for JSON. `Model.replay` makes the reply again from that."""
        if self._recording:
            return self._recording.record()
        return unreplayable("reply", self.seed, "no request of its own has made this reply")

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        names = [name for name in ("tool_calls", "parse_error", "trace") if getattr(self, name)]
        more = "".join(f", {name}={getattr(self, name)!r}" for name in names)
        more += f", reads={list(self.reads)}" * bool(self.reads)
        return f"Reply({self.text!r}, tokens={len(self.tokens)}, finish_reason={self.finish_reason!r}{more})"


def end_tokens(reply: Reply) -> frozenset[int]:
    """Those of a reply's alternatives that would have ended it."""
    return reply._end_tokens  # noqa: SLF001 (a public field would be part of the interface)


def fragments(reply: Reply) -> dict[int, bytes]:
    """By id, the bytes of those tokens and alternatives of a reply that hold part of a character."""
    return reply._fragments  # noqa: SLF001


def reply_bytes(reply: Reply) -> list[bytes]:
    """The bytes of each token."""
    return token_bytes(reply.tokens, reply.pieces, fragments(reply))


def alternative_bytes(reply: Reply, alternative: Alternative) -> bytes:
    return fragments(reply).get(alternative.token) or alternative.piece.encode()


def assemble(outputs: Iterable[object], seed: int, unfinished: FinishReason | None = None) -> Reply:
    """The reply that a request's outputs so far amount to. `unfinished` is its reason if they give none."""
    emitted: list[Emitted] = []
    prompt_tokens, cached, reason = 0, 0, unfinished
    for output in outputs:
        match output:
            case Emitted():
                emitted.append(output)
            case Prefilled() if not emitted:  # a later one is of a replay, after a restart
                prompt_tokens, cached = output.total, max(cached, output.cached)
            case Finished():
                reason = output.reason
    tokens = [each.token for each in emitted if each.token]
    return Reply(
        text="".join(each.text for each in emitted) + (emitted[-1].held if emitted else ""),
        tokens=[token.id for token in tokens],
        pieces=[token.piece for token in tokens],
        logprobs=np.array([token.logprob for token in tokens], np.float32),
        top_logprobs=[
            [Alternative(a.id, a.piece, a.logprob) for a in token.alternatives] for token in tokens
        ],
        seed=seed,
        finish_reason=reason,
        usage=Usage(prompt_tokens, cached, len(tokens)),
        stats=_stats(prompt_tokens - cached, emitted),
        reasoning="".join(each.reasoning for each in emitted),
        tool_calls=[tool_call(call) for each in emitted for call in each.calls],
        _end_tokens=frozenset(a.id for token in tokens for a in token.alternatives if a.ends),
        _fragments={a.id: a.fragment for token in tokens for a in (token, *token.alternatives) if a.fragment},
    )


def with_parsed(reply: Reply, schema: object) -> Reply:
    """`reply` with its text read by `schema`, or with the reason why it cannot be.

    An answer that ended early counts if its JSON is whole. A bare number might have gone on.
    """
    try:
        data = json.loads(reply.text)
        if reply.finish_reason != "stop" and reply.text[-1].isdigit():
            raise ValueError("more digits might have followed")
    except (ValueError, RecursionError) as error:
        return replace(reply, parse_error=f"{_UNFINISHED[reply.finish_reason]} ({error}).")
    try:
        return replace(reply, parsed=answer_shape(schema).convert(data))
    except Exception as error:  # a validator may raise anything
        return replace(reply, parse_error=f"The schema's class refused the answer: {error}")


def _stats(tokens_run: int, emitted: list[Emitted]) -> Stats:
    first = emitted[0].seconds if emitted else 0.0
    later = [each.seconds for each in emitted[1:] if each.token]
    return Stats(
        prompt_tps=tokens_run / first if first else 0.0,
        generation_tps=len(later) / sum(later) if later else 0.0,
        time_to_first_token=first,
        preemptions=sum(each.preemptions for each in emitted),
        drafted=sum(each.drafted for each in emitted),
        accepted=sum(each.accepted for each in emitted),
    )
