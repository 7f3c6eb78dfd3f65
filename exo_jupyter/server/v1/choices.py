"""Works out what a choice's outputs amount to, before either route gives it a shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from exo_jupyter.protocol.llm.requests import CalledTool, Emitted, Finished, Output, Prefilled, Text, Token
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
        self._calls = 0
        self._demanded: list[str] = []

    def advance(self, output: Output) -> list[ChoiceDelta]:
        parts = []
        match output:
            case Prefilled() if not self.completion_tokens:  # after a restart, it may tell of another cache
                self.prompt_tokens, self.cached_tokens = output.total, output.cached
            case Emitted():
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
        self.completion_tokens += bool(token)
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
