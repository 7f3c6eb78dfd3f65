"""Works out what a choice's outputs amount to, before either route gives it a shape."""

import codecs
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from exo_jupyter.protocol.llm.requests import (
    CalledTool,
    Echoed,
    Emitted,
    Finished,
    Output,
    Prefilled,
    Text,
    Token,
    token_bytes,
)
from exo_jupyter.server.v1.completion_request import CompletionRequest
from exo_jupyter.server.v1.tools import demanded_call


@dataclass(frozen=True)
class ChoiceDelta:
    """What one output added to a choice, or the whole choice."""

    text: str = ""
    reasoning: str = ""
    tokens: Sequence[tuple[Token, int]] = ()  # only for logprobs; each with its offset in prompt and text
    calls: Sequence[tuple[int, CalledTool]] = ()  # each with its number
    broken: Sequence[CalledTool] = ()  # their raw text is in `text`
    finish: str | None = None

    @classmethod
    def joined(cls, parts: Sequence["ChoiceDelta"]) -> "ChoiceDelta":
        return cls(
            "".join(part.text for part in parts),
            "".join(part.reasoning for part in parts),
            [token for part in parts for token in part.tokens],
            [call for part in parts for call in part.calls],
            [call for part in parts for call in part.broken],
            parts[-1].finish,
        )


class Choice:
    """Follows one reply of a completion, and counts its tokens."""

    def __init__(self, completion: CompletionRequest, index: int) -> None:
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self._completion = completion
        prompt = completion.generations[index].prompt
        self._released = len(prompt.text) if isinstance(prompt, Text) else 0  # characters
        self._held = 0
        self._is_counted = False  # its prompt. A later count, as after a restart, may tell of another cache
        self._calls = 0
        self._demanded: list[str] = []

    def advance(self, output: Output) -> list[ChoiceDelta]:
        parts = []
        match output:
            case Prefilled() if not self._is_counted:
                self.prompt_tokens, self.cached_tokens = output.total, output.cached
            case Echoed():
                self.prompt_tokens, self.cached_tokens, self._is_counted = (
                    len(output.ids),
                    output.cached,
                    True,
                )
                if self._completion.echo:
                    self._released = len(output.text)
                    parts = [ChoiceDelta(output.text, tokens=list(_echoed_tokens(output)))]
            case Emitted():
                self._is_counted = True
                parts = [self._emitted(output)]
            case Finished(reason):
                if text := "".join(self._demanded):
                    parts = [self._with_calls(ChoiceDelta(), [demanded_call(text)])]
                ending = "length" if reason == "length" else "tool_calls" if self._calls else "stop"
                parts.append(ChoiceDelta(finish=ending))
        return [part for part in parts if part != ChoiceDelta()]

    def _emitted(self, emitted: Emitted) -> ChoiceDelta:
        token, offset = emitted.token, self._released + self._held
        self._released, self._held = self._released + len(emitted.text), len(emitted.held)
        self.completion_tokens += bool(token and not token.ends)
        part = ChoiceDelta(
            emitted.text, emitted.reasoning, [(token, offset)] if token and self._completion.logprobs else ()
        )
        if self._completion.demands_call:
            self._demanded.append(emitted.text)
            part = replace(part, text="")
        return self._with_calls(part, emitted.calls) if emitted.calls else part

    def _with_calls(self, part: ChoiceDelta, calls: Iterable[CalledTool]) -> ChoiceDelta:
        good, broken = [], []
        for call in calls:
            if call.error:
                broken.append(call)
            elif not (self._completion.one_call and self._calls):
                good.append((self._calls, call))
                self._calls += 1
        text = part.text + "".join(call.raw for call in broken)
        return replace(part, text=text, calls=tuple(good), broken=tuple(broken))


def _echoed_tokens(echoed: Echoed) -> Iterator[tuple[Token, int]]:
    """A prompt's tokens, each with its offset in the text. Nothing precedes the first, so it has a NaN."""
    if not (echoed.logprobs and echoed.alternatives):
        return
    ids, pieces, decode = echoed.ids, echoed.pieces, codecs.getincrementaldecoder("utf-8")("replace").decode
    spelt = token_bytes(ids, map(pieces.__getitem__, ids), echoed.fragments)
    *starts, end = accumulate((len(decode(each)) for each in spelt), initial=0)
    # The text lacks a start token that was added to it, and the space that SentencePiece puts first.
    offsets = (max(0, start - max(0, end - len(echoed.text))) for start in starts)
    rows: list[tuple[list[float], list[int]]] = [
        ([math.nan], []),
        *zip(echoed.logprobs.raw().tolist(), echoed.alternatives.raw().tolist(), strict=True),
    ]
    for token, offset, ((own, *theirs), others) in zip(ids, offsets, rows, strict=True):
        alternatives = (
            Token(each, pieces[each], logprob) for each, logprob in zip(others, theirs, strict=True)
        )
        yield Token(token, pieces[token], own, tuple(alternatives)), offset
