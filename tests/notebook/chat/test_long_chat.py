"""A long chat in a real kernel with no browser: what a turn sends, and what the notebook then holds."""

import json
from statistics import median

import nbconvert
import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.talker import write_talker

pytestmark = pytest.mark.slow

SETUP = """\
import exo_jupyter as exo
from exo_jupyter.notebook.widgets.chat.widget import _widgets

model = exo.load("talker")

def shown(turns):
    roles = "user", "assistant"
    messages = [dict(role=role, content=f"{role} {at}.") for at in range(turns) for role in roles]
    display(chat := model.chat(messages=messages, max_tokens=1))
    # Until a view says hello, the state is repeated, which would be counted with some turn.
    _widgets[chat]._handle_custom_msg({"link": "hello"}, [])
    return chat
"""
TURNS = 9


class CountingClient(NotebookClient):
    """Counts all bytes on IOPub, whichever cell they name, towards the cell that runs."""

    async def _async_poll_output_msg(self, parent_msg_id, cell, cell_index):
        channel, receive = self.kc.iopub_channel, self.kc.iopub_channel.get_msg
        cell.metadata["bytes"] = 0

        async def counted(**options):
            message = await receive(**options)
            cell.metadata["bytes"] += len(json.dumps(message, default=str))
            return message

        channel.get_msg = counted
        try:
            await super()._async_poll_output_msg(parent_msg_id, cell, cell_index)
        finally:
            channel.get_msg = receive


def test_a_turn_in_2000_sends_what_one_in_20_does_and_the_notebook_has_them_all(tmp_path):
    write_talker(tmp_path / "talker", context=512)
    asking = [f"_ = chat.send('Question {at}.')" for at in range(TURNS)]
    sources = [SETUP, "chat = shown(20)", *asking, "chat = shown(2000)", *asking]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    CountingClient(notebook, store_widget_state=False, startup_timeout=240).execute(cwd=tmp_path)

    opening = notebook.cells[-TURNS - 1]
    short, long = (
        [each.metadata.bytes for each in cells]
        for cells in (notebook.cells[2 : 2 + TURNS], notebook.cells[-TURNS:])
    )
    assert median(long) <= 1.5 * median(short)
    assert max(long) < opening.metadata.bytes / 20
    questions = [*(f"user {at}." for at in range(2000)), *(f"Question {at}." for at in range(TURNS))]
    text = "\n".join(output.data["text/plain"] for output in opening.outputs)
    assert [line[6:] for line in text.splitlines() if line.startswith("user: ")] == questions
    html = nbconvert.HTMLExporter(template_name="basic").from_notebook_node(
        nbformat.v4.new_notebook(cells=[opening])
    )[0]
    assert (html.count("user "), html.count("Question "), "2,009 turns" in html) == (2000, TURNS, True)
