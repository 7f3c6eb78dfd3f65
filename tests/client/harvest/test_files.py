"""A harvest that is read with no model: its stored format, its damage, and its strongest examples."""

import json
import shutil
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import exo_jupyter as exo
from exo_jupyter.client.harvest import reader
from exo_jupyter.client.harvest.layout import Manifest
from exo_jupyter.client.harvest.writer import Harvested, HarvestWriter
from exo_jupyter.conformance.checkpoints import START
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import assert_close

FIXTURE = Path(__file__).parents[2] / "fixtures" / "harvest-v1"
# How the fixture was made, with the tiny model.
TEXTS = ["a東b", "", [7, 8, 9], [{"role": "user", "content": "hi"}]]
OPTIONS = {"layers": [1], "positions": slice(1, None), "max_tokens": 8, "edits": [exo.Steer(2, np.ones(64))]}
TOKENS = {0: [START, *"a東b".encode()], 2: [7, 8, 9], 3: [START, *b"[user]h"]}


def written(folder, texts):
    """A harvest of layer 0. Each text is its pieces, and the rows of its last tokens."""
    shape = np.shape(texts[0][1])[1:]
    with HarvestWriter(folder, Manifest("<b>model</b>", 1, "residual", {0: shape}, None), {}) as writer:
        for pieces, rows in texts:
            tokens = range(len(pieces))
            writer.add(Harvested(bytes(16), len(pieces), tokens, pieces, tokens[-len(rows) :], {0: rows}))
        writer.finish()
    return exo.open_harvest(folder)


def test_version_1_opens_with_and_without_this_package(tiny_folder):
    expected = []

    def keep(site, layer, values, positions):
        expected.extend(values[1:] if (site, layer) == ("residual", 1) else [])

    for tokens in TOKENS.values():
        Plain(tiny_folder).extend(tokens, keep)
    found = exo.open_harvest(FIXTURE)
    index = [[n, at, token] for n in TOKENS for at, token in enumerate(TOKENS[n]) if at]
    assert found.index.tolist() == np.load(FIXTURE / "index.npy").tolist() == index
    assert_close(found[1], expected)
    assert_close(np.load(FIXTURE / "residual.1.npy"), expected)
    assert np.load(FIXTURE / "texts.npy").tolist() == [[0, 6], [6, 6], [6, 9], [9, 17]]
    assert np.load(FIXTURE / "pieces.npy").tobytes() == "<s>a東b\7\b\t<s>[user]h".encode()
    assert found.top(1, lambda rows: -np.abs(rows - expected[4]).sum(axis=1), k=1).contexts == ["<s>a東b"]
    assert repr(found).endswith("harvest-v1': residual of layers [1], 4 texts, 14 rows>")


@pytest.mark.ranks_in_threads
def test_version_1_goes_on(tiny_folder, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "acts")
    with exo.load(tiny_folder, ranks=1) as model:
        options = OPTIONS | {"to": folder}
        assert model.harvest([*TEXTS, "c"], **options).index[-2:].tolist() == [[3, 7, 104], [4, 1, 99]]
        (folder / "harvest.inputs").write_bytes(bytes(20))
        with pytest.raises(exo.RequestError, match=r"damaged: harvest\.inputs is cut short"):
            model.harvest([*TEXTS, "c"], **options)


def edited(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        ("harvest.json", Path.unlink, "There is no harvest in"),
        ("harvest.json", edited(version=2, contents=[]), "version 2 of the format.*Upgrade"),
        ("harvest.json", edited(format="other"), "was not written by a harvest"),
        ("harvest.json", edited(done=3), "damaged: harvest.json contradicts itself"),
        ("harvest.json", lambda path: path.write_bytes(b"\x80\x04N."), "damaged: harvest.json is not"),
        ("index.npy", Path.unlink, "damaged: index.npy is missing"),
        ("residual.1.npy", lambda path: path.write_bytes(path.read_bytes()[:-1]), "1.npy is cut short"),
        ("residual.1.npy", lambda path: np.save(path, np.zeros((14, 64))), "did not write"),
        ("residual.1.npy", lambda path: np.save(path, np.array([{}] * 9000)), "did not write"),
        ("index.npy", lambda path: np.load(path, mmap_mode="r+").fill(5), "damaged: its index and its texts"),
    ],
)
def test_damaged_and_newer_files_are_refused(tmp_path, name, damage, complaint):
    folder = shutil.copytree(FIXTURE, tmp_path / "acts")
    damage(folder / name)
    with pytest.raises(exo.RequestError, match=complaint):
        exo.open_harvest(folder).top(1, 0)


@settings(max_examples=60)
@given(st.data())
def test_any_change_to_the_journal_opens_or_is_refused_in_words(tmp_path_factory, data):
    folder = shutil.copytree(FIXTURE, tmp_path_factory.getbasetemp() / "changed", dirs_exist_ok=True)
    whole = json.loads((folder / "harvest.json").read_text())
    place = data.draw(st.sampled_from([whole, whole["contents"], whole["contents"]["counts"]]))
    values = st.none() | st.integers() | st.text(max_size=3) | st.just({"1": [2**31, 2**31], "-1": []})
    place[data.draw(st.sampled_from(sorted(place)))] = data.draw(values)
    (folder / "harvest.json").write_text(json.dumps(whole))
    try:
        said = exo.open_harvest(folder).top(1, 0)._repr_mimebundle_()["text/plain"]
    except exo.RequestError as error:
        said = str(error)
    assert "harvest" in said or "Strongest examples" in said


def test_the_strongest_rows_are_found_across_blocks(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    rows = random.integers(-3, 4, (40, 500, 64)).astype(np.float32)  # whole, so that there are ties
    rows[3, 3] = np.nan
    found = written(tmp_path, [([b"%d," % n for n in range(501)], each) for each in rows])
    flat, direction = rows.reshape(-1, 64), random.integers(-2, 3, 64)
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 2**16 + 256)
    for given_as, values in [
        (direction, flat @ direction),
        (-1, flat[:, -1]),
        (lambda block: np.multiply(block, block, out=block)[:, 2], flat[:, 2] ** 2),
    ]:
        tracemalloc.start()
        examples = found.top(0, given_as, k=20)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < flat.nbytes / 10
        best = sorted(np.flatnonzero(~np.isnan(values)).tolist(), key=lambda row: -values[row])[:20]
        assert (examples.rows.tolist(), examples.values.tolist()) == (best, values[best].tolist())
        assert examples.index[:, :2].tolist() == [[row // 500, row % 500 + 1] for row in best]
        assert examples.pieces == [f"{row % 500 + 1}," for row in best]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((np.ones(3),), r"shape \(3,\), but a row has \(64,\)"),
        ((np.full(64, np.nan),), "NaN or infinity"),
        ((64,), "from -64 to 63"),
        ((0.5,), "whole number"),
        (("north",), "array of numbers"),
        ((np.abs,), r"returned the shape \(14, 64\) for 14 rows"),
        ((0, 0), "k must be"),
    ],
)
def test_a_bad_direction_is_refused(arguments, complaint):
    with pytest.raises(exo.RequestError, match=complaint):
        exo.open_harvest(FIXTURE).top(1, *arguments)


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.tokens, self.text = set(), [], ""
        self.feed(shown._repr_mimebundle_()["text/html"])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.tokens += [dict(attributes)] * ("title" in dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_the_picture_shades_each_token_by_its_value_and_keeps_text_as_text(tmp_path):
    pieces = [b"<script>", b'"><img src=x>', b"\xe6\x9d", b"\xb1", b"$x$\x1b[2J\n"]
    found = written(tmp_path, [(pieces, [[4.0], [0.0], [2.0], [-1.0]])])
    examples = found.top(0, [1], k=1)
    page = Page(examples)
    assert page.tags <= {"div", "b", "span", "table", "tr", "th", "td", "code"}
    assert '<script>"><img src=x>東$x$\\x1b[2J↵' in page.text
    assert "<b>model</b>" in Page(found).text
    assert [token["title"] for token in page.tokens] == [
        "position 0: no row",
        "position 1: 4.000",
        "position 2: 0.000\nposition 3: 2.000",
        "position 4: -1.000",
    ]
    unshaded, strongest, half, negative = (token["style"] for token in page.tokens)
    assert "background" not in unshaded
    assert ("(30,136,229,0.65)" in strongest, "border-bottom" in strongest) == (True, True)
    assert ("(30,136,229,0.32)" in half, "(245,124,0,0.16)" in negative) == (True, True)
    assert '<script>[["><img src=x>]]東$x$\\x1b' in examples._repr_mimebundle_()["text/plain"]
    assert repr(examples) == "<Examples, 1 from residual[0]: '\"><img src=x>'>"
    assert len(found.top(0, [0], k=9)) == 4
