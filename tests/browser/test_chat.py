"""The chat widget in JupyterLab, on two ranks."""

import re

import nbconvert
import nbformat
import pytest
from playwright.sync_api import expect

from exo_jupyter.conformance.checkpoints import write_scripted
from tests.browser.chat_page import Chat, contents, in_kernel, start, value
from tests.support.agent import write_agent
from tests.support.processes import eventually
from tests.support.talker import write_talker

pytestmark = pytest.mark.slow

CODE = 'def f():\n    return "<b>"'
HOSTILE = [
    "<img src=x onerror=\"fetch('/trap')\"> <script>fetch('/trap')</script>\n\n",
    "[click](javascript:fetch('/trap')) ![picture](http://127.0.0.1/trap) [docs](https://example.org/a)\n\n",
    "$\\includegraphics{/trap}$ costs $5 and $10, but **bold** $e = mc^2$\n\n",
    f"```python\n{CODE}\n```\n\n",
    "<b>",
    "The end.",
]


def test_a_conversation_is_typed_changed_and_shared_with_python(lab):
    write_agent(lab.server.root / "agent")
    start(lab, "typed.ipynb", "agent", "chat = model.chat(tools=[add])\nchat")
    chat, keyboard = Chat(lab, 1), lab.page.keyboard
    chat.box.click()
    keyboard.type("add b")  # these keys would add and delete cells
    keyboard.press("Shift+Enter")
    keyboard.type("x")
    chat.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(chat.box).to_have_value("add b\nx")
    keyboard.press("Enter")
    expect(chat.texts).to_have_text(["An answer"])
    expect(chat.box).to_be_focused()
    assert contents(lab) == ["add b\nx", "An answer"]
    used = value(lab, "chat.replies[0].usage.prompt_tokens + 2")
    expect(chat.root.get_by_role("meter", name="Context used")).to_have_attribute("aria-valuenow", str(used))

    in_kernel(lab, "chat.send('#T')")
    expect(chat.texts.last).to_have_text("Seen it.")
    expect(chat.root.get_by_text("Let me see.")).to_have_count(0)
    chat.answers.last.get_by_text("Reasoning").click()
    expect(chat.root.get_by_text("Let me see.")).to_be_visible()
    chat.answers.last.get_by_text("Reasoning").press("Enter")
    expect(chat.root.get_by_text("Let me see.")).to_be_hidden()

    chat.button("Edit").last.click()
    chat.root.get_by_role("textbox", name="Edited message").fill("#A")
    keyboard.press("Enter")
    expect(chat.texts).to_have_text(["An answer", "Adding.", "An answer"])
    expect(chat.answers.nth(1).locator(".exo-call summary")).to_contain_text('add(a=2, b="3")→ 5')
    assert contents(lab)[2:] == ["#A", "Adding.", "5", "An answer"]
    call = chat.answers.nth(1).locator(".exo-call")
    expect(call.get_by_role("definition")).to_have_count(0)
    call.locator("summary").press("Enter")
    expect(call.get_by_role("definition")).to_have_text(['add(a=2, b="3")', "5"])

    chat.button("Settings").click()
    limit = chat.root.get_by_role("textbox", name="Max tokens")
    for text, invalid in [("-1", 1), ("1", 0)]:
        limit.fill(text)
        limit.press("Enter")
        expect(chat.root.get_by_text("Max tokens must be").filter(visible=True)).to_have_count(invalid)
    chat.button("Regenerate").click()
    expect(chat.answers.last).to_contain_text("cut off at the token limit")
    assert (value(lab, "chat.options"), contents(lab)[2:]) == ({"max_tokens": 1}, ["#A", "Adding."])

    chat.send("x" * 5000)
    expect(chat.failures).to_contain_text("the context holds 4,096")
    expect(chat.box).to_have_value("x" * 5000)

    chat.button("Clear").dblclick()
    expect(chat.answers).to_have_count(0)
    expect(chat.root).not_to_contain_text("Adding.")  # nor for a screen reader
    keyboard.type("dd")
    assert contents(lab) == []
    chat.button("Undo").dblclick()
    expect(chat.questions).to_have_text(["add b\nx", "#A"])
    assert contents(lab)[2:] == ["#A", "Adding."]
    expect(chat.failures).to_have_count(1)
    chat.button("Dismiss").click()
    expect(chat.failures).to_have_count(0)
    assert lab.page.evaluate("jupyterapp.shell.currentWidget.model.cells.length") == 2


def test_what_a_model_writes_stays_text_and_so_does_its_name(lab):
    write_scripted(lab.server.root / "hostile", {"]": HOSTILE}, context=4096)
    requests = []
    lab.page.on("request", lambda request: requests.append(request.url))
    start(
        lab,
        "hostile.ipynb",
        "hostile",
        "%load_ext exo_jupyter",
        'chat = %exo chat "<i>Why?</i>"',
        called="<b>name",
    )
    chat = Chat(lab, 2)
    expect(chat.texts).to_contain_text("<b>The end.")
    for shown in (HOSTILE[0].strip(), "[click](javascript:fetch('/trap')) ![picture](", "costs $5 and $10"):
        expect(chat.texts).to_contain_text(shown)
    expect(chat.questions).to_have_text("<i>Why?</i>")
    expect(chat.texts.locator("strong")).to_have_text("bold")
    expect(chat.texts.locator(".katex")).to_have_count(1)
    expect(chat.texts.locator(".hljs-keyword")).to_have_text(["def", "return"])
    assert chat.root.locator("[href]").evaluate_all("all => all.map(a => a.href)") == [
        "https://example.org/a"
    ]
    chat.button("Copy the code").click()
    eventually(lambda: lab.page.evaluate("navigator.clipboard.readText()") == CODE)

    chat.root.get_by_role("switch", name="Probabilities").check()
    expect(chat.root.get_by_role("button", name="<b> 100%")).to_have_text("<b>")
    expect(chat.root.locator(".exo-toolbar b")).to_have_text("<b>name")
    assert chat.root.locator("img, script, i, .exo-question b, .exo-answer b").count() == 0
    assert not [url for url in requests if "trap" in url or not url.startswith((lab.server.url, "blob:"))]


def test_chats_stream_while_cells_block_and_stop_at_once(lab):
    write_talker(lab.server.root / "talker")
    both = "streams = [each.stream('Go') for each in (one, two)]\n"
    printing = "while not all(each._inner.is_over for each in streams):\n"
    printing += "    print('.', end='')\n    time.sleep(0.05)"
    cells = ["one = talk(1, max_tokens=40)\none", "two = talk(2, max_tokens=40)\ntwo", both + printing]
    start(lab, "busy.ipynb", "talker", *cells, "chat = talk(3)\nchat")
    chat = Chat(lab, 4)
    chat.wait()
    question = "[dict(role='user', content='Go')]"
    for seed in (1, 2):
        alone = value(lab, f"model.generate({question}, temperature=1, seed={seed}, max_tokens=40).text")
        assert Chat(lab, seed).words() == alone.split()
    assert set(lab.output(3).text_content()) == {"."}

    chat.send("Go")
    expect(chat.status).to_have_text("Writing")
    in_kernel(lab, "while not os.path.exists('wake'): time.sleep(0.05)", wait=False)
    lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus === 'busy'")
    chat.grows()
    expect(chat.root.locator(".exo-statusbar")).to_contain_text("tokens/s")
    chat.button("Stop").click()
    expect(chat.answers.last).to_contain_text("stopped")
    assert lab.server.request("GET", "exo/api/models/talker").json()["requests"] == 0
    stopped = chat.words()
    chat.send("Again")  # it waits behind the cell
    expect(chat.liveness).to_contain_text("Waiting for the running cell")
    (lab.server.root / "wake").touch()
    expect(chat.answers).to_have_count(2)
    chat.grows()

    in_kernel(lab, "os.kill(model.ranks[1].pid, 9)")
    chat.shows("updating")
    expect(chat.status).to_have_text("Waiting for the model to restart")
    chat.root.get_by_role("log").press("Escape")
    chat.wait()
    expect(chat.root).not_to_contain_text("estart")
    assert [text.split() for text in contents(lab)[1::2]] == [stopped, chat.words()]


def test_an_alternative_is_chosen_and_the_cache_follows_the_conversation(lab):
    write_talker(lab.server.root / "talker")
    start(lab, "branch.ipynb", "talker", "chat = model.chat(temperature=1, seed=1, max_tokens=6)\nchat")
    chat, keyboard = Chat(lab, 1), lab.page.keyboard
    chat.send("Go")
    expect(chat.answers).to_contain_text("6 tokens")
    before = value(lab, "chat.replies[0].pieces")
    chat.root.get_by_role("switch", name="Probabilities").check()
    tokens = chat.root.get_by_role("toolbar", name="Tokens").get_by_role("button")
    assert tokens.all_text_contents() == before
    tokens.first.focus()
    for key in ("ArrowRight", "ArrowRight", "Enter"):
        keyboard.press(key)
    choices = chat.root.get_by_role("dialog", name="Alternatives").get_by_role("button")
    expect(choices).to_have_count(8)
    offered = value(lab, "[each.piece for each in chat.replies[0].top_logprobs[2]]")
    index = next(index for index, piece in enumerate(offered) if piece != before[2])
    choices.nth(index).press("Enter")
    expect(tokens.nth(2)).to_have_text(offered[index])
    expect(chat.answers.locator("footer:visible")).to_contain_text("6 tokens")
    assert tokens.all_text_contents()[:3] == [*before[:2], offered[index]]
    assert contents(lab) == ["Go", "".join(tokens.all_text_contents())]

    chat.button("Cache").click()
    inspector = lab.output(1).get_by_role("region", name="Cache inspector")
    expect(inspector.get_by_label("Text in view")).to_contain_text(contents(lab)[1])
    inspector.get_by_role("button", name="Value norm").click()
    in_kernel(lab, "chat.options.update(max_tokens=None, edits=[exo.Hook(0, slowly)])")
    chat.send("More")
    expect(inspector).to_contain_text(re.compile(r"1\d\d tokens.*generating"))
    chat.button("Stop").click()
    chat.wait()
    expect(inspector).not_to_contain_text("generating")
    expect(inspector).to_contain_text(f"{value(lab, 'len(chat.cache)')} tokens")
    expect(inspector.get_by_role("button", name="Value norm")).to_have_attribute("aria-pressed", "true")
    # The inspector's copy and chat.cache; the one that followed the answer has gone.
    eventually(lambda: value(lab, "sum(each.kind == 'handle' for each in model.caches())") == 2)
    chat.button("Clear").click()
    expect(inspector).to_have_count(0)


def test_a_reload_loses_nothing_and_the_saved_notebook_needs_no_kernel(lab):
    write_talker(lab.server.root / "talker")
    start(lab, "saved.ipynb", "talker", "chat = talk(4)\nchat")
    chat, copy = Chat(lab, 1), lab.output(1).locator(".exo-copy-rest").last
    chat.send("Go")
    chat.grows()
    lab.command("docmanager:save")
    lab.open("saved.ipynb")
    chat.grows()
    chat.button("Stop").click()
    chat.wait()
    text = contents(lab)[1].strip()
    assert chat.words() == text.split()
    expect(copy).to_contain_text(text)
    expect(copy).to_be_hidden()

    lab.command("docmanager:save")
    saved = nbformat.read(lab.server.root / "saved.ipynb", 4)
    assert nbconvert.HTMLExporter(template_name="basic").from_notebook_node(saved)[0].count(text) == 1
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(chat.banner).to_contain_text("Its kernel has ended")
    assert not lab.errors
    lab.open("saved.ipynb")
    expect(copy).to_be_visible()
    expect(copy).to_contain_text(text)
    expect(lab.output(1).first).to_be_hidden()
    lab.errors[:] = [each for each in lab.errors if "widget model not found" not in each]  # ipywidgets' own
