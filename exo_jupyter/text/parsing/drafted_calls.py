"""Holds back the calls at the end of a model's reasoning, since it may end its turn without closing that.

If the reasoning goes on or is closed, they were only drafts, and are part of it.
"""

import re
from collections.abc import Callable
from itertools import islice

from exo_jupyter.text.parsing.splitter import PADDING, OutputPart, Splitter, states_of
from exo_jupyter.text.tools.formats import ToolFormat

_MOST_MENTIONS = 8  # of the opening marker, before the calls: each costs a reading of what is held


class DraftedCalls:
    """Passes on one reply's reasoning, except for the calls that it ends with so far.

    Attributes:
        held: The pieces that are held back. After a release it is a new list.
    """

    def __init__(self, form: ToolFormat) -> None:
        self._states = states_of(None, form)
        self._is_closed = bool(form.close)
        self._opening = re.compile("|".join(map(re.escape, form.openings)))
        self._splitter = Splitter(self._states, "text")
        self._parts: list[OutputPart] = []  # that are in `held`
        self.held: list[str] = []

    def add(self, piece: str) -> str:
        """The reasoning that is certain now."""
        self.held.append(piece)
        parts = self._splitter.add(piece)
        self._parts += parts
        if not any(map(_is_prose, parts)):
            return ""
        count = max(index for index, part in enumerate(self._parts, 1) if _is_prose(part))
        text, at = "".join(self.held), 0
        for part in self._parts[:count]:  # the splitter drops or adds only line breaks
            content = part.text.strip("\n")
            at = text.index(content, at) + len(content)
        self.held, self._parts = [text[at:]], self._parts[count:]
        return text[:at]

    def release(self) -> str:
        """Ends the reasoning, with all that is held as part of it."""
        text, self.held = "".join(self.held), []
        return text

    def end_turn(self, is_readable: Callable[[str], bool]) -> list[OutputPart]:
        """Ends the reasoning together with the turn: gives the rest of it, and the calls that were meant."""
        text = self.release()
        for opening in islice(self._opening.finditer(text), _MOST_MENTIONS + 1):
            splitter = Splitter(self._states, "text")
            parts = splitter.add(text[opening.start() :]) + splitter.finish()
            # Without its closing marker, a call may be only a mention. Some formats have none.
            rest = OutputPart("text" if self._is_closed else "call", "".join(splitter.unclosed))
            parts = [each for each in (*parts, rest) if each.text.strip()]
            if all(kind == "call" and is_readable(raw) for kind, raw in parts):
                before = text[: opening.start()]
                end = max(len(before.rstrip("\n")), len(before) - PADDING)
                return [OutputPart("reasoning", before[:end]), *parts]
        return [OutputPart("reasoning", text)]


def _is_prose(part: OutputPart) -> bool:
    return part.kind == "text" and not part.text.isspace()
