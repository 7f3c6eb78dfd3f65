"""Checks of users' arguments, which say what was given and what would do."""

import difflib
import numbers
import re
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from exo_jupyter.protocol.errors import ExoError

# Control characters, line separators and overrides of the writing direction. Python calls more unprintable,
# such as the wide space of Japanese and the half-space of Persian, which ordinary names hold.
_BREAKS_A_LINE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class Checks:
    """Checks arguments by their kind.

    Each method returns its value as a plain Python one, or raises `error`.
    """

    error: type[ExoError]

    def refuse(self, name: str, wanted: str, value: object) -> NoReturn:
        raise self.error(f"{name} must be {wanted}, not {reprlib.repr(value)}.")

    def known_options(self, given: Collection[str], known: Collection[str]) -> None:
        for option in (name[:100] for name in given if name not in known):
            close = difflib.get_close_matches(option, known, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
            raise self.error(f"There is no option {option!r}. {remedy}")

    def whole(self, name: str, value: object, low: int, high: int) -> int:
        if (
            isinstance(value, bool)
            or not isinstance(value, int | np.integer)
            or not low <= int(value) <= high
        ):
            self.refuse(name, f"a whole number from {low:,} to {high:,}", value)
        return int(value)

    def real(self, name: str, value: Any, low: float, high: float) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= value <= high:  # type: ignore[operator]
            self.refuse(name, f"a number from {low:,} to {high:,}", value)
        return float(value)

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool | np.bool_):
            self.refuse(name, "True or False", value)
        return bool(value)

    def choice(self, name: str, value: object, choices: Collection[str]) -> Any:
        if not isinstance(value, str) or value not in choices:
            self.refuse(name, "one of " + ", ".join(map(repr, choices)), value)
        return value

    def text(self, name: str, value: object, longest: int) -> str:
        if not isinstance(value, str):
            self.refuse(name, "a string", value)
        if len(value) > longest:
            raise self.error(
                f"{name} has {len(value):,} characters, and the limit is {longest:,}. Shorten it."
            )
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.error(
                f"{name} has half of a surrogate pair at index {error.start}, which is not text. Remove it."
            ) from None
        return str(value)

    def label(self, name: str, value: object, longest: int) -> str:
        """Text that can stand on one line and in a command."""
        text = self.text(name, value, longest)
        is_seen = any(character.isprintable() for character in text.strip())
        if not is_seen or _BREAKS_A_LINE.search(text):
            self.refuse(name, "printable text, not empty", value)
        return text

    def items(self, name: str, value: object, wanted: str, most: int) -> list[Any]:
        if isinstance(value, np.ndarray) and value.ndim == 1:
            value = value[: most + 1].tolist()
        if not isinstance(value, list | tuple | range):
            self.refuse(name, wanted, value)
        if len(value[: most + 1]) > most:
            raise self.error(f"{name} has more than the limit of {most:,} entries. Shorten it.")
        return list(value)
