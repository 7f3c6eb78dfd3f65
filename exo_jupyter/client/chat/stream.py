"""A turn that is under way."""

import asyncio
import warnings
import weakref

from exo_jupyter.client.chat.turn import Turn
from exo_jupyter.client.interrupts import note_iteration
from exo_jupyter.client.reply import Chunk, Reply
from exo_jupyter.client.stream import Chunks
from exo_jupyter.display.live.streaming import show_aside
from exo_jupyter.display.markup.elements import alert, stacked
from exo_jupyter.display.views.tool_calls import result_view
from exo_jupyter.protocol.errors import ChatWarning


class ChatStream(Chunks):
    """Like a Stream, and cancelled in the same ways, but it goes on through the rounds of tool calls.

    The first reply is generated whether or not it is read. Tools run, and later replies start, while the
    stream is iterated, displayed or asked for its result, and on the thread that does so.
    """

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._round = 0  # that iteration has reached
        self._results = 0  # of that round, which it has passed
        self._told: set[str] = set()
        weakref.finalize(self, turn.cancel).atexit = False

    def cancel(self) -> None:
        """Stop within one step, and start no more tools. The chat keeps what was written."""
        self._turn.cancel()

    def result(self) -> Reply:
        """Wait for the end, and return the turn's last reply. Earlier ones are in `chat.replies`."""
        self._warn()
        self._turn.finish()
        self._warn()
        for each in self._turn.rounds:
            if not each.interrupted:
                each.stream.result()  # tells of a restart, and raises a failure
        self._turn.raise_failure()
        return self._turn.reply()

    def __next__(self) -> Chunk:
        note_iteration(self)
        with self._turn.cancelled_by_interrupt():
            while True:
                self._warn()
                if chunk := next(self._turn.rounds[self._round].stream, None) or self._between(StopIteration):
                    return chunk
                if self._needs_step:
                    self._turn.step()

    async def __anext__(self) -> Chunk:
        note_iteration(self, asyncio.current_task())
        with self._turn.cancelled_by_interrupt():
            while True:
                self._warn()
                stream = self._turn.rounds[self._round].stream
                if chunk := await anext(stream, None) or self._between(StopAsyncIteration):
                    return chunk
                if self._needs_step:
                    await self._turn.step_async()

    def __repr__(self) -> str:
        turn, reply = self._turn, self._turn.reply()
        state = (reply.finish_reason or "failed") if turn.is_over else "running"
        return f"<ChatStream {state}, round {len(turn.rounds)}: {reply.text!r}>"

    def _interrupted(self, interrupt: BaseException) -> None:
        self._turn.interrupted(interrupt)

    def _ipython_display_(self) -> None:
        self._show()

    def _show(self, caption: str = "") -> Reply:
        """Each reply and each result is an output of its own, so what a tool prints lands between them."""
        with self._turn.cancelled_by_interrupt():
            for each in self._turn.rounds:  # it grows
                self._told.update(each.notices)
                each.stream._show(caption, each.notices)
                shown = 0
                while True:
                    is_done = each is not self._turn.rounds[-1] or self._turn.is_over
                    for result in each.outcomes()[shown:]:
                        show_aside(result_view(result.content, result.failed))
                        shown += 1
                    if is_done:
                        break
                    self._turn.step()
        if late := self._untold():
            show_aside(stacked(map(alert, late)))
        return self.result()

    @property
    def _needs_step(self) -> bool:
        """Not while there are chunks to pass, so that a caller who sees a call can cancel before it runs."""
        return self._turn.rounds[-1].stream._is_read and not self._turn.is_over

    def _between(self, end: type[Exception]) -> Chunk | None:
        """After a reply's chunks: its next result, if it has one. Otherwise this moves on, or ends."""
        is_over = self._turn.is_over  # first, since another thread may be moving the turn on
        has_next = self._round + 1 < len(self._turn.rounds)
        if results := self._turn.rounds[self._round].outcomes()[self._results :]:
            self._results += 1
            return Chunk("", [], tool_results=results[:1])
        if has_next:
            self._round, self._results = self._round + 1, 0
        elif is_over:
            self._warn()
            self._turn.raise_failure()
            raise end
        return None

    def _untold(self) -> list[str]:
        untold = [text for each in self._turn.rounds for text in each.warnings if text not in self._told]
        self._told.update(untold)
        return untold

    def _warn(self) -> None:
        for text in self._untold():
            warnings.warn_explicit(text, ChatWarning, "exo_jupyter", 0)
