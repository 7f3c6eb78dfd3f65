"""Card files, and what they do to the options of a load."""

import os
import re
from pathlib import Path

import pytest

from exo_jupyter.config.load_options import load_options
from exo_jupyter.config.model_cards import cards_folder, read_card_files
from exo_jupyter.protocol.cards import ModelCard
from exo_jupyter.protocol.errors import LoadError

FIXTURE = (Path(__file__).parents[1] / "fixtures" / "card-v1.toml").read_text(encoding="utf-8")
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)
    cards_folder().mkdir(parents=True)
    return cards_folder()


def options(source):
    return load_options({"source": source})


def test_the_shipped_cards_are_whole_and_name_their_sources():
    cards = read_card_files().cards
    assert len({card.name for card in cards}) == len({card.id for card in cards}) == len(cards) <= 20
    for card in cards:
        assert all(getattr(card, name) for name in set(ModelCard.__struct_fields__) - {"sampling", "file"}), (
            card
        )
        assert card.id.split("/")[1] in card.source


@pytest.mark.parametrize(("bits", "size"), [(4, 378_086_226_621), (8, 755_957_120_916)])
def test_deepseek_has_cards(bits, size):
    card = read_card_files().describing(f"mlx-community/DeepSeek-V3.2-{bits}bit")
    assert (card.bytes, card.layers, card.hidden_size, card.kv_heads) == (size, 61, 7168, 128)
    assert "thinking_toggle" in card.capabilities


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_version_1_is_read_however_an_editor_saved_it(folder, encoding, newline):
    (folder / "mine.toml").write_text(FIXTURE, encoding=encoding, newline=newline)
    figures = ("llama", 32, 4096, 8, 4_500_000_000, "4bit", 32_768, ("text", "tools"))
    sampling, file = {"temperature": 0.7, "top_k": 40}, str(folder / "mine.toml")
    expected = ModelCard("my-lab/Tuned-8B-4bit", "tuned", *figures, sampling, "Zoë's config.json", file)
    assert options("tuned").card == expected


def test_a_short_name_and_its_id_are_the_same_load():
    assert options("smollm2-135m") == options("SmolLM2-135M") == options(SMALL)
    assert (options("smollm2-135m").source, options("smollm2-135m").name) == (SMALL, "SmolLM2-135M-Instruct")
    assert options("nobody/has-a-card").card is None


def test_only_a_models_folder_comes_before_a_short_name(tmp_path):
    (tmp_path / "gpt-2").write_text("notes")
    (tmp_path / "smollm2-135m").mkdir()
    assert (options("gpt-2").source, options("smollm2-135m").source) == ("openai-community/gpt2", SMALL)
    (tmp_path / "smollm2-135m" / "config.json").write_text("{}")
    assert (options("smollm2-135m").source, options("smollm2-135m").card) == (
        f"{tmp_path}/smollm2-135m",
        None,
    )


def test_a_card_for_a_shipped_id_changes_only_what_it_states(folder):
    before = options(SMALL)
    (folder / "warm.toml").write_text(f'version = 1\nid = "{SMALL}"\n[sampling]\ntemperature = 1')
    after = options("smollm2-135m")
    assert (after.sampling, after.card.layers) == ({"temperature": 1.0}, 30)
    assert before.differences(after) == ["its card's sampling={}"]


def test_a_users_name_comes_first_and_the_shipped_card_stays(folder):
    (folder / "Qwen3-0.6B-4bit.toml").write_text('version = 1\nid = "me/mine"')
    assert options("qwen3-0.6b-4bit").source == "me/mine"
    assert options("mlx-community/Qwen3-0.6B-4bit").sampling["top_k"] == 20


def test_a_card_can_stand_for_a_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder / "mine.toml").write_text('version = 1\nid = "~/weights/"')
    with pytest.raises(LoadError, match=r"mine\.toml is .*weights, which is no folder"):
        options("mine")
    (tmp_path / "weights").mkdir()
    assert options("mine") == options("./weights")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("version = 1", "", "version is missing"),
        ("version = 1", "version = 2\nnovelty = 1", "version 2, which needs a newer"),
        ("version = 1", "version = true", "version must be a whole number"),
        ('id = "my-lab/Tuned-8B-4bit"', "", "id is missing"),
        ("my-lab/", "./", "id must be a Hub id"),
        ("layers = 32", "layers = 0", "layers must be a whole number from 1"),
        ("layers = 32", "layer = 32", "Did you mean 'layers'?"),
        ("4_500_000_000", '"4.5GB"', "bytes must be a whole number"),
        ("4_500_000_000", "4,500,000,000", "The line is 'bytes = 4,500,000,000'"),
        ("layers = ", "layers =\xa0", r"The line is 'layers =\xa032'"),
        ("top_k = 40", "top_k =", "The line is 'top_k ='"),
        ('"tools"', '"tool"', "Each of capabilities must be one of"),
        ("0.7", "nan", "temperature must be a number"),
        ("top_k", "top-k", "Did you mean 'top_k'?"),
        ("[sampling]", "", "temperature belongs below"),
        ("top_k = 40", "layers = 3", "layers belongs above"),
        pytest.param("0.7", "[" * 30_000, "not valid TOML", id="nested"),
        pytest.param("0.7", "0.7" + " " * 70_000, "at most 65,536 bytes", id="large"),
    ],
)
def test_a_bad_card_is_explained_and_stops_only_its_own_name(folder, old, new, reason):
    (folder / "tuned.toml").write_text(FIXTURE.replace(old, new), encoding="utf-8")
    with pytest.raises(LoadError, match=rf"tuned\.toml cannot be used\..*{re.escape(reason)}"):
        options("tuned")
    with pytest.warns(UserWarning, match=re.escape(reason)) as warned:
        assert options("smollm2-135m").source == SMALL
    assert warned[0].filename == str(folder / "tuned.toml")


def test_two_cards_with_one_name_make_it_an_error(folder):
    for file in "ab":
        (folder / f"{file}.toml").write_text(f'version = 1\nid = "me/{file}"\nname = "mine"')
    with pytest.raises(LoadError, match=r"b\.toml cannot be used\. .*a\.toml has the same name"):
        options("mine")


def test_what_is_no_text_file_is_reported_without_waiting_for_it(folder):
    os.mkfifo(folder / "pipe.toml")
    (folder / "latin.toml").write_text(FIXTURE, encoding="latin-1")
    (folder / ".hidden.toml").write_text("an editor's draft")
    latin, pipe = read_card_files().problems
    assert ("Save it as UTF-8" in latin.reason, "must be a file" in pipe.reason) == (True, True)
