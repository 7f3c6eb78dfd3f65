"""The pictures that a saved notebook has of caches and traces, read as a person would read them."""

import base64
import dataclasses
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import exo_jupyter as exo
from exo_jupyter.notebook.widgets.inspector.pictures import pictured_cache, pictured_trace
from exo_jupyter.notebook.widgets.inspector.readings import CacheMeter, Focus

pytestmark = pytest.mark.ranks_in_threads

LOW, HIGH = (0x44, 0x01, 0x54, 255), (0xFD, 0xE7, 0x25, 255)  # the ends of viridis


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, ranks=2, name="pictured") as model:
        yield model


class Picture:
    def __init__(self, view):
        self.root = ElementTree.fromstring(re.sub(r"<(img [^>]*|br)>", r"<\1/>", view.html))
        self.plot = self.root.find(".//img/..")
        data = base64.b64decode(self.plot[0].get("src").partition(",")[2])
        self.pixels = np.array(Image.open(io.BytesIO(data)).convert("RGBA"))

    def ticks(self):
        """By position: the pixel at which its tick stands, and the text there."""
        found = {}
        for each in self.plot:
            if len(each) == 2 and each[1].get("dir"):
                share = float(re.search(r"left:([\d.]+)%", each.get("style"))[1]) / 100
                found[int(each[0].text)] = round(share * self.pixels.shape[1]), "".join(each[1].itertext())
        return found


def picture_of(cache, values=None):
    reading = CacheMeter().read(cache, Focus())
    if values:
        rows = np.array([values(position) for position in cache.positions], np.float32)
        reading = dataclasses.replace(reading, values=np.tile(rows, (len(cache.layers), 1)))
    return Picture(pictured_cache(reading))


def test_the_words_of_a_map_are_text(model):
    picture = picture_of(model.prefill("東😀של<b>"))
    ticks = {position: text for position, (_, text) in picture.ticks().items()}
    assert "".join(ticks.values()) == "<s>東😀של<b>"
    assert ticks[4] == "😀"
    assert "rank 1 · localhost" in "".join(picture.root.itertext())


def test_each_tick_stands_at_its_token_on_both_sides_of_a_gap(model):
    cache = model.prefill("abcdefghij" * 9)
    cache.evict([*range(3, 60), 70])
    ticks = picture_of(cache).ticks()
    assert len(ticks) > 5
    for position, (x, text) in ticks.items():
        assert text.startswith(cache.pieces[cache.positions.index(position)])
        row = picture_of(cache, lambda each, at=position: each == at).pixels[0]
        lit = np.flatnonzero((row == HIGH).all(axis=1))
        assert abs(lit[0] - x) <= 1


def test_a_long_cache_under_a_budget_fills_its_map(model):
    cache = model.prefill("Once")
    cache.generate(max_tokens=300, ignore_eos=True, budget=exo.Budget("sinks", keep=32))
    picture, evicted = picture_of(cache), cache.positions[-1] + 1 - len(cache.positions)
    assert evicted > 200
    assert 0.75 < (picture.pixels[..., 3] == 255).mean() < 0.9
    assert f"{evicted}evicted" in "".join(picture.plot.itertext())
    assert "not to scale" in "".join(picture.root.itertext())


def test_an_empty_cache_has_a_blank_map(model):
    cache = model.prefill("a")
    cache.rewind_to(0)
    assert (picture_of(cache).pixels[..., 3] < 255).all()


def test_layers_run_across_the_picture_of_heads(model):
    thumbnails = np.ones((3, 2, 4, 4), np.uint8)
    thumbnails[2, 0, 3, 0] = 255  # the last query of head 0 in the last layer attends to the first key
    picture = Picture(pictured_trace(model.trace("abc"), thumbnails, [0, 1, 3]))
    height, width, _ = picture.pixels.shape
    ys, xs = np.nonzero((picture.pixels == HIGH).all(axis=2))
    assert (int(ys.mean() * 8 / height), int(xs.mean() * 12 / width)) == (3, 8)
    assert tuple(picture.pixels[0, 0]) == LOW
    assert "".join(picture.plot.itertext()).split() == ["head", "0", "1", "layer", "0", "1", "3"]
