"""Tokenises a long text in overlapping windows, since a tokenizer takes some 300 bytes for each character.

Two windows are joined only where both have the same tokens at the same places, well away from their ends.
"""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from exo_jupyter.protocol.errors import RequestError

WINDOW = 2**15  # characters
WIDEST = 2**18
_SHIFTS = 8  # starts to try: a space that a tokenizer puts before a window moves the tokens of a long run


class _Token(NamedTuple):
    start: int  # characters into the text
    stop: int
    id: int
    begins_word: bool


class _Window:
    """The tokens of a part of the text."""

    def __init__(self, backend: Any, text: str, start: int, width: int) -> None:
        self.start, self.stop = start, start + width
        # Unlike `encode`, this lets other threads run.
        (self._encoding,) = backend.encode_batch([text[start : self.stop]], add_special_tokens=False)
        self._ids: list[int] = self._encoding.ids

    def ids(self, low: int, high: int) -> list[int]:
        """Of the tokens that start in that range of characters."""
        return self._ids[self._index(low) : self._index(high)]

    def tokens(self, low: int, high: int) -> list[_Token]:
        word = self._encoding.token_to_word
        return [
            _Token(*self._span(at), self._ids[at], not at or word(at) != word(at - 1))
            for at in range(self._index(low), self._index(high))
        ]

    def _span(self, index: int) -> tuple[int, int]:
        start, stop = self._encoding.token_to_chars(index)
        return self.start + start, self.start + stop

    def _index(self, character: int) -> int:
        return bisect_left(range(len(self._ids)), character, key=lambda at: self._span(at)[0])


def encode_in_windows(backend: Any, text: str, width: int = WINDOW) -> Iterator[list[int]]:
    """The ids that a `tokenizers.Tokenizer` gives for the whole text, in parts."""
    window, done = _Window(backend, text, 0, width), 0  # the tokens that start before `done` are out
    while window.stop < len(text):
        if joint := _join(backend, text, window, width):
            cut, following = joint
            yield window.ids(done, cut)
            window, done = following, cut
        elif (wider := 2 * (window.stop - window.start)) <= WIDEST:
            window = _Window(backend, text, window.start, wider)
        else:
            raise RequestError(
                f"From character {done:,} on, the text has a run of about {WIDEST:,} or more digits, spaces "
                "or letters that can only be tokenised as a whole, which is over the limit. Break it up."
            )
    yield window.ids(done, len(text) + 1)


def _join(backend: Any, text: str, window: _Window, width: int) -> tuple[int, _Window] | None:
    """The character at which to leave `window`, and the next one."""
    margin = width // 32
    low, high = window.stop - 2 * margin, window.stop - margin
    shared = window.tokens(low, high)
    anchor = next((at for at in reversed(range(low, high)) if _ends_runs(text[at])), -1)
    anchored = [token for token in shared[1:] if token.start <= anchor]
    cut = next((token.start for token in anchored if token.begins_word), None)
    if cut is None and anchored and _can_split_words(backend, text[window.start : window.stop + width]):
        cut = anchored[0].start
    if cut is None or not (before := window.tokens(low - 2 * margin, low - margin)):
        return None
    for start in range(before[-1].start, before[-1].start + _SHIFTS):
        following = _Window(backend, text, start, width)
        if following.tokens(low, high) == shared:
            return cut, following
    return None


def _ends_runs(character: str) -> bool:
    """How spaces, digits or accents are split or sorted may depend on the far end of their run."""
    return not (character.isspace() or character.isdecimal() or unicodedata.combining(character))


def _can_split_words(backend: Any, text: str) -> bool:
    """Byte-pair encoding is right if each pair of neighbours is. Other models weigh a word as a whole.

    A character that the vocabulary lacks may be dropped, and then the later offsets in its word are wrong.
    """
    model = backend.model
    if type(model).__name__ != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    if model.byte_fallback or model.unk_token:
        return True
    text = "".join(set(backend.normalizer.normalize_str(text) if backend.normalizer else text))
    words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, None)]
    return all(model.token_to_id(symbol) is not None for word, _ in words for symbol in word)
