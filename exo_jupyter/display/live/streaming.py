"""Shows an answer while it is generated: redrawn in a notebook, or printed as it comes."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from exo_jupyter.client.chat.turn import ChatStream
from exo_jupyter.client.facade import inner
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.stream import PendingReply, Stream
from exo_jupyter.client.tools.calls import tool_call
from exo_jupyter.display.live.surfaces import CellOutput, Pacer, Surface, in_notebook, progress_surface
from exo_jupyter.display.markup.elements import View, alert, framed, joined, printable, stacked
from exo_jupyter.display.views.answer import (
    Presentation,
    ShownAnswer,
    answer_view,
    call_view,
    pace,
    prefill_view,
    reply_view,
    result_view,
    summary,
    thinking_line,
)
from exo_jupyter.protocol.llm.requests import Emitted, Notice, Prefilled

_REFRESH_SECONDS = 0.03


def show_stream(stream: Stream | ChatStream, caption: str = "") -> Reply:
    """Like `stream.result()`, but shows the reply as it comes. What came before an error stays on show.

    In a chat, each reply and each result is an output of its own, so what a tool prints lands between them.
    """
    if isinstance(stream, Stream):
        return _show_reply(inner(stream), caption)
    turn = inner(stream)
    with turn.cancelled_by_interrupt():
        for each in turn.rounds:  # it grows
            turn.told.update(each.notices)
            _show_reply(each.pending, caption, each.notices)
            shown = 0
            while True:
                is_done = each is not turn.rounds[-1] or turn.is_over
                for result in each.outcomes()[shown:]:
                    _show_aside(result_view(result.content, result.failed))
                    shown += 1
                if is_done:
                    break
                turn.step()
    if late := turn.untold():
        _show_aside(stacked(map(alert, late)))
    return stream.result()


def _show_reply(pending: PendingReply, caption: str, notices: Sequence[str] = ()) -> Reply:
    """Show one reply until it ends. A restart is told of in the display, and not by a warning."""
    style = Presentation(caption, pending.is_raw, notices, pending.schema is not None)
    display = Rendered(CellOutput(), style) if in_notebook() else Printed(progress_surface(), style)
    shown = 0
    try:
        with pending.cancelled_by_interrupt():
            if not pending.has_ended:  # so that a prompt which is mostly cached does not flash a bar
                display.update([], is_paused=pending.is_paused)
            while not pending.has_ended:
                outputs = pending.inbox.items[shown:]
                shown += len(outputs)
                display.update(outputs, is_paused=pending.is_paused)
                pending.inbox.wait(timeout=_REFRESH_SECONDS)
    except KeyboardInterrupt as interrupt:
        display.finish(interrupt.partial)  # type: ignore[attr-defined]
        raise
    finally:
        pending.cancel()
    if late := [item for item in pending.inbox.items[shown:] if isinstance(item, Notice)]:
        display.update(late)
    pending.mute_notices()
    display.finish(pending.so_far())
    return pending.result()


def _show_aside(view: View) -> None:
    """Show something between two answers. A pipe gets only the answers."""
    if in_notebook():
        CellOutput().settle(framed([view]))
    else:
        print(printable(view.text), file=sys.stderr)


class Rendered:
    """An answer in a notebook. It is redrawn whole, since later text can change what Markdown means."""

    def __init__(self, surface: Surface, presentation: Presentation) -> None:
        self._surface = surface
        self._pacer = Pacer(surface)
        self._presentation = presentation
        self._prefill: Prefilled | None = None
        self._emitted: list[Emitted] = []
        self._restarting = self._is_paused = False

    def update(self, outputs: Sequence[object], *, is_paused: bool = False) -> None:
        """Take the request's outputs since the last call. It is called often, also when there are none."""
        for output in outputs:
            self._restarting = isinstance(output, Notice)
            if isinstance(output, Notice):
                notices = [*self._presentation.notices, output.message]
                self._presentation = replace(self._presentation, notices=notices)
            elif isinstance(output, Emitted):
                self._emitted.append(output)
        self._prefill = _last_prefill(outputs) or self._prefill
        self._is_paused = is_paused
        self._pacer.offer(self._so_far)

    def finish(self, reply: Reply) -> None:
        self._surface.settle(reply_view(reply, self._presentation))

    def _so_far(self) -> View:
        if not (self._emitted or self._restarting or self._is_paused):
            return prefill_view(self._prefill) if self._prefill else self._view("reading the prompt…")
        tokens = sum(each.token is not None for each in self._emitted)
        seconds = sum(each.seconds for each in self._emitted[1:])
        doing = "waiting for the restart…" if self._restarting else "writing…"
        progress = joined(
            pace(tokens, (tokens - 1) / seconds if seconds else 0), "paused" if self._is_paused else doing
        )
        return self._view(progress)

    def _view(self, state: str) -> View:
        answer = ShownAnswer(
            "".join(each.text for each in self._emitted),
            "".join(each.reasoning for each in self._emitted),
            [tool_call(call) for each in self._emitted for call in each.calls],
            is_live=True,
        )
        return answer_view(answer, state, self._presentation)


class Printed:
    """Writes the answer to stdout as it comes, and the rest to `surface`. A pipe gets the exact text."""

    def __init__(self, surface: Surface | None, presentation: Presentation) -> None:
        self._surface = surface
        self._caption = presentation.caption
        self._written = 0  # characters of the answer
        self._held = ""  # a carriage return, until it is known whether it ends a line
        self._reasoning = ""
        self._is_paused = False
        for notice in presentation.notices:
            self._tell(printable(f"[{notice}]"))

    def update(self, outputs: Sequence[object], *, is_paused: bool = False) -> None:
        if self._surface and (prefill := _last_prefill(outputs)):
            self._surface.draw(prefill_view(prefill))
        self._think("".join(output.reasoning for output in outputs if isinstance(output, Emitted)))
        if text := "".join(output.text for output in outputs if isinstance(output, Emitted)):
            self._write(text)
        for notice in (output for output in outputs if isinstance(output, Notice)):
            self._tell(printable(f"[{notice.message}]"))
        if is_paused and not self._is_paused:
            self._tell("[paused]")
        self._is_paused = is_paused

    def finish(self, reply: Reply) -> None:
        newline = "\n" if reply.text and not reply.text.endswith("\n") else ""
        self._write(reply.text[self._written :] + newline)
        for line in filter(None, [*(call_view(call).text for call in reply.tool_calls), reply.parse_error]):
            print(printable(line), file=sys.stderr)
        if reply.reasoning and not reply.text and not reply.tool_calls:
            self._tell(printable(f"[The model reasoned, but gave no answer]\n{reply.reasoning}"))
        if self._surface and reply.tokens:
            self._surface.settle(View("", printable(f"[{joined(self._caption, summary(reply))}]")))

    def _think(self, more: str) -> None:
        self._reasoning += more
        if more and self._surface and not self._written:
            self._surface.draw(View("", printable(thinking_line(self._reasoning))))

    def _tell(self, line: str) -> None:
        if self._surface and not self._written:
            self._surface.settle(View("", ""))
        print(f"\n{line}" if self._written and sys.stdout.isatty() else line, file=sys.stderr)

    def _write(self, text: str) -> None:
        if self._surface and not self._written:
            self._surface.settle(View("", ""))
        self._written += len(text)
        if sys.stdout.isatty():
            text, self._held = self._held + text, "\r" if text.endswith("\r") else ""
            text = printable(text.removesuffix("\r"))
        sys.stdout.write(text)
        sys.stdout.flush()


def _last_prefill(outputs: Sequence[object]) -> Prefilled | None:
    """The progress through the prompt, or None once all is read, so that a short one shows no bar."""
    last = next((output for output in reversed(outputs) if isinstance(output, Prefilled)), None)
    return last if last and last.done < last.total else None
