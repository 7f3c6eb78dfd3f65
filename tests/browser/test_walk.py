"""A seeded random walk through the page, the kernel and the server, with everything that can go wrong.

After each step the page equals the Python objects and the server, or says that it does not.
"""

import os
import random
import signal

import pytest
from playwright.sync_api import expect

from tests.browser import sidebar
from tests.browser.workbench import NAME, Workbench
from tests.support.processes import eventually
from tests.support.talker import write_talker

pytestmark = pytest.mark.slow

TEXTS = ["Hello", "שלום Python עולם", "東京 😀", "<b>x</b> & y", "Привет"]
STEPS = {}  # each step's function, with its weight and its condition


def step(weight, when=lambda walk: True):
    def register(function):
        STEPS[function] = weight, when
        return function

    return register


def can_chat(walk):
    return walk.now["can_chat"] and len(walk.now["messages"]) < 16


def has_turns(walk):
    return any(message["role"] == "user" for message in walk.now["messages"])


def can_ask_again(walk):
    return walk.now["can_chat"] and has_turns(walk)


def has_rows(walk):
    return walk.now["has_cache"] and len(walk.now["positions"]) > 4


def is_ready(walk):
    return walk.now["is_ready"]


class Walk:
    """Each step acts, and checks that its action was done, and done once."""

    def __init__(self, bench, tunnel, seed):
        self.bench, self.tunnel, self.random = bench, tunnel, random.Random(seed)
        self.chat, self.inspector = bench.chat, bench.inspector
        self.undoable = []  # what the cache held before each change that the page made
        self.now = bench.settle()

    def take(self, function):
        print(function.__name__)  # shown if the test fails
        function(self)
        self.now = self.bench.settle()

    def choose(self):
        possible = {function: weight for function, (weight, when) in STEPS.items() if when(self)}
        return self.random.choices(list(possible), list(possible.values()))[0]

    def press(self, button):
        self.random.choice([button.click, button.dblclick])()

    def text(self):
        return f"{self.random.choice(TEXTS)} {self.random.randrange(1000)}"

    def changed(self, fact):
        eventually(lambda: self.bench.truth()[fact] != self.now[fact], 90)
        return self.bench.settle()

    def chat_changed_once(self):
        after = self.changed("changes")
        assert after["changes"] == self.now["changes"] + 1
        return [message["content"] for message in after["messages"] if message["role"] == "user"]

    def questions(self):
        return [message["content"] for message in self.now["messages"] if message["role"] == "user"]

    def chat_settings(self):
        if self.chat.button("Settings").get_attribute("aria-expanded") != "true":
            self.chat.button("Settings").click()

    # In the chat

    @step(10, can_chat)
    def send(self):
        self.chat.box.fill(text := self.text())
        self.press(self.chat.button("Send"))
        assert self.chat_changed_once() == [*self.questions(), text]

    @step(3, can_ask_again)
    def regenerate(self):
        self.chat.answers.last.hover()
        self.press(self.chat.button("Regenerate"))
        assert self.chat_changed_once() == self.questions()

    @step(3, can_ask_again)
    def edit(self):
        turn = self.random.randrange(len(self.questions()))
        self.chat.questions.nth(turn).hover()
        self.chat.questions.nth(turn).get_by_role("button", name="Edit").click()
        self.chat.editor.fill(text := self.text())
        self.press(self.chat.button("Ask again"))
        assert self.chat_changed_once() == [*self.questions()[:turn], text]

    @step(4, lambda walk: walk.chat.button("Undo").is_enabled())
    def undo(self):
        self.press(self.chat.button("Undo"))
        self.chat_changed_once()

    @step(2, has_turns)
    def clear(self):
        self.press(self.chat.button("Clear"))
        assert self.chat_changed_once() == []

    @step(2)
    def set_max_tokens(self):
        self.chat_settings()
        value = self.random.choice([each for each in "2345" if each != self.now["max_tokens"]])
        self.chat.setting("Max tokens").fill(value)
        self.chat.setting("Max tokens").press("Tab")
        assert self.changed("max_tokens")["max_tokens"] == value

    @step(3, can_ask_again)
    def toggle_the_chats_cache(self):
        was = self.chat.button("Cache").get_attribute("aria-pressed")
        self.press(self.chat.button("Cache"))
        expect(self.chat.button("Cache")).not_to_have_attribute("aria-pressed", was)

    @step(6, lambda walk: is_ready(walk) and not walk.now["can_chat"])
    def switch(self):
        self.press(self.chat.button(f"Switch to {NAME}"))
        self.bench.variant = self.bench.model()["cache_bits"]
        self.chat.shows("current")

    # In the inspector

    @step(5, has_rows)
    def evict(self):
        held = self.now["positions"]
        first = self.random.randrange(1, len(held) - 2)
        chosen = held[first : first + self.random.randint(1, 2)]
        self.inspector.select(chosen[0], chosen[-1])
        self.press(self.inspector.button("Evict"))
        assert self.changed("positions")["positions"] == [each for each in held if each not in chosen]
        self.undoable = [*self.undoable, held][-8:]

    @step(2, has_rows)
    def rewind(self):
        held = self.now["positions"]
        self.inspector.select(held[-3])
        self.press(self.inspector.button("Rewind"))
        assert self.changed("positions")["positions"] == held[:-2]
        self.undoable = [*self.undoable, held][-8:]

    @step(4, lambda walk: walk.now["has_cache"] and walk.undoable)
    def undo_in_the_inspector(self):
        self.press(self.inspector.button("Undo"))
        assert self.changed("positions")["positions"] == self.undoable.pop()

    @step(2, has_rows)
    def fork(self):
        self.press(self.inspector.button("Fork"))
        assert self.changed("forks")["forks"] == self.now["forks"] + 1

    @step(2, has_rows)
    def measure(self):
        name = self.random.choice(["Key norm", "Value norm", "Attention received"])
        self.inspector.button(name).click()
        expect(self.inspector.button(name)).to_have_attribute("aria-pressed", "true")

    @step(15, lambda walk: is_ready(walk) and not has_rows(walk))
    def run_the_caches_cell(self):
        self.bench.renew_cache()
        self.undoable = []

    # In Python

    @step(5, can_chat)
    def send_in_python(self):
        self.bench.python(f"chat.send({self.text()!r})")

    @step(4)
    def change_the_chat_in_python(self):
        changes = [
            f"chat.system = {self.text()!r}",
            "chat.system = None",
            "chat.messages = chat.messages[:-2]",
            f"chat.options['max_tokens'] = {self.random.randint(2, 6)}",
            "chat.clear(); chat.undo()",
        ]
        self.bench.python(self.random.choice(changes))

    @step(5, has_rows)
    def change_the_cache_in_python(self):
        changes = ["cache.evict([cache.positions[1]])", "cache.rewind(2)"]
        if len(self.now["positions"]) < 60:
            changes += ["cache.extend(' 京都')", "cache.generate(max_tokens=3)"]
        self.bench.python(self.random.choice(changes))
        self.undoable = []

    # To the model

    @step(1, is_ready)
    def unload(self):
        self.press(sidebar.button(self.bench.card, f"Unload {NAME}"))
        sidebar.button(sidebar.dialog(self.bench.lab), "Unload").click()
        eventually(lambda: not self.bench.model())

    @step(1, is_ready)
    def unload_in_python(self):
        self.bench.python(f"exo.get({NAME!r}).unload()")

    @step(1, is_ready)
    def restart(self):
        before = self.bench.model()["restarts"]
        self.press(sidebar.button(self.bench.card, f"Restart {NAME}"))
        eventually(lambda: self.bench.model()["restarts"] > before, 90)
        self.bench.settle()
        assert self.bench.model()["restarts"] == before + 1

    @step(2, is_ready)
    def kill_a_rank(self):
        before = self.bench.model()
        os.kill(self.random.choice(before["ranks"])["pid"], signal.SIGKILL)
        eventually(lambda: (now := self.bench.model())["restarts"] > before["restarts"] or now["error"], 90)

    @step(10, lambda walk: not is_ready(walk))
    def load_again(self):
        if self.bench.model():  # it has failed
            self.press(sidebar.button(self.bench.card, "Load again"))
            eventually(lambda: self.bench.model()["status"] == "ready", 90)
        else:
            self.bench.load(ranks=self.random.randint(1, 2))

    @step(1)
    def load_another(self):
        self.bench.load(cache_bits=None if self.bench.variant else 16)

    # To the connection

    @step(1)
    def reload(self):
        lab = self.bench.lab
        lab.command("docmanager:save")
        lab.open(self.bench.notebook)
        lab.command("exo:show")

    @step(1)
    def cut(self):
        self.tunnel.cut()
        self.change_the_chat_in_python()

    @step(1)
    def hang(self):
        self.tunnel.hang()
        self.change_behind_the_page()
        for view in self.bench.views().values():
            expect(view).to_have_attribute("data-liveness", "disconnected")
        expect(self.chat.button("Send")).to_be_disabled()
        assert not self.inspector.can("Fork")
        self.random.choice([self.tunnel.cut, self.tunnel.thaw])()

    @step(1)
    def forget_websockets(self):
        self.tunnel.forget_websockets()
        self.change_behind_the_page()
        expect(self.bench.sidebar).to_have_attribute("data-liveness", "disconnected")

    def change_behind_the_page(self):
        self.bench.python(f"chat.system = {self.text()!r}")
        if has_rows(self):
            self.change_the_cache_in_python()


def walker(lab, tunnel, tmp_path, seed):
    bench = Workbench(lab, write_talker(tmp_path / "talker"))
    bench.run_cells()
    return Walk(bench, tunnel, seed)


def test_a_walk_through_a_loss_an_unload_a_switch_and_a_hung_connection(lab, tunnel, tmp_path):
    walk = walker(lab, tunnel, tmp_path, 0)
    for upset in ("kill_a_rank", "hang", "unload", "load_again", "load_another", "switch"):
        for _ in range(2):
            while STEPS[function := walk.choose()][0] <= 2 or function in (Walk.load_again, Walk.switch):
                pass
            walk.take(function)
        walk.take(getattr(Walk, upset))
    walk.take(Walk.send)


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", [1, 2])
def test_a_long_walk(lab, tunnel, tmp_path, seed):
    walk = walker(lab, tunnel, tmp_path, seed)
    for _ in range(200):
        walk.take(walk.choose())
    print(f"A view that said it was current differed for at most {walk.bench.longest_lie:.1f} s.")
