"""Says how a reply is to be read, as plain data: the text worker finds that out, and rank 0 reads."""

from collections.abc import Sequence
from typing import Literal

from exo_jupyter.protocol.wire import Record
from exo_jupyter.text.parsing.reply_reader import CallReader, OfferedTool, ReplyReader
from exo_jupyter.text.parsing.splitter import Splitter, states_of
from exo_jupyter.text.reasoning_formats import reasoning_format_with
from exo_jupyter.text.tools.formats import tool_format_with

ReplyState = Literal["start", "reasoning", "text"]


class ReplyFormat(Record, frozen=True):
    think: str | None  # the marker by which its format of reasoning is known
    calls: tuple[str, str, str] | None  # the name and the markers of its format of calls
    place: ReplyState  # where in the turn the prompt ends
    is_continued: bool
    tools: tuple[OfferedTool, ...]
    salt: bytes  # what the ids of calls follow from

    def reader(self, stops: Sequence[str] = (), *, verbatim: bool = False) -> ReplyReader:
        tags = reasoning_format_with(self.think) if self.think else None
        calls = tool_format_with(*self.calls) if self.calls else None
        first = "plain" if verbatim and self.place == "text" else self.place
        after_marker = self.place != "start" and not self.is_continued
        splitter = Splitter(states_of(tags, calls, verbatim=verbatim), first, after_marker=after_marker)
        return ReplyReader(
            stops, splitter, CallReader(calls, self.tools, self.salt, verbatim) if calls else None
        )
