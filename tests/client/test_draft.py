"""Draft models, through real loads. Only the times are made up, so that a draft always seems to pay."""

import re
import shutil

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.cluster.deployment import prepare
from exo_jupyter.config.load_options import load_options
from exo_jupyter.conformance import checkpoints
from exo_jupyter.rank.llm.draft_model import DraftModel
from exo_jupyter.rank.llm.scheduling.draft_cost import DraftCost, Pace
from tests.support.caches import cramped, ids
from tests.support.delays import started_together
from tests.support.engines import needs_cpu
from tests.support.losses import lose_rank
from tests.support.processes import eventually

pytestmark = [pytest.mark.ranks_in_threads, needs_cpu]

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 40, "reuse": False}
SEEDED = GREEDY | {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 5}


@pytest.fixture(autouse=True)
def _steps_are_dear(monkeypatch):
    monkeypatch.setattr(DraftCost, "pace", lambda _, streams, depth: Pace(1e4, streams))
    monkeypatch.setattr(DraftCost, "observe", lambda *_: None)


def write_twin(folder, vocab=320, **settings):
    """Much like the tiny model, with its embedding cut or padded to `vocab`."""
    config, weights = checkpoints.llama(context=200_000, **settings)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = np.resize(weights[name], (vocab, 64))
    weights["lm_head.weight"][320:] *= 9  # the padding would win, were it not left out
    weights["model.layers.3.mlp.down_proj.weight"] *= 0.7
    return checkpoints.write(folder, config | {"vocab_size": vocab}, weights)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return write_twin(tmp_path_factory.mktemp("drafts") / "twin", vocab=384)


@pytest.fixture
def model(tiny_folder, twin):
    with exo.load(tiny_folder, draft=twin) as model:
        yield model


def drafted(model, prompt, **options):
    """A reply that has been shown to equal the one without speculation, and to have used the draft."""
    reply, plain = (model.generate(prompt, **options, speculate=on) for on in (True, False))
    assert (reply.tokens, plain.stats.drafted, plain.stats.accepted) == (plain.tokens, 0, 0)
    assert len(reply.tokens) / 3 < reply.stats.accepted <= min(reply.stats.drafted, len(reply.tokens))
    return reply


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ranks": 2},
        {"ranks": 2, "strategy": "tensor"},
        pytest.param({"engine": "mlx"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_draft_changes_only_the_number_of_steps(tiny_folder, twin, options):
    with exo.load(tiny_folder, draft=twin, **options) as model:
        replies = [drafted(model, ids(20), **each) for each in (GREEDY, SEEDED)]
        assert any(reply.stats.accepted < reply.stats.drafted for reply in replies)


def test_lookup_is_counted_too(tmp_path):
    with exo.load(checkpoints.write_scripted(tmp_path / "echo", {"a": list(range(1, 30))})) as model:
        stats = model.generate([*range(1, 30), 1, 2, 3, 4, 5, 6], temperature=0).stats
    assert 15 < stats.accepted <= stats.drafted


def test_a_draft_with_fewer_rows_and_a_window_follows_a_long_text(tiny_folder, tmp_path):
    small = write_twin(tmp_path / "small", vocab=300, model_type="mistral", sliding_window=48)
    with exo.load(tiny_folder, draft=small) as model:
        prompt, options = [*ids(60), 310], SEEDED | {"max_tokens": 120, "temperature": 3.0, "top_p": 1.0}
        assert max(drafted(model, prompt, **options).tokens) >= 300
        assert not any("failed" in line.text for line in loading.logs(model.name))


def test_rank_0_holds_the_weights_that_were_planned(tiny_folder, twin, model):
    planned = exo.plan(tiny_folder, draft=twin).ranks[0].weight_bytes
    assert model.ranks[0].weight_bytes == pytest.approx(planned, rel=0.02)
    assert "draft twin" in model._repr_mimebundle_()["text/plain"]


def test_chats_and_held_caches_are_as_without_it(model):
    options = {name: value for name, value in SEEDED.items() if name != "reuse"}
    chats = [model.chat(**options, speculate=on) for on in (True, False)]
    for text in ("Hi", "More"):
        fast, plain = (chat.send(text) for chat in chats)
        assert (fast.tokens, fast.stats.accepted > 10) == (plain.tokens, True)
    caches = [model.prefill(ids(30)) for _ in range(2)]
    for _ in range(2):
        assert caches[0].generate(**options).stats.accepted > 10
        caches[1].generate(**options, speculate=False)
    assert caches[0].tokens == caches[1].tokens
    np.testing.assert_allclose(caches[0].keys(3), caches[1].keys(3), atol=1e-4)
    for cache in caches:
        cache.free()


def test_its_caches_are_taken_from_paused_replies_and_freed_with_their_requests(model):
    streams = [model.stream(ids(20, seed), **SEEDED | {"max_tokens": 100_000}) for seed in range(2)]
    for stream in streams:
        next(chunk for index, chunk in enumerate(stream) if index == 3)
        stream.pause()
    assert model.generate(ids(20), **SEEDED | {"max_tokens": 200}).stats.accepted > 60
    for stream in streams:
        stream.cancel()
        stream.result()
    model.clear_prefixes()
    eventually(lambda: model.ranks[0].cache_bytes == 0)


def test_replies_that_are_preempted_stay_the_same(tiny_folder, twin):
    options = SEEDED | {"max_tokens": 150}
    with cramped(tiny_folder, 256, spare=2000, draft=twin) as model:
        streams = started_together(model, [(ids(60, seed), options) for seed in range(3)])
        replies = [stream.result() for stream in streams]
        assert all(sum(getattr(each.stats, name) for each in replies) for name in ("preemptions", "accepted"))
        for seed, reply in enumerate(replies):
            assert reply.tokens == model.generate(ids(60, seed), **options, speculate=False).tokens


def test_a_draft_that_fails_fails_no_request(model, monkeypatch, capsys):
    expected, logits = drafted(model, ids(20), **SEEDED).tokens, DraftModel._logits

    def failing(self, sequence, text):
        return logits(self, sequence, text) * (np.nan if len(text) > 30 else 1)

    with monkeypatch.context() as patch:
        patch.setattr(DraftModel, "_logits", failing)
        assert model.generate(ids(20), **SEEDED).tokens == expected
    assert capsys.readouterr().err.count("The draft failed") == 1
    drafted(model, ids(20), **SEEDED)
    with monkeypatch.context() as patch:
        patch.setattr(DraftModel, "_logits", failing)
        model.map([ids(40)] * 3, **SEEDED)
    assert "it is off until the next launch" in capsys.readouterr().err


def test_the_plan_counts_it_on_rank_0(tiny_folder, twin):
    with_it, without = (exo.plan(tiny_folder, ranks=2, context=2048, draft=each) for each in (twin, None))
    weights = with_it.ranks[0].weight_bytes - without.ranks[0].weight_bytes
    assert weights < (twin / "model.safetensors").stat().st_size / 3  # it is quantised
    caches = 2 * 1024 * 4 * 2 * 32 * 4  # rows, layers, keys and values, their width, bytes
    assert with_it.ranks[0].memory - without.ranks[0].memory > weights + caches
    assert with_it.ranks[1] == without.ranks[1]
    assert "draft twin" in str(with_it)
    assert "no smaller" not in str(with_it)
    assert "is no smaller than the model" in str(exo.plan(tiny_folder, bits=4, draft=twin))
    hosts = [exo.Host("localhost", memory=sum(rank.memory for rank in without.ranks) + 1000)]
    assert (
        "leaving out draft" in exo.plan(tiny_folder, ranks=2, context=2048, draft=twin, hosts=hosts).problem
    )


def test_another_vocabulary_is_refused_but_not_the_same_one_written_differently(tiny_folder, tmp_path):
    other = write_twin(tmp_path / "other")
    with (other / "tokenizer.json").open("a") as file:
        file.write("\n")
    assert exo.plan(tiny_folder, draft=other).fits
    checkpoints.write_tokenizer(other, ["more"])
    for call in (exo.plan, exo.load):
        with pytest.raises(
            exo.LoadError, match=r"draft \S+other cannot.* another vocabulary.* 260 is 'more'"
        ):
            call(tiny_folder, draft=other)


def test_a_refusal_says_that_it_is_about_the_draft(tiny_folder, tmp_path):
    narrow = write_twin(tmp_path, model_type="mistral", sliding_window=1)
    for draft, message in [
        (True, "draft must be a Hub id or a folder"),
        ("./nope", "Check the spelling of draft"),
        (narrow / "config.json", "As draft, give the folder"),
        (narrow, "The draft .* Its context or window is 1, too few"),
    ]:
        with pytest.raises(exo.LoadError, match=message):
            exo.load(tiny_folder, draft=draft)


def test_the_plan_says_why_a_draft_falls_to_mlx(tiny_folder, twin, tmp_path):
    plan = str(exo.plan(tiny_folder, draft=write_twin(tmp_path, hidden_act="gelu")))
    assert re.search(r"(?s)The draft runs on the mlx engine, since cpu.*hidden_act", plan)
    assert "mlx" not in str(exo.plan(tiny_folder, draft=twin))


def draft_after_a_loss(model):
    lose_rank(model)
    return next(info.draft for info in loading.listing() if info.name == model.name)


def test_it_belongs_to_its_load_and_outlives_a_rank_if_its_files_do(tiny_folder, tmp_path):
    draft, seen = write_twin(tmp_path / "twin"), []
    with loading.start(load_options({"source": tiny_folder, "draft": draft}), "never", seen.append) as model:
        assert "draft" in {line.label for info in seen for line in info.stages}
        assert exo.load(tiny_folder, draft=draft).ranks[0].pid == model.ranks[0].pid
        with pytest.raises(exo.LoadError, match="already loaded with draft="):
            exo.load(tiny_folder)

        assert draft_after_a_loss(model) == str(draft)
        expected = drafted(model, ids(20), **SEEDED).tokens
        shutil.rmtree(draft)
        with pytest.raises(exo.LoadError, match="a draft whose files have changed"):
            exo.load(tiny_folder, draft=write_twin(draft))
        assert draft_after_a_loss(model) is None
        assert model.generate(ids(20), **SEEDED).tokens == expected


def test_a_relaunch_leaves_it_out_while_there_is_no_room_for_it(tiny_folder, twin, monkeypatch):
    alone = exo.plan(tiny_folder, context=256).ranks[0].memory
    with exo.load(tiny_folder, draft=twin, context=256) as model:
        with monkeypatch.context() as patch:
            patch.setattr(prepare, "usable_memory", lambda *_: alone + 1000)
            assert draft_after_a_loss(model) is None
        with pytest.raises(exo.LoadError, match="its draft left out by a relaunch"):
            exo.load(tiny_folder, draft=twin, context=256)
        assert draft_after_a_loss(model) == str(twin)
