"""Keeps what a message says from being read as the tokens that begin a turn, a thought or a call.

A seam goes after the first character of each such marker. It passes through any template, and the prompt is
then tokenised from seam to seam, so the model reads the marker's characters as ordinary text.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from exo_jupyter.text.chat_messages import Json

SEAM = str(10**20 + secrets.randbelow(10**20))  # digits, which no escaping or change of case can alter
_LONGEST = 64  # characters of a marker that are compared; the pattern nests once for each


class SpecialTokenEscaper:
    """Puts a seam into each marker that a message only quotes.

    `own` are those of the `markers` that an assistant writes itself, and a system prompt may show it.
    """

    def __init__(self, markers: Collection[str], own: Collection[str]) -> None:
        self._any = _first_characters(markers)
        self._foreign = _first_characters(marker for marker in markers if marker not in own)

    def message(self, message: Json) -> Json:
        pattern = self._foreign if message["role"] in ("assistant", "system", "developer") else self._any
        return {**self.data(message | {"content": ""}), "content": _seamed(pattern, message["content"])}

    def data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.data(key): self.data(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.data(each) for each in value]
        return _seamed(self._any, value) if isinstance(value, str) else value


def markers_of(tokenizer: Any, spelling: str) -> list[str]:
    """The added tokens that are markers.

    Many are not flagged as special, while other added tokens are only indentation or HTML.

    `spelling` has the model's template, and the markers that are known to go with it.
    """
    return [
        text
        for token in tokenizer.added_tokens_decoder.values()
        if len((text := token.content).strip()) > 1
        and (token.special or re.search("[|｜]", text) or (text[0] in "<[" and text in spelling))
    ]


def _seamed(pattern: re.Pattern[str], text: str) -> str:
    return SEAM.join(pattern.split(text))


def _first_characters(markers: Iterable[str]) -> re.Pattern[str]:
    """Matches between the first and the second character of each."""
    branches = (
        f"(?<={first})(?={rest})" for first, rest in _branches(marker[:_LONGEST] for marker in markers)
    )
    return re.compile("|".join(branches) or "(?!)")


def _branches(words: Iterable[str]) -> Iterable[tuple[str, str]]:
    """The words as a tree: a vocabulary may have thousands, and `re` tries alternatives one by one."""
    for first, group in groupby(sorted(words), lambda word: word[0]):
        rests = [word[1:] for word in group]
        further = map("".join, _branches(rests)) if all(rests) else ()
        yield re.escape(first), f"(?:{'|'.join(further)})"
