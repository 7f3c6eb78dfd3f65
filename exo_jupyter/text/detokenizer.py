"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_UNFINISHED = "\ufffd"  # what decoders make of the first bytes of a character
_CONTEXT_TOKENS = 4  # the longest character has four bytes


class Detokenizer:
    """Decodes a reply token by token, for any tokenizer, by keeping what each adds to a short window.

    A token's text can depend on the one before: SentencePiece drops the space that starts a text. So
    the window begins with tokens whose text is already out. Pass the prompt as `context` to continue it.
    """

    def __init__(self, decode: Decode, context: Sequence[int] = ()) -> None:
        self._decode = decode
        self._pending: list[int] = []
        self._released = 0  # characters of the pending tokens' text
        self._anchor(self._whole_characters(context))

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        settled = text.rstrip(_UNFINISHED)
        new = settled[self._released :]
        self._released += len(new)
        if text and settled == text:
            self._anchor(self._pending)
            self._pending, self._released = [], 0
        return new

    def flush(self) -> str:
        """The end of the text: a character that was never completed."""
        new = self._pending_text()[self._released :]
        self._released += len(new)
        return new

    def _anchor(self, tokens: Sequence[int]) -> None:
        self._context = list(tokens)
        self._context_text = self._decode(self._context)

    def _whole_characters(self, context: Sequence[int]) -> Sequence[int]:
        tails = (context[-length:] for length in range(1, _CONTEXT_TOKENS + 1))
        return next((tail for tail in tails if _UNFINISHED not in self._decode(tail)), ())

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte fallback spoils a whole run of byte tokens when its last character is unfinished.
        return self._decode(self._pending)
