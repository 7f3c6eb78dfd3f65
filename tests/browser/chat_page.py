"""The chat widget as a user meets it, and the kernel behind its page."""

import json

from playwright.sync_api import expect

from tests.support.processes import eventually

SETUP = """\
import os, time, warnings
import exo_jupyter as exo

def add(a: int, b: int):
    return a + b

def slowly(rows):
    time.sleep(0.02)
    return rows

def talk(seed, **options):
    return model.chat(temperature=1, seed=seed, edits=[exo.Hook(0, slowly)], **options)
"""


class Chat:
    """The widget that a cell shows. Of a long conversation, it has the last 20 to 40 turns."""

    def __init__(self, lab, cell):
        self.root = lab.output(cell).get_by_role("region", name="Chat")
        self.box = self.root.get_by_role("textbox", name="Message", exact=True)
        self.editor = self.root.get_by_role("textbox", name="Edited message")
        self.questions = self.root.get_by_role("article", name="You")
        self.answers = self.root.get_by_role("article", name="Assistant")
        self.texts = self.answers.locator("> .exo-markdown")
        self.status = self.root.get_by_role("status", name="Activity")
        self.liveness = self.root.get_by_role("status", name="Liveness")
        self.banner = self.root.locator(".exo-banner")
        self.failures = self.root.locator(".exo-failure")
        self.probabilities = self.root.get_by_role("switch", name="Probabilities")
        self.tokens = self.root.get_by_role("toolbar", name="Tokens").get_by_role("button")
        self.alternatives = self.root.get_by_role("dialog", name="Alternatives")
        self.choices = self.alternatives.locator("> button")

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def setting(self, name):
        return self.root.get_by_role("group", name="Settings").get_by_label(name, exact=True)

    def send(self, text):
        self.wait()
        self.box.fill(text)
        self.box.press("Enter")

    def wait(self):
        expect(self.button("Send")).to_be_enabled()

    def shows(self, liveness):
        expect(self.root).to_have_attribute("data-liveness", liveness)

    def words(self):
        return self.texts.last.text_content().split()

    def grows(self):
        count = len(self.words())
        eventually(lambda: len(self.words()) > count + 3)


def start(lab, name, model, *cells, called=None):
    lab.write(name, f"{SETUP}\nmodel = exo.load({model!r}, ranks=2, name={called!r})", *cells)
    lab.open(name)
    lab.command("notebook:run-all-cells")


def in_kernel(lab, code, wait=True):
    """Runs it as a cell would be run. Returns what it printed."""
    script = """async ([code, wait]) => {
        const future = jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code});
        let printed = "";
        future.onIOPub = ({content}) => { printed += content.text ?? "" };
        const reply = wait && (await future.done).content;
        if (reply.status === "error") throw new Error(reply.evalue);
        return printed;
    }"""
    return lab.page.evaluate(script, [code, wait])


def value(lab, expression):
    return json.loads(in_kernel(lab, f"print(__import__('json').dumps({expression}))"))


def contents(lab):
    return [message["content"] for message in value(lab, "chat.messages")]
