"""One reply within a turn, and the results of its tool calls."""

from dataclasses import dataclass, field, replace

from exo_jupyter.client.chat.branching import grafted
from exo_jupyter.client.chat.history import Ending, History, Origin, answer_entry
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.stream import Stream
from exo_jupyter.client.tools.calls import ToolCall, ToolResult
from exo_jupyter.client.tools.execute import not_run
from exo_jupyter.client.tools.functions import Toolbox

_ENDINGS: dict[str | None, Ending] = {"length": "length", "cancelled": "cancelled", None: "failed"}
_REASONS = {
    "length": "the reply was cut off at the token limit.",
    "cancelled": "the turn was cancelled.",
    "failed": "the reply failed.",
}
_OUT_OF_ROUNDS = (
    "The model asked for another tool after max_rounds rounds, so the turn has ended without an answer. "
    "chat.send() lets it go on."
)
_UNFINISHED = "The turn was cancelled while this tool was running."


@dataclass(eq=False)
class Round:
    """Only facts are stored. What follows from them is worked out when it is read, on any thread."""

    before: History
    origin: Origin
    stream: Stream
    toolbox: Toolbox
    is_last: bool  # the turn has used up its rounds
    notices: list[str]
    stem: Reply | None = None  # the beginning of the answer, which the stream continues
    is_cancelled: bool = False
    interrupted: Reply | None = None  # the ranks may add a token before they hear of an interrupt
    begun: int = 0  # calls
    results: list[ToolResult] = field(default_factory=list)

    @property
    def reply(self) -> Reply:
        if self.interrupted:
            return self.interrupted
        written = self.stream._so_far("cancelled" if self.is_cancelled else None)
        return grafted(self.stem, written) if self.stem else written

    @property
    def has_ended(self) -> bool:
        return self.is_cancelled or self.stream._has_ended

    @property
    def ending(self) -> Ending | None:
        return _ENDINGS.get(self.reply.finish_reason) if self.has_ended else None

    @property
    def due(self) -> list[ToolCall]:
        """The calls that the chat must answer and has not."""
        return self._own[len(self.results) :]

    @property
    def is_unfinished(self) -> bool:
        """Of a round that has ended: whether it leaves work, a call to run or another reply to ask for."""
        calls = self.reply.tool_calls
        if self.ending or self.is_last or not calls:
            return False
        return bool(self.due) or not any(map(self._is_callers, calls))

    @property
    def warnings(self) -> list[str]:
        return self.notices + [_OUT_OF_ROUNDS] * (
            self.is_last and not self.ending and self.has_ended and bool(self.due)
        )

    def outcomes(self) -> list[ToolResult]:
        """The results so far, and one for each call that will never have any."""
        known = list(self.results)
        if not self.has_ended or not (reason := self._why_not()):
            return known
        calls = self._own
        known += [ToolResult(call, _UNFINISHED, True) for call in calls[len(known) : self.begun]]
        return known + [not_run(call, reason) for call in calls[len(known) :]]

    def history(self) -> History:
        outcomes = self.outcomes()  # first: the reply then has every call that they answer
        return self.before.plus(answer_entry(self.reply, self.ending, self.origin)).with_results(outcomes)

    def cut_short(self) -> History:
        """What `history` would be if it were cancelled now. It goes on."""
        cut = replace(self, is_cancelled=True, results=list(self.results))
        cut.interrupted = (
            cut.reply
        )  # or the stream might end between a look at its text and one at its ending
        return cut.history()

    def cancel(self) -> None:
        self.is_cancelled = True
        self.stream.cancel()

    @property
    def _own(self) -> list[ToolCall]:
        return [call for call in self.reply.tool_calls if self.ending or not self._is_callers(call)]

    def _why_not(self) -> str | None:
        if ending := self.ending or ("cancelled" if self.is_cancelled and not self.is_last else None):
            return _REASONS[ending]
        return "this turn has used up its rounds of tool calls." if self.is_last else None

    def _is_callers(self, call: ToolCall) -> bool:
        """Whether the tool came as a schema, so that only the caller can give its result."""
        return not call.error and call.name in self.toolbox.names and call.name not in self.toolbox.functions
