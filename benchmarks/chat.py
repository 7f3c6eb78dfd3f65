"""The chat widget under a flood of tokens, and in a long chat, in JupyterLab with a kernel and a rank."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Figure, medians
from tests.browser.chat_page import Chat, in_kernel, value
from tests.browser.lab import Lab, find_chromium, running_lab
from tests.support.talker import write_talker

_TOKENS = 8000
_CELL = f"""\
import exo_jupyter as exo, json, pathlib
note = lambda reply: pathlib.Path("reply").write_text(json.dumps([reply.text, reply.stats.generation_tps]))
chat = exo.load("talker", ranks=1).chat(temperature=1, max_tokens={_TOKENS})
chat"""
# Notes when each IOPub message comes, and what the page shows before the whole state could mend it.
_FLOOD = """async () => {
    const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    const shown = () => document.querySelector(".exo-answer > .exo-markdown")?.textContent.trim() ?? "";
    const times = [], samples = [];
    const note = () => times.push(performance.now() / 1000);
    await kernel.requestExecute({code: "chat.clear()"}).done;
    while (shown()) await new Promise(requestAnimationFrame);
    kernel.iopubMessage.connect(note);
    const sampling = setInterval(() => samples.push(shown()), 250);
    await kernel.requestExecute({code: "note(chat.send('Go'))"}).done;
    while (document.querySelector(".exo-answer[aria-busy=true]")) await new Promise(requestAnimationFrame);
    clearInterval(sampling);
    kernel.iopubMessage.disconnect(note);
    return [times, samples, shown()];
}"""
_LONG_CELL = """\
import exo_jupyter as exo, time
answer = "## A heading\\n\\n" + "A paragraph of an answer, with **bold** words and `code`. " * 5
pair = lambda at: [dict(role="user", content=f"Question {{at}}"), dict(role="assistant", content=answer)]
chat = exo.load("brief", ranks=1).chat(messages=sum(map(pair, range({turns})), []), max_tokens=8)
chat.send("Warm up");"""
_TURNS = 14  # timed in each round; the saved copy moves turns to its longer outputs meanwhile


class _Flood(NamedTuple):
    tokens_per_second: float
    messages: int  # in the busiest second
    intact: int  # tokens on the page, if it only ever showed a beginning of the reply


class _Costs(NamedTuple):
    """Milliseconds."""

    opening: float  # by the clock
    drawing: float  # of the page's main thread, for a turn
    kernel: float  # of its CPU, for a turn


def widget(rounds: int) -> Iterator[Figure]:
    if not find_chromium():
        print("Skipped chat: there is no chromium on PATH.", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder, running_lab(root := Path(folder), height=900) as lab:
        write_talker(root / "talker", in_turn=True)
        lab.write("flood.ipynb", _CELL)
        lab.open("flood.ipynb")
        lab.command("notebook:run-all-cells")
        lab.page.get_by_role("textbox", name="Message").wait_for()
        floods = [_flood(lab) for _ in range(rounds)]
        write_talker(root / "brief", context=2048)
        short, long = (_costs(lab, turns, rounds) for turns in (20, 2000))
    yield Figure(
        "The page's ms for a turn in a chat of 2,000, against 20", long.drawing, short.drawing, at_most=1.5
    )
    yield Figure("The kernel's ms for it", long.kernel, short.kernel)
    yield Figure("The ms to open it", long.opening, short.opening)
    speed = statistics.median(each.tokens_per_second for each in floods)
    yield Figure("Tokens a second streamed into the chat widget", speed, 2000, at_least=1)
    busiest = max(each.messages for each in floods)
    yield Figure("Its messages in the busiest second, against Jupyter's limit", busiest, 1000, at_most=1)
    intact = min(each.intact for each in floods)
    yield Figure("Tokens that the page shows in order, against those generated", intact, _TOKENS, 1, 1)


def _flood(lab: Lab) -> _Flood:
    times, samples, shown = lab.page.evaluate(_FLOOD)
    text, speed = json.loads((lab.server.root / "reply").read_text())
    is_faithful = any(samples) and all(text.strip().startswith(each) for each in [*samples, shown])
    busiest = max(sum(start <= each < start + 1 for each in times) for start in times)
    return _Flood(speed, busiest, len(shown.split()) if is_faithful else 0)


def _costs(lab: Lab, turns: int, rounds: int) -> _Costs:
    lab.write(name := f"turns{turns}.ipynb", _LONG_CELL.format(turns=turns), "chat")
    lab.open(name)
    lab.command("notebook:run-cell-and-select-next")
    began = time.perf_counter()
    lab.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
    lab.page.locator(".exo-answer").last.wait_for()
    opening = time.perf_counter() - began
    (chat := Chat(lab, 1)).wait()
    in_kernel(lab, "chat.send('Go');")  # by its end, the saved copy has come too
    tools = lab.page.context.new_cdp_session(lab.page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def clocks() -> tuple[float, float]:
        metrics = {each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]}
        return metrics["TaskDuration"], value(lab, "time.process_time()")

    spent = []
    for _ in range(rounds):
        before = clocks()
        for _ in range(_TURNS):  # without locators, whose searches grow with the page
            in_kernel(lab, "chat.send('Go');")
            lab.page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        spent.append([1000 * (now - was) / _TURNS for was, now in zip(before, clocks(), strict=True)])
    chat.shows("current")
    return _Costs(1000 * opening, *medians(spent))
