"""What the chat widget says of an answer whose ranks are lost."""

import itertools
import os
import signal

import pytest

from exo_jupyter.client.facade import inner
from exo_jupyter.notebook.widgets.chat.page_state import GrowingEntry
from exo_jupyter.protocol.llm.requests import Emitted, Notice
from tests.support.processes import eventually

pytestmark = pytest.mark.exhaustive


def test_an_answer_has_no_rate_until_restarted_ranks_have_read_it_again(talker):
    chat = talker.chat(temperature=1)
    with chat.stream("Go") as stream:
        next(stream)
        source = inner(chat).turn.rounds[-1]
        outputs = source.pending.inbox.items
        os.kill(talker.ranks[1].pid, signal.SIGKILL)
        eventually(lambda: any(isinstance(each, Notice) for each in outputs[:]))
        eventually(lambda: isinstance(outputs[-1], Emitted))
        entry, states = GrowingEntry(source), []
        for output in outputs[:]:  # a page sees only some of these states
            entry._note(output)
            states.append((entry.activity, entry.speed))
    activities = [name for name, _ in itertools.groupby(name for name, _ in states)]
    assert activities[-3:] == ["restarting", "reading", "writing"]
    assert not any(speed for name, speed in states if name != "writing")
