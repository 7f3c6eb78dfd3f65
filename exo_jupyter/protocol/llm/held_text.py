"""Keeps track of the text that a reply holds back, so that its reader gets it however the reply ends."""

from collections.abc import Iterable

from exo_jupyter.protocol.llm.requests import Emitted


class HeldText:
    """What may yet turn out to be a stop string, a marker or a tool call, by a reply's outputs so far.

    Every Emitted states what is held back after it. So whoever ends a reply in rank 0's place can release
    that text, and it cannot come twice: after a release, nothing is held.
    """

    def __init__(self, outputs: Iterable[object] = ()) -> None:
        self._text = self._reasoning = ""
        self._unclosed: list[str] = []  # characters
        self._is_reasoning = False
        for output in outputs:
            if isinstance(output, Emitted):
                self.follow(output)

    def follow(self, emitted: Emitted) -> None:
        self._text, self._reasoning = emitted.held, emitted.held_reasoning
        self._unclosed[emitted.unclosed_at :] = emitted.unclosed
        self._is_reasoning = emitted.unclosed_is_reasoning

    def release(self) -> list[Emitted]:
        """The output that goes before the reply's ending, if anything is held."""
        text, reasoning, unclosed = self._text, self._reasoning, "".join(self._unclosed)
        text, reasoning = (text, unclosed + reasoning) if self._is_reasoning else (text + unclosed, reasoning)
        return [Emitted(text, reasoning=reasoning)] if text or reasoning else []
