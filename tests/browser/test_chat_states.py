"""The chat widget's harder states: changes that cross, other scripts, long chats, and models that go."""

import pytest
from playwright.sync_api import expect

from exo_jupyter.conformance.checkpoints import write_scripted
from tests.browser.chat_page import Chat, contents, in_kernel, start, value
from tests.support.talker import write_talker

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

HEBREW = "Python היא שפה טובה!"
SCRIPTS = [
    f"{HEBREW}\n\n- one\n- שתיים and\n\n> مرحبا بالعالم\n\n",
    "| a | ב |\n|---|---|\n| שלום | hi |\n\n",
    '```python\nשלום = "x"\n```\n\n$e = mc^2$ Привет 東京 😀',
]
SOURCE = "<img src=x>\n\n*a* $b$ `c` ![d](e) \\(f\\)"
LONG = """\
pairs = [[dict(role="user", content=f"q{at}"), dict(role="assistant", content=f"a{at}")] for at in range(130)]
pairs[0][1]["content"] = "```\\n" + SOURCE
chat = model.chat("Be brief", messages=sum(pairs, []), max_tokens=3)
chat"""
CUT_OFF = """root => [...root.querySelectorAll("button, input, select, textarea")].filter((each) => {
    const [box, frame] = [each, root].map((it) => it.getBoundingClientRect());
    const isOutside = box.left < frame.left || box.right > frame.right;
    return box.width && (isOutside || each.scrollWidth > box.width + 1);
}).map((each) => each.ariaLabel ?? each.textContent)"""


def directions(elements):
    return elements.evaluate_all("all => all.map((each) => getComputedStyle(each).direction)")


def test_changes_that_cross_lose_nothing_and_the_chat_outlives_its_model(lab):
    for name in ("talker", "other"):
        write_talker(lab.server.root / name)
    cells = [
        "%load_ext exo_jupyter\nchat = talk(1, max_tokens=4)\nchat",
        "%%exo --chat chat --max-tokens 9\nOne",
    ]
    start(lab, "crossing.ipynb", "talker", *cells)
    chat = Chat(lab, 1)
    expect(chat.answers).to_contain_text("9 tokens")
    chat.button("Settings").click()
    chat.setting("System prompt").fill("First")
    chat.button("Regenerate").dblclick()
    expect(chat.answers).to_contain_text("4 tokens")
    assert value(lab, "[chat.system, len(chat._inner.states)]") == ["First", 4]

    for name in ("Top p", "Top k"):
        chat.setting(name).fill("-1")
        chat.setting(name).press("Enter")
    errors = chat.root.get_by_role("group", name="Settings").get_by_role("alert")
    expect(errors).to_contain_text(["Top p must be", "Top k must be"])
    chat.setting("Top k").fill("")
    chat.setting("Max tokens").fill("")
    expect(errors).to_contain_text(["Top p"])
    chat.send("Two")
    expect(chat.status).to_have_text("Writing")
    chat.button("Edit").first.click()
    chat.editor.fill("Typed")
    chat.setting("System prompt").fill("")
    chat.setting("System prompt").blur()
    expect(chat.root.get_by_role("log")).not_to_contain_text("First")
    chat.grows()
    expect(chat.editor).to_have_value("Typed")
    chat.button("Settings").click()
    chat.button("Settings").press("Escape")
    expect(chat.answers.last).to_contain_text("stopped")
    in_kernel(lab, "chat.options['max_tokens'] = 4; chat.edit(0, 'Replaced'); chat.send('Later')")
    expect(chat.questions).to_have_text(["Replaced", "Later"])
    expect(chat.box).to_have_value("Typed")

    chat.probabilities.check()
    chat.tokens.nth(1).click()
    expect(chat.choices).to_have_count(8)
    expect(chat.alternatives).to_contain_text("This drops 1 later turn.")
    chat.choices.last.dblclick()
    expect(chat.questions).to_have_text(["Replaced"])
    expect(chat.answers.locator("footer:visible")).to_contain_text("4 tokens")
    chat.probabilities.uncheck()

    lab.page.evaluate("jupyterapp.shell.currentWidget.content.moveCell(1, 2)")
    chat = Chat(lab, 2)
    expect(chat.box).to_have_value("Typed")
    in_kernel(lab, "other = exo.load('other'); model.unload()")
    chat.shows("gone")
    expect(chat.button("Send")).to_be_disabled()
    expect(chat.button("Regenerate")).to_be_disabled()
    chat.button("Undo").click()
    expect(chat.questions).to_have_text(["Replaced", "Later"])
    chat.button("Redo").click()
    expect(chat.questions).to_have_text(["Replaced"])
    chat.button("Switch to other").click()
    chat.send("Anew")
    expect(chat.answers.locator("footer:visible")).to_have_count(2)
    chat.shows("current")
    assert value(lab, "chat.model.name") == "other"
    expect(lab.output(2).locator(".exo-copy-rest").last).to_contain_text(contents(lab)[-1].strip())
    expect(chat.failures).to_have_count(0)

    chat.send("x" * 40_000)
    expect(chat.failures).to_have_count(1)
    chat.box.fill("Short")
    chat.button("Settings").click()
    chat.button("Edit").last.click()
    lab.command("application:toggle-left-area")
    lab.resize(420, 2400)
    lab.page.wait_for_function("document.querySelector('.exo-chat').clientWidth < 420")
    assert chat.root.evaluate(CUT_OFF) == []


@pytest.mark.parametrize("has_route", [True, False])
def test_a_long_chat_in_any_script_gets_its_heavy_parts_once(lab, has_route):
    write_scripted(lab.server.root / "scripts", {"]": ["An", " answer"]}, context=4096)
    asked = []
    lab.page.on("request", lambda request: "/exo/api/parts/" in request.url and asked.append(request.url))
    if not has_route:
        lab.page.route("**/exo/api/parts/*", lambda route: route.fulfill(status=404))
    start(lab, "scripts.ipynb", "scripts", f"SOURCE = {SOURCE!r}\n{LONG}", "twin = model.chat()\ntwin")
    chat, twin = Chat(lab, 1), Chat(lab, 2)
    twin.wait()
    questions = lab.output(1).locator("article .exo-bubble")  # a search by role takes seconds among so many
    expect(questions).to_have_text([f"q{at}" for at in range(110, 130)])
    chat.button("Show earlier turns").click()
    expect(questions).to_have_count(70)
    chat.button("Show all 130 turns").click()
    expect(questions).to_have_text([f"q{at}" for at in range(130)])
    assert asked == []
    copy = lab.output(1).locator(".exo-copy-rest").nth(0)
    expect(copy).to_be_hidden()
    assert copy.evaluate("copy => copy.parentElement.dataset.mimeType") == "text/markdown"
    expect(copy.locator("pre")).to_have_text(SOURCE)
    assert copy.locator("img, em, a").count() == 0

    messages = [
        {"role": "user", "content": f"{HEBREW}\nAnd English."},
        {"role": "assistant", "content": "".join(SCRIPTS), "reasoning_content": HEBREW},
    ]
    busy = f"while {has_route} and not os.path.exists('parts'): time.sleep(0.05)"
    in_kernel(lab, f"chat.messages = twin.messages = {messages!r}\n{busy}", wait=False)
    expect(questions).to_have_count(1)
    for each in (chat, twin):
        expect(each.texts.locator(".katex")).to_have_count(1)
        expect(each.texts.locator(".hljs-string")).to_have_text('"x"')
    (lab.server.root / "parts").touch()
    assert len(asked) == 2
    lab.errors[:] = [each for each in lab.errors if has_route or "/exo/api/parts/" not in each]
    chat.answers.get_by_text("Reasoning").click()
    assert directions(chat.questions.locator("[dir]")) == ["rtl", "ltr"]
    assert directions(chat.answers.locator(".exo-reasoning p")) == ["rtl"]
    blocks = chat.texts.locator("p, li, td, pre")
    assert directions(blocks) == ["rtl", "ltr", "rtl", "rtl", "rtl", "ltr", "ltr", "ltr"]
    chat.box.fill("שלום world")
    assert directions(chat.box) == ["rtl"]


def test_tokens_that_share_a_character_are_shown_together_also_when_reopened(lab):
    write_scripted(lab.server.root / "bytewise", {"]": list("a東ש".encode())})
    cells = (
        "chat = model.chat(max_tokens=8)\nchat.send('Hi')\nchat.save('bytes.json')\nchat",
        "model.open_chat('bytes.json')",
    )
    start(lab, "bytes.ipynb", "bytewise", *cells)
    for chat in (Chat(lab, 1), Chat(lab, 2)):
        chat.probabilities.check()
        expect(chat.tokens).to_have_text(["a", "東", "ש"])
        chat.tokens.nth(1).click()
        members = chat.alternatives.get_by_role("group").get_by_role("button")
        expect(members).to_contain_text(["\\xe6", "\\x9d", "\\xb1"])
        members.last.click()
        expect(chat.choices.first).to_contain_text("東")
        lab.page.keyboard.press("Escape")
        expect(chat.alternatives).to_be_hidden()
        expect(chat.tokens.nth(1)).to_be_focused()
