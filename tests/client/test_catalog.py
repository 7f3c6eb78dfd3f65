"""Cards with a real Manager and real ranks."""

import json

import pytest

import exo_jupyter as exo
from exo_jupyter.commands import cli
from exo_jupyter.config.model_cards import cards_folder
from exo_jupyter.conformance import checkpoints
from exo_jupyter.planning.estimates import estimate
from exo_jupyter.protocol.cards import ModelCard

pytestmark = pytest.mark.ranks_in_threads

GB = 10**9


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    cards_folder().mkdir(parents=True)
    return cards_folder()


def only(memory):
    return [exo.Host("localhost", memory=memory)]


def test_the_catalog_says_what_fits_without_the_hub(folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (folder / "mine.toml").write_text('version = 1\nid = "me/mine"\nquantization = "<b>4</b>"')
    (folder / "bad.toml").write_text("version = 1\nid = 7")
    catalog = exo.catalog(hosts=only("560MB"))
    cards = {card.name: card for card in catalog}
    assert [card.name for card in catalog if card.fits] == ["smollm2-135m"]
    assert (cards["smollm2-135m"].hosts, cards["mine"].fits) == (("localhost",), None)
    assert 377 * GB < cards["deepseek-v3.2-4bit"].shortfall < 380 * GB
    [problem] = catalog.problems
    assert f"{folder}/bad.toml cannot be used. id must be a string" in problem
    for shown in (str(catalog), catalog._repr_html_()):
        assert all(part in shown for part in ("560 MB usable on localhost", "GB short", "your card", problem))
    assert all("&lt;b&gt;4" in each._repr_html_() for each in (catalog, cards["mine"]))


def test_a_host_that_cannot_be_reached_is_left_out():
    absent = exo.Host("attic", ssh_options=["-F", "none", "-o", "ProxyCommand=false"])  # contacts nothing
    lines = str(exo.catalog(hosts=[*only("560MB"), absent])).splitlines()
    assert lines[0].endswith("560 MB usable on localhost")
    assert "attic" in lines[-2]


def test_the_command_line_prints_the_catalog(capsys):
    assert cli.main(["catalog", "--hosts", "localhost"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1:4] for line in lines if "smollm2-135m" in line] == [["yes,", "on", "localhost"]]


def test_a_model_is_cut_only_between_layers_and_takes_the_fewest_hosts():
    card = ModelCard("lab/toy", "toy", layers=4, bytes=40 * GB)
    assert estimate(card, {"a": 12 * GB, "b": 35 * GB, "c": 5 * GB, "d": 11 * GB}).hosts == ("b", "a")
    crumbs = {"a": 19 * GB, "b": 18 * GB, "c": 17 * GB}
    short = estimate(card, crumbs)
    assert (short.fits, short.shortfall < 2 * GB) == (False, True)
    assert estimate(card, crumbs | {"a": 19 * GB + short.shortfall}).fits


@pytest.mark.slow
def test_a_card_agrees_with_the_models_own_files_and_with_a_plan():
    def card(memory):
        return next(card for card in exo.catalog(hosts=only(memory)) if card.name == "smollm2-135m")

    needed = 200_000_000 + card(200_000_000).shortfall
    assert (card(needed).fits, card(needed - 1).fits) == (True, False)
    plan = exo.plan("smollm2-135m", hosts=only(needed * 1.03))
    assert (plan.fits, plan.n_layers) == (True, card(needed).layers)
    assert not exo.plan("smollm2-135m", hosts=only(needed * 0.9)).fits


def test_a_short_name_loads_and_finds_a_model_and_its_defaults_come_first(folder, tmp_path):
    weights = checkpoints.write_random(tmp_path / "weights")
    (weights / "generation_config.json").write_text(json.dumps({"temperature": 0.1, "top_k": 5}))
    (folder / "hot.toml").write_text(f'version = 1\nid = "{weights}"\n[sampling]\ntemperature = 3')
    with exo.load("hot") as model:

        def tokens(**options):
            return model.generate("Hi", max_tokens=24, ignore_eos=True, seed=1, **options).tokens

        assert tokens() == tokens(temperature=3, top_k=5)
        assert tokens() not in (tokens(temperature=0.1), tokens(top_k=0))
        assert exo.load(weights).ranks[0].pid == model.ranks[0].pid
        assert exo.get("hot").name == exo.get(str(weights)).name == "weights"
        with exo.load("hot", name="twin"), pytest.raises(exo.ExoError, match="as 'twin', 'weights'"):
            exo.get("hot")
