"""Lays a chat's saved transcript out over several outputs, so that a turn rewrites only a short one."""

from itertools import pairwise

from exo_jupyter.client.chat.history import Entry, History
from exo_jupyter.display.markup.elements import View, printable, stacked
from exo_jupyter.display.views.answer import entry_view, left_out_view, transcript_hint, transcript_title
from exo_jupyter.notebook.widgets.chat.changes import shared_start

# The first output has the heading, and each later one has later messages. These are how many may follow the
# second, the third and the fourth before it takes them in, so the longer one is, the less often it changes.
_MOST_AFTER = (2048, 128, 12)
_KEPT_LAST = 4  # messages that stay in the last output then, where Regenerate and Undo change them
OUTPUTS = len(_MOST_AFTER) + 2


class SavedTranscript:
    """Renders each message once, and joins an output's messages only when they have changed."""

    def __init__(self) -> None:
        self._entries: tuple[Entry, ...] = ()
        self._views: list[View] = []
        self._ends = [0] * len(_MOST_AFTER)  # of the messages in each output but the first and the last
        self._joined: dict[tuple[int, int], View] = {}

    def outputs(self, history: History, model: str) -> list[View]:
        system = history.entries[: history.system is not None]
        unchanged = self._render(history.entries[len(system) :])
        count = len(self._views)
        if is_rewritten := not unchanged:  # all that is there now goes into the output that changes least
            self._ends = [0] * len(_MOST_AFTER)
        for level, most in enumerate(_MOST_AFTER):
            end = max(self._ends[: level + 1])
            if is_rewritten or self._ends[level] > unchanged or count - end > most:
                end = max(0, count - _KEPT_LAST, *self._ends[:level])
            self._ends[level] = end
        known = {span: view for span, view in self._joined.items() if span[1] <= unchanged}
        spans = list(pairwise([0, *self._ends]))
        self._joined = {span: known.get(span) or _joined(self._views[slice(*span)]) for span in spans}
        opening = [entry_view(each, "") for each in system]
        return [
            _joined([transcript_title(history, model), left_out_view(history), *opening]),
            *(self._joined[span] for span in spans),
            _joined([*self._views[self._ends[-1] :], transcript_hint(history)]),
        ]

    def _render(self, entries: tuple[Entry, ...]) -> int:
        """Returns how many of the first messages look as they did."""
        same = shared_start(self._entries, entries)
        fresh = [
            entry_view(entries[at], entries[at - 1].role if at else "") for at in range(same, len(entries))
        ]
        unchanged = same + shared_start(self._views[same:], fresh, by_value=True)
        self._entries, self._views[same:] = entries, fresh
        return unchanged


def _joined(views: list[View]) -> View:
    html, text = stacked(views)
    return View(
        html and f'<div style="padding-left:5px;overflow-wrap:break-word">{html}</div>', printable(text)
    )
