"""What a harvest holds, and how it goes on after anything that can stop it."""

import errno
import itertools
import os
import resource
import shutil
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client import journal
from exo_jupyter.client.batch import Batch
from exo_jupyter.client.facade import inner
from exo_jupyter.client.harvest import writer
from exo_jupyter.cluster.deployment.request_log import RequestLog
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.checkpoints import START
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.llm.requests import TraceRequest
from exo_jupyter.rank.llm.model_runner import ModelRunner
from tests.support.caches import assert_close, ids
from tests.support.losses import kill_in_next_call
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

CONTEXT = 100
TEXTS = [ids(3 + n % 11, n) for n in range(150)]


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, ranks=2, context=CONTEXT, name="harvest") as model:
        yield model


@pytest.fixture(scope="module")
def residuals(tiny_folder):
    """The reference's layer 1, for each of TEXTS."""
    return [reference(tiny_folder, text)["residual", 1] for text in TEXTS]


@pytest.fixture
def traced(monkeypatch):
    """The ids of each text that is sent to be run."""
    sent, submit = [], Batch.submit

    def note(batch, call, receive):
        if isinstance(call.work, TraceRequest):
            sent.append(list(call.work.prompt.ids))
        return submit(batch, call, receive)

    monkeypatch.setattr(Batch, "submit", note)
    return sent


def reference(folder, tokens, shift=0):
    """By site and layer. `shift` is added to the output of layer 0."""
    seen = {}

    def visit(site, layer, values, positions):
        seen[site, layer] = values + shift * ((site, layer) == ("residual", 0))
        return seen[site, layer]

    seen["logits", 3] = Plain(folder).extend(tokens, visit)
    return seen


def assert_holds(found, residuals, count):
    """That it has layer 1 of the first `count` of TEXTS, and nothing else."""
    assert found.n_texts == count
    assert found.index.tolist() == [[n, *pair] for n in range(count) for pair in enumerate(TEXTS[n])]
    assert_close(found[1], np.concatenate([np.empty((0, 64)), *residuals[:count]]))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_strings_ids_and_messages_get_their_rows_and_an_empty_text_keeps_its_number(
    model, tiny_folder, tmp_path
):
    messages = [{"role": "user", "content": "hi"}]
    texts = ["né", "", np.array([5, 6]), [], messages]
    tokens = {0: [START, *"né".encode()], 2: [5, 6], 4: [START, *b"[user]hi[assistant]"]}
    found = model.harvest(iter(texts), layers=[-1, 0], to=tmp_path / "new" / "acts")
    assert (found.n_texts, found.layers, list(found), found.complete) == (5, [0, 3], [0, 3], True)
    assert found.index.tolist() == [[n, *pair] for n in tokens for pair in enumerate(tokens[n])]
    for layer in 0, 3:
        expected = np.concatenate(
            [reference(tiny_folder, each)["residual", layer] for each in tokens.values()]
        )
        assert_close(found[layer - 4], expected)
        assert_close(np.load(found.path / f"residual.{layer}.npy", mmap_mode="r"), expected)
    assert isinstance(found[0], np.memmap)
    assert not found[0].flags.writeable
    assert "2 texts without rows" in found._repr_mimebundle_()["text/plain"]
    with pytest.raises(KeyError, match=r"no residual for layer 1. It has \[0, 3\]"):
        found[1]


@pytest.mark.parametrize(
    ("site", "layers", "positions"),
    [
        ("heads", [2], slice(4, None, 2)),
        ("neurons", [1], [-1, 0]),
        ("embedding", None, -1),
        ("logits", None, slice(-2, None)),
    ],
)
def test_sites_positions_cuts_and_edits(model, tiny_folder, tmp_path, site, layers, positions):
    options = {"site": site, "layers": layers, "positions": positions, "max_tokens": 8}
    found = model.harvest(TEXTS[:8], to=tmp_path, edits=[exo.Steer(0, np.ones(64))], **options)
    (layer,) = found.layers
    index, rows = [], []
    for n, text in enumerate(TEXTS[:8]):
        chosen = np.atleast_1d(np.arange(len(text[:8]))[positions])
        index += [[n, at, text[at]] for at in chosen]
        rows.append(reference(tiny_folder, text[:8], shift=1)[site, layer][chosen])
    assert found.index.tolist() == index
    assert_close(found[layer], np.concatenate(rows))
    assert "2 texts cut to 8 tokens" in found._repr_mimebundle_()["text/plain"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"texts": "one text"}, "texts must be a list or a generator"),
        ({"site": "attention"}, "Use map_trace"),
        ({"site": "residuals"}, "site must be one of"),
        ({"site": "router"}, "has no 'router' to harvest.*No layer has"),
        ({"site": "embedding", "layers": [2]}, "Layers that have: 0"),
        ({"layers": [4]}, "There is no layer 4"),
        ({"layers": []}, "layers is empty"),
        ({"positions": "reply"}, "chooses no token"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"edits": [exo.Read(1, np.abs, name="size")]}, "no place for what a Read returns"),
        ({"to": ""}, "to must be the name of a folder"),
        ({"to": None}, "to must be the name of a folder"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(model, tmp_path, options, complaint):
    with pytest.raises(exo.RequestError, match=complaint):
        model.harvest(**{"texts": TEXTS, "to": tmp_path / "acts"} | options)
    assert list(tmp_path.iterdir()) == []


def test_a_second_run_does_only_what_is_missing(model, residuals, tmp_path, traced, monkeypatch):
    def interrupt(batch, tokens):
        if next(counted) == 30:
            raise KeyboardInterrupt

    counted = itertools.count(1)
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "count", interrupt)
        with pytest.raises(KeyboardInterrupt) as caught:
            model.harvest(TEXTS, layers=1, to=tmp_path)
    early = caught.value.partial
    assert not early.complete
    eventually(lambda: inner(model).info().requests == 0)
    for done, count in (30, 100), (100, 100), (100, 150):
        traced.clear()
        found = model.harvest(iter(TEXTS[:count]), layers=[-3], to=tmp_path)
        assert (traced, found.complete) == (TEXTS[done:count], True)
        assert_holds(found, residuals, count)
    assert_holds(early, residuals, 30)


def broken_source():
    yield from TEXTS[:5]
    raise FileNotFoundError("shard 2")


@pytest.mark.parametrize(
    ("texts", "error", "complaint"),
    [
        (broken_source(), FileNotFoundError, "shard 2"),
        ([*TEXTS[:5], None, "a"], exo.RequestError, r"texts\[5\] is refused"),
        ([*TEXTS[:5], [999], "a"], exo.RequestError, r"(?s)vocabulary.*texts\[5\]"),
        ([*TEXTS[:5], "a" * 200], exo.RequestError, r"texts\[5\] has 201 tokens.*max_tokens=100"),
    ],
)
def test_a_failure_keeps_every_text_before_it(model, residuals, tmp_path, texts, error, complaint):
    with pytest.raises(error, match=complaint) as caught:
        model.harvest(texts, layers=1, to=tmp_path)
    assert_holds(caught.value.partial, residuals, 5)
    found = model.harvest([*TEXTS[:5], "a" * 200], layers=1, to=tmp_path, max_tokens=CONTEXT)
    assert found.index[-1].tolist() == [5, CONTEXT - 1, ord("a")]
    with pytest.raises(exo.RequestError, match=r"max_tokens \(100 there, None here\)"):
        model.harvest([], layers=1, to=tmp_path)


def test_other_texts_or_options_are_refused_by_name_and_change_nothing(model, tmp_path):
    def edits(scale=2, seed=None):
        return [exo.Hook(0, lambda x: scale * x), exo.Noise(0, std=0.1, seed=seed), exo.Steer(1, np.ones(64))]

    same = {"texts": TEXTS[:4], "layers": [1], "to": tmp_path}
    model.harvest(**same, edits=edits())
    before = contents(tmp_path)
    for other, complaint in [
        ({"texts": [*TEXTS[:2], "other", *TEXTS[3:]]}, r"texts\[2\] is not the text"),
        ({"texts": TEXTS[:3]}, "holds 4 texts, but only 3 came"),
        ({"layers": [1, 2]}, r"in: layers \(\[1\] there, \[1, 2\] here\)\."),
        ({"site": "mlp_output"}, r"in: site \(residual there, mlp_output here\)\."),
        ({"positions": [-1]}, "in: positions"),
        ({"max_tokens": 5}, "in: max_tokens"),
        *(({"edits": each}, r"in: edits\.") for each in (None, edits(scale=3), edits(seed=1), edits()[:2])),
    ]:
        with pytest.raises(exo.RequestError, match=complaint):
            model.harvest(**same | {"edits": edits()} | other)
        assert contents(tmp_path) == before
    assert model.harvest(**same, edits=edits()).n_texts == 4


def test_another_split_goes_on_and_other_weights_do_not(model, tiny_folder, residuals, tmp_path):
    model.harvest(TEXTS[:4], layers=1, to=tmp_path / "acts")
    with exo.load(shutil.copytree(tiny_folder, tmp_path / "copy"), ranks=1) as same:
        assert_holds(same.harvest(TEXTS[:8], layers=1, to=tmp_path / "acts"), residuals, 8)
    config, weights = checkpoints.llama(context=200_000)
    weights["model.layers.0.mlp.up_proj.weight"][5, 7] += 0.001
    with (
        exo.load(checkpoints.write(tmp_path / "tuned", config, weights), ranks=1) as tuned,
        pytest.raises(exo.RequestError, match=r"differs from this one in: weights\."),
    ):
        tuned.harvest(TEXTS, layers=1, to=tmp_path / "acts")


def test_another_template_does_not_go_on(model, tiny_folder, tmp_path):
    model.harvest(TEXTS[:1], layers=1, to=tmp_path / "acts")
    (shutil.copytree(tiny_folder, tmp_path / "copy") / "chat_template.jinja").write_text("{{ messages }}")
    with (
        exo.load(tmp_path / "copy", ranks=1) as other,
        pytest.raises(exo.RequestError, match=r"in: the tokenizer or its template\."),
    ):
        other.harvest(TEXTS, layers=1, to=tmp_path / "acts")


def test_files_that_the_tokenizer_does_not_read_are_no_difference(model, tiny_folder, residuals, tmp_path):
    """Another host is not even sent all of them."""
    model.harvest(TEXTS[:1], layers=1, to=tmp_path / "acts")
    copy = shutil.copytree(tiny_folder, tmp_path / "copy")
    for name in ("chat_template.jinja.bak", "word2vec.model", "vocab.old"):
        (copy / name).write_text("stray")
    with exo.load(copy, ranks=1) as other:
        assert_holds(other.harvest(TEXTS[:3], layers=1, to=tmp_path / "acts"), residuals, 3)


@pytest.mark.parametrize("name", ["index.npy", "residual.1.npy", "harvest.inputs", "harvest.json"])
def test_a_file_that_is_not_the_harvests_own_is_never_overwritten(model, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(exo.RequestError, match=name):
        model.harvest(TEXTS[:2], layers=1, to=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_run_that_finished_no_text_binds_the_next_to_nothing(model, residuals, tmp_path):
    (tmp_path / "residual.3.npy").write_text("mine")
    with pytest.raises(exo.RequestError, match="has the shape"):
        model.harvest(TEXTS, layers=2, edits=[exo.Steer(0, [1, 2])], to=tmp_path)
    with pytest.raises(exo.RequestError, match=r"has residual\.3\.npy"):
        model.harvest(TEXTS, layers=3, to=tmp_path)
    assert_holds(model.harvest([], layers=1, to=tmp_path), residuals, 0)
    assert_holds(model.harvest(TEXTS[:3], layers=1, to=tmp_path), residuals, 3)
    assert sorted(path.name for path in tmp_path.glob("residual*")) == ["residual.1.npy", "residual.3.npy"]
    assert (tmp_path / "residual.3.npy").read_text() == "mine"


def test_a_folder_that_is_being_written_can_be_read_but_not_written(model, residuals, tmp_path, monkeypatch):
    def texts():
        yield from TEXTS[:140]
        with pytest.raises(exo.RequestError, match="Another harvest is writing"):
            model.harvest(TEXTS, layers=1, to=tmp_path)
        opened.append(exo.open_harvest(tmp_path))
        yield from TEXTS[140:]

    opened = []
    monkeypatch.setattr(writer, "_COMMIT_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    assert_holds(model.harvest(texts(), layers=1, to=tmp_path), residuals, 150)
    (midway,) = opened
    assert (midway.complete, 0 < midway.n_texts <= 140) == (False, True)
    assert_holds(midway, residuals, midway.n_texts)


def test_a_kill_at_any_write_loses_nothing_that_was_counted(model, residuals, tmp_path, monkeypatch):
    """SIGKILL leaves the folder as it is at that moment. So it is copied in the midst of each write."""
    folder, remains = tmp_path / "acts", []

    def copied():
        remains.append(shutil.copytree(folder, tmp_path / str(len(remains))))

    def torn(descriptor, data, offset):
        if bytes(data[:6]) != b"\x93NUMPY":  # a header lies within one page, which is written whole
            os.pwrite(descriptor, data[: len(data) // 2 + 1], offset)
        copied()
        os.pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "fsync", lambda _: None)
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_COMMIT_SECONDS", 0)
        patch.setattr(Path, "replace", lambda path, target: copied() or os.replace(path, target))
        for module in writer, journal:
            patch.setattr(module, "write_at", torn)
        model.harvest(TEXTS[:2], layers=1, to=folder)
    counts, whole = set(), contents(folder)
    rows = whole.pop("residual.1.npy")
    for each in remains:
        if (each / "harvest.json").exists():
            counts.add((found := exo.open_harvest(each)).n_texts)
            assert_holds(found, residuals, found.n_texts)
        assert_holds(model.harvest(TEXTS[:2], layers=1, to=each), residuals, 2)
        resumed = contents(each)
        assert resumed.pop("residual.1.npy")[:128] == rows[:128]  # its last bits depend on the batch
        assert resumed == whole
    assert counts == {0, 1, 2}


def test_a_file_that_cannot_grow_keeps_every_text_that_fits(model, residuals, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        with pytest.raises(exo.RequestError, match=r"File too large.*Make room") as caught:
            model.harvest(TEXTS, layers=1, to=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    fitting = int((128 + 256 * np.cumsum(list(map(len, TEXTS))) <= 100_000).sum())
    assert_holds(caught.value.partial, residuals, fitting)
    assert_holds(model.harvest(TEXTS[:60], layers=1, to=tmp_path), residuals, 60)


def test_on_a_full_disk_the_last_texts_make_room_for_the_journal(model, residuals, tmp_path, monkeypatch):
    def within(room, function):
        def call(*arguments):
            if (tmp_path / "index.npy").exists() and (tmp_path / "index.npy").stat().st_size > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_at", within(6000, writer.write_at))
        patch.setattr(journal, "replacing", within(5500, journal.replacing))
        with pytest.raises(exo.RequestError, match="No space left") as caught:
            model.harvest(TEXTS, layers=1, to=tmp_path)
    kept = caught.value.partial
    assert kept.n_texts >= 20
    assert_holds(kept, residuals, kept.n_texts)
    assert np.load(tmp_path / "index.npy").shape == kept.index.shape
    assert_holds(model.harvest(TEXTS[:40], layers=1, to=tmp_path), residuals, 40)


@pytest.mark.parametrize("restarts", [1, 0])
def test_a_lost_rank_loses_no_text(tiny_folder, residuals, tmp_path, monkeypatch, restarts):
    def texts():
        yield from TEXTS[:100]
        kill_in_next_call(monkeypatch, ModelRunner, "_forward", model.ranks[0].pid)
        yield from TEXTS[100:]

    with exo.load(tiny_folder, ranks=2, restarts=restarts, name="fragile") as model:
        if restarts:
            with pytest.warns(exo.RestartWarning) as warned:
                assert_holds(model.harvest(texts(), layers=1, to=tmp_path), residuals, 150)
            assert [each.category for each in warned].count(exo.RestartWarning) == 1
            return
        with pytest.raises(exo.RankError) as caught:
            model.harvest(texts(), layers=1, to=tmp_path)
    kept = caught.value.partial
    assert kept.n_texts > 30
    assert_holds(kept, residuals, kept.n_texts)


def test_a_cancel_from_the_sidebar_ends_an_endless_harvest(model, tmp_path, monkeypatch):
    submit, rows = RequestLog.submit, []

    def cancel_midway(log, *arguments):
        listed, _ = log.running()
        if not rows and listed and listed[0].done >= 70:
            rows.extend(listed)
            log.revoke(listed[0].ticket)
        return submit(log, *arguments)

    monkeypatch.setattr(RequestLog, "submit", cancel_midway)
    with pytest.raises(exo.RequestError, match="cancelled from the Exo sidebar") as caught:
        model.harvest(map(str, itertools.count()), layers=0, to=tmp_path)
    assert [(row.kind, row.total) for row in rows] == [("map", 0)]
    assert caught.value.partial.n_texts > 0


def test_nothing_is_kept_of_a_text_once_it_is_written(model, tmp_path, monkeypatch):
    def note(batch, call, receive):
        alive.add(call)
        counts.append(len(alive))
        return submit(batch, call, receive)

    alive, counts, submit = weakref.WeakSet(), [], Batch.submit
    monkeypatch.setattr(Batch, "submit", note)
    monkeypatch.setattr("exo_jupyter.client.batch._SUBMITTED", 4)
    model.harvest(map(str, range(60)), layers=0, to=tmp_path)
    assert len(counts) == 120  # each is tokenised, and then run
    assert max(counts) <= 2 * 4 + 4


RUN = """
import sys, exo_jupyter as exo
from tests.support.caches import ids
from tests.support.in_process import use_threads
use_threads()
model = exo.load(sys.argv[1], ranks=1)
def harvest(folder, count):
    return model.harvest((ids(3 + n % 11, n) for n in range(count)), layers=1, to=folder)
"""


@pytest.mark.exhaustive
def test_a_process_that_is_really_killed(model, tiny_folder, tmp_path):
    program = (
        RUN
        + "exo.client.harvest.writer._COMMIT_SECONDS = 0.01; print(flush=True); harvest(sys.argv[2], 10**6)"
    )
    folder, random = tmp_path / "killed", np.random.default_rng(0)
    for _ in range(6):
        with subprocess.Popen(
            [sys.executable, "-c", program, tiny_folder, folder], stdout=subprocess.PIPE
        ) as child:
            child.stdout.readline()
            time.sleep(random.uniform(0.3, 1))
            child.kill()
    count = exo.open_harvest(folder).n_texts
    assert count > 0
    texts = [ids(3 + n % 11, n) for n in range(count + 5)]
    found, whole = (model.harvest(texts, layers=1, to=each) for each in (folder, tmp_path / "whole"))
    assert np.array_equal(found.index, whole.index)
    assert_close(found[1], whole[1])


@pytest.mark.exhaustive
def test_a_disk_that_really_fills(tiny_folder, residuals, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("It needs a mount namespace.")
    program = f"""{RUN}
import shutil, subprocess
disk = sys.argv[2] + "/disk"
for step, size in enumerate(["size=100k", "remount,size=204k", "remount,size=1m"]):
    subprocess.run(["mount", "-t", "tmpfs", "-o", size, "small", disk], check=True)
    try:
        harvest(disk, 150)
    except exo.RequestError as error:
        print(error)
    shutil.copytree(disk, f"{{sys.argv[2]}}/{{step}}")
"""
    (tmp_path / "disk").mkdir()
    command = ["unshare", "--mount", sys.executable, "-c", program, tiny_folder, tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert printed.count("(No space left on device). Make room") == 2
    for step, fewest in enumerate([20, 60, 150]):
        found = exo.open_harvest(tmp_path / str(step))
        assert found.n_texts >= fewest
        assert_holds(found, residuals, found.n_texts)
