"""A cache's inspector, as a user reads and works it."""

import re

from playwright.sync_api import expect

_POSITIONS = """spans => spans.flatMap(({dataset}) =>
    Array.from({length: dataset.parts ?? 1}, (_, part) => Number(dataset.position) + part))"""
_TOKEN = """(passage, position) => {
    const span = [...passage.querySelectorAll("[data-position]")].find(({dataset}) =>
        position >= dataset.position && position - dataset.position < (dataset.parts ?? 1));
    const share = (position - span.dataset.position + 0.5) / (span.dataset.parts ?? 1);
    const {width, height} = span.getBoundingClientRect();
    const x = width * (span.classList.contains("exo-rtl") ? 1 - share : share);
    return [span.dataset.position, span.dataset.parts && {x, y: height / 2}];
}"""


class InspectorPage:
    """The one in `scope`, which is a page or a locator.

    It reads the text under the map, which has all tokens while there are at most 350 and nothing is zoomed.
    """

    def __init__(self, scope):
        self.root = scope.get_by_role("region", name="Cache inspector")
        self.map = self.root.get_by_role("application")
        self.passage = self.root.get_by_label("Text in view")
        self.tooltip = self.root.get_by_role("tooltip")
        self.python = self.root.get_by_label("Python", exact=True)
        self.table = self.root.get_by_role("table", name="Next token")
        self.head = self.root.get_by_label("Head", exact=True)
        self.status = self.root.get_by_role("status", name="Liveness")
        self.banner = self.root.locator(".exo-banner")
        self.failures = self.root.locator(".exo-failure")
        self.question = self.root.get_by_role("alertdialog")
        self._spans = self.passage.locator("[data-position]")

    @property
    def liveness(self):
        return self.root.get_attribute("data-liveness")

    def wait(self, liveness="current"):
        expect(self.root).to_have_attribute("data-liveness", liveness)

    @property
    def positions(self):
        """Equal to `cache.positions`."""
        return self._spans.evaluate_all(_POSITIONS)

    @property
    def selected(self):
        """Of tokens that share a character, only if all are."""
        return self.passage.locator(".exo-selected").evaluate_all(_POSITIONS)

    @property
    def text(self):
        r"""Of the tokens that are held, with ↵ for a new line and \xe6 for a stray byte."""
        return "".join(self._spans.all_text_contents())

    @property
    def length(self):
        """`len(cache)`, as the heading has it."""
        facts = self.root.locator(".exo-facts > .exo-muted").text_content()
        return int(re.match(r"[\d,]+", facts)[0].replace(",", ""))

    @property
    def measure(self):
        """The name of the pressed button, or None while it shows what one token attends to."""
        pressed = self.root.get_by_role("group", name="Measure").get_by_role("button", pressed=True)
        return next(iter(pressed.all_text_contents()), None)

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def can(self, name):
        return self.button(name).is_visible() and self.button(name).is_enabled()

    def click(self, position, *modifiers):
        """Without a modifier, this clears a selection that is of that token alone."""
        first, point = self.passage.evaluate(_TOKEN, position)
        span = self.passage.locator(f'[data-position="{first}"]')
        span.click(position=point, modifiers=list(modifiers))

    def select(self, first, last=None):
        """The tokens from `first` to `last`, and no others."""
        self.map.press("Escape")
        self.click(first, "Control")
        if last not in (None, first):
            self.click(last, "Shift")
