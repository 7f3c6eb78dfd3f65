"""A running model and its caches outlast a replacement or a restart that fails, or that nobody asked for."""

import asyncio
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.client.facade import inner
from exo_jupyter.client.rpc import connection
from exo_jupyter.cluster.deployment import cache_swap
from exo_jupyter.cluster.service import Service
from exo_jupyter.config.load_options import load_options
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.notebook.commands import COMMANDS
from exo_jupyter.protocol.messages.client import ModelRef
from tests.support.caches import GREEDY, assert_close, ids
from tests.support.losses import kill_rank
from tests.support.processes import alive, eventually

pytestmark = [pytest.mark.ranks_in_threads, pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")]

CONTEXT = 4096
QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def service():
    """A Manager of the tests' own, since only the routes can ask one for a restart."""
    service = Service()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "_shared", connection.Connection(service.connect()))
        yield service
        service.close().result(30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write_random(tmp_path_factory.mktemp("run1") / "final", context=CONTEXT)


@pytest.fixture(scope="module")
def model(service, folder):
    return exo.load(folder)


@pytest.fixture(scope="module")
def cramped(model, folder):
    """Options under which a successor fits, but not beside the running model."""
    (rank,) = exo.plan(folder).ranks
    return {"hosts": [exo.Host("localhost", memory=int(1.3 * rank.memory))]}


def successor(parent, fault=None):
    config, weights = checkpoints.llama(context=CONTEXT)
    head = weights["lm_head.weight"] * (np.nan if fault == "not finite" else 2)
    folder = checkpoints.write(parent / "run2" / "final", config, weights | {"lm_head.weight": head})
    if fault == "truncated":
        os.truncate(file := folder / "model.safetensors", file.stat().st_size - 1000)
    if fault == "no tokenizer":
        (folder / "tokenizer.json").unlink()
    return folder


def pids(model):
    return [rank.pid for rank in model.ranks]


def restart(service, name="final"):
    return service.submit(service.manager.find(ModelRef(name)).restart()).result(120)


def magic(line):
    command = COMMANDS["load"]
    return command.run(command.syntax.parse(line.split()))


class Caches:
    """One that a replay can rebuild and two that it cannot, each with its reference."""

    def __init__(self, model, folder, tmp_path):
        pruned, plain, scaled = model.prefill(ids(30)), Plain(folder), Plain(folder)
        pruned.evict([4, 9])
        pruned.save(tmp_path / "cache")
        plain.extend(ids(30))
        plain.evict([4, 9])
        hooked = model.prefill(ids(20), edits=[exo.Hook(1, lambda x: 3 * x, site="mlp_output")])
        scaled.extend(ids(20), lambda site, layer, x, _: 3 * x if (site, layer) == ("mlp_output", 1) else x)
        self.handles = [pruned, model.restore(tmp_path / "cache"), hooked]
        self._states = [
            (list(each.positions), each.keys(3), each.extend([7])[-1]) for each in (plain, scaled)
        ]

    def assert_intact(self):
        for cache, (positions, keys, logits) in zip(
            self.handles, self._states[:1] + self._states, strict=True
        ):
            assert cache.positions == positions
            assert_close(cache.keys(3), keys)
            assert_close(cache.fork().extend([7]), logits)


@pytest.fixture
def caches(model, folder, tmp_path):
    caches = Caches(model, folder, tmp_path)
    yield caches
    for cache in caches.handles:
        cache.free()


@pytest.mark.parametrize(
    ("fault", "fits_beside"),
    [
        ("truncated", False),
        ("no tokenizer", False),
        ("not finite", True),
        pytest.param("truncated", True, marks=pytest.mark.exhaustive),
        pytest.param("no tokenizer", True, marks=pytest.mark.exhaustive),
    ],
)
def test_a_faulty_successor_is_found_out_before_anything_stops(
    model, caches, cramped, tmp_path, fault, fits_beside
):
    before = pids(model)
    with pytest.raises(exo.LoadError, match=f"(?s){fault}.*The earlier 'final' is still loaded"):
        exo.load(successor(tmp_path, fault), replace=True, **({} if fits_beside else cramped))
    assert (exo.models(), model.status, pids(model)) == ([model], "ready", before)
    caches.assert_intact()


def test_a_faulty_draft_is_found_out_before_anything_stops(model, cramped, tmp_path):
    before, draft = pids(model), successor(tmp_path / "draft", "truncated")
    with pytest.raises(
        exo.LoadError, match=r"(?s)The draft .*truncated.*The earlier 'final' is still loaded"
    ):
        exo.load(successor(tmp_path), replace=True, draft=draft, **cramped)
    assert (model.status, pids(model)) == ("ready", before)


def test_a_restart_waits_for_a_change_to_be_decided_and_leaves_the_event_loop_free(service, model, caches):
    restored, restarting, streams = caches.handles[1], [], []
    chat = model.chat(max_tokens=1)

    async def ask():
        streams.append(chat.stream("Hi"))  # its prompt cannot be accepted until the pause is over

    def restart_once():
        """The change is made, and holds the cache until this returns."""
        inner(restored).watchers.remove(restart_once)
        restarting.append(service.submit(service.manager.find(ModelRef("final")).restart()))
        eventually(lambda: inner(model).info().paused)
        asyncio.run(ask())
        assert model.status == "ready"

    inner(restored).watchers.append(restart_once)
    before = pids(model)
    restored.extend([1, 2])
    restarting[0].result(cache_swap.PATIENCE_SECONDS / 2)
    restored.rewind(2)
    assert streams[0].result().tokens
    assert not set(before) & set(pids(model))
    caches.assert_intact()


@pytest.mark.ranks_in_processes
def test_a_model_that_made_room_in_vain_comes_back_with_its_caches_streams_and_chats(
    model, caches, cramped, tmp_path
):
    before, chat = pids(model), model.chat(max_tokens=3, temperature=0)
    first = chat.send("Hi").text
    expected, streams = model.generate(ids(5), max_tokens=9, **GREEDY).tokens, []

    def ask_while_it_waits(info):
        if not streams and model.status == "restarting":
            streams.append(model.stream(ids(5), max_tokens=9, **GREEDY))
            streams.append(caches.handles[1].stream(max_tokens=2, **GREEDY))

    options = load_options({"source": successor(tmp_path, "not finite")} | cramped)
    with pytest.raises(exo.LoadError, match=r"(?s)not finite.*The earlier 'final' is still loaded"):
        loading.start(options, "always", ask_while_it_waits)
    assert (exo.models(), model.status, alive(before)) == ([model], "ready", [])
    assert streams[0].result().tokens == expected
    assert streams[1].result().tokens == caches.handles[0].fork().generate(max_tokens=2, **GREEDY).tokens
    caches.handles[1].rewind(2)
    caches.assert_intact()
    assert chat.regenerate().text == first


@pytest.mark.parametrize("by", ["interrupt", pytest.param("route", marks=pytest.mark.exhaustive)])
@pytest.mark.ranks_in_processes
def test_cancelling_a_replacement_brings_the_model_back(service, model, caches, cramped, tmp_path, by):
    def cancel(info):
        if any(stage.label == "rank 0" for stage in info.stages):
            if by == "route":
                assert loading.listing()[0].id == info.id  # the sidebar shows the load, with its Cancel
                service.submit(service.manager.unload(ModelRef("final"))).result(30)
            raise KeyboardInterrupt

    before = pids(model)
    with pytest.raises(KeyboardInterrupt):
        loading.start(load_options({"source": successor(tmp_path)} | cramped), "always", cancel)
    caches.assert_intact()
    assert (exo.models(), alive(before)) == ([model], [])


@pytest.mark.ranks_in_processes
def test_the_magic_asks_before_anything_is_lost(service, model, folder, tmp_path):
    restart(service)
    model.tokenize("Hi")  # waits for the new ranks
    with pytest.raises(exo.LoadError, match=r"already loaded with source=.*run1.*--replace"):
        magic(str(successor(tmp_path)))
    cache = model.prefill("Hi")
    with pytest.raises(exo.LoadError, match=r"restarts=2, and 1 held cache would be lost\. .*--replace"):
        magic(f"{folder} --restarts 3")
    cache.free()
    os.kill(pids(model)[0], signal.SIGSTOP)  # so that the request cannot end first
    try:
        stream = model.stream("Hi", max_tokens=1)
        with pytest.raises(exo.LoadError, match=r"running requests would be ended\. .*--replace"):
            magic(f"{folder} --restarts 3")
    finally:
        os.kill(pids(model)[0], signal.SIGCONT)
    stream.result()


@pytest.mark.ranks_in_processes
def test_a_cache_that_is_made_during_a_reload_stops_it(model, folder):
    made = []
    options = load_options({"source": folder, "restarts": 3})
    with pytest.raises(exo.LoadError, match="1 held cache would be lost"):
        loading.start(options, "if nothing is lost", lambda _: made or made.append(model.prefill("Hi")))
    assert len(made[0].tokens) == 3
    made[0].free()


def test_saved_over_weights_refuse_a_restart_and_an_unasked_reload(service, model, folder, tmp_path):
    before, weights = pids(model), folder / "model.safetensors"
    weights.rename(tmp_path / "kept")
    try:
        shutil.copy(successor(tmp_path) / weights.name, weights)
        os.utime(weights, (1e9, 1e9))
        with pytest.raises(exo.LoadError, match=r"was not restarted\. model\.safetensors in .* has changed"):
            restart(service)
        with pytest.raises(exo.LoadError, match="the weights that it runs are no longer on the disk"):
            magic(str(folder))
    finally:
        (tmp_path / "kept").rename(weights)
    assert (model.status, pids(model)) == ("ready", before)


def test_a_restart_is_refused_while_a_cache_cannot_be_set_aside(
    service, model, caches, tmp_path, monkeypatch
):
    before = pids(model)
    with monkeypatch.context() as patch:
        patch.setattr(cache_swap, "own_cache", lambda: tmp_path / "cache" / "below a file")
        with pytest.raises(exo.LoadError, match=r"could not be set aside.*cannot hold it"):
            restart(service)
    monkeypatch.setattr(cache_swap, "PATIENCE_SECONDS", 0.2)
    busy = caches.handles[1].fork()
    stream = busy.stream(edits=[exo.Hook(0, lambda x: time.sleep(0.02) or x)], **GREEDY)
    next(stream)
    with pytest.raises(exo.LoadError, match="did not get to it"):
        restart(service)
    stream.cancel()
    assert (stream.result().finish_reason, pids(model)) == ("cancelled", before)
    busy.free()
    caches.assert_intact()


def test_a_restart_keeps_every_cache_and_ignores_files_that_were_added(service, model, caches, folder):
    before, prompt = pids(model), model.generate(QUESTION, max_tokens=1).usage.prompt_tokens
    emptied = caches.handles[1].fork()
    emptied.rewind(len(emptied))
    stream = model.stream(ids(5), edits=[exo.Hook(0, lambda x: time.sleep(0.005) or x)], **GREEDY)
    added = [folder / name for name in ("chat_template.jinja", "adapter_config.json", "notes.py")]
    for file in added:
        file.write_text("{}")
    try:
        restart(service)
        caches.assert_intact()
    finally:
        for file in added:
            file.unlink()
    assert (alive(before), emptied.tokens) == ([], [])
    assert model.generate(QUESTION, max_tokens=1).usage.prompt_tokens == prompt
    stream.cancel()
    tokens = stream.result().tokens
    assert tokens == model.generate(ids(5), max_tokens=len(tokens), **GREEDY).tokens
    emptied.free()


@pytest.mark.ranks_in_processes
def test_running_ranks_do_not_need_their_scratch_directory(service, model):
    """systemd empties /dev/shm when the user logs out."""
    restart(service)
    model.tokenize("Hi")  # waits for the new ranks
    before = pids(model)
    shutil.rmtree(Path(psutil.Process(before[0]).environ()["EXO_JUPYTER_RENDEZVOUS"]).parent)
    assert len(model.generate(ids(5), max_tokens=3, **GREEDY).tokens) == 3
    assert pids(model) == before


@pytest.mark.exhaustive
def test_a_successor_that_needs_the_room_takes_over_once_it_works(service, tmp_path, cramped):
    folder = checkpoints.write_random(tmp_path / "other", context=CONTEXT)
    first = pids(magic(f"{folder} --restarts 1"))
    old = magic(str(folder))  # nothing is lost
    assert alive(first) == []
    before, logits, cache = pids(old), old.logits(ids(5)), old.prefill("Hi", edits=[exo.Hook(0, abs)])
    (host,) = cramped["hosts"]
    hosts = [exo.Host("localhost", memory=int(host.memory * 2.3 / 1.3))]  # the shared model takes one part
    with exo.load(successor(tmp_path), name="other", hosts=hosts, replace=True) as new:
        assert (old.status, alive(before)) == ("stopped", [])
        assert any("waits until this one is ready" in line.text for line in loading.logs("other"))
        assert_close(new.logits(ids(5)), 2 * logits)
    with pytest.raises(exo.RequestError, match="was replaced"):
        cache.logits()


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"ranks": 2}, {"ranks": 2, "strategy": "tensor"}, {"engine": "mlx"}])
@pytest.mark.ranks_in_processes
def test_caches_are_set_aside_in_every_layout_and_a_lost_rank_ignores_added_files(service, tmp_path, options):
    folder = checkpoints.write_random(tmp_path / "other")
    with exo.load(folder, **options) as model:
        caches, prompt = Caches(model, folder, tmp_path), model.generate(QUESTION, max_tokens=1).usage
        before = pids(model)
        restart(service, "other")
        caches.assert_intact()
        assert alive(before) == []
        (folder / "chat_template.jinja").write_text("Q")
        kill_rank(model)
        assert model.generate(QUESTION, max_tokens=1).usage.prompt_tokens == prompt.prompt_tokens
        with pytest.raises(exo.RequestError, match="This cache is gone"):
            caches.handles[1].logits()
        restart(service, "other")  # a cache that is gone already is no reason to refuse


def test_a_model_shows_that_it_is_unloading_until_its_ranks_are_gone(service, folder):
    async def shown_meanwhile():
        unloading = asyncio.create_task(service.manager.unload(ModelRef("leaving")))
        seen = set()
        while not unloading.done():
            seen |= {each.action for each in service.manager.snapshot().models if each.name == "leaving"}
            await asyncio.sleep(0.001)
        return seen

    exo.load(folder, name="leaving")
    assert service.submit(shown_meanwhile()).result(30) == {"", "unloading"}
