"""Caches and hooks when ranks, or clients, go away."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.kv_cache import file
from exo_jupyter.cluster.service import Service
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import GREEDY, assert_close, greedy, ids
from tests.support.delays import steps_slowed
from tests.support.processes import eventually

pytestmark = [pytest.mark.ranks_in_threads, pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")]


def ablated(site, layer, x, _):
    return 0 * x if (site, layer) == ("mlp_output", 1) else x


def test_handles_are_rebuilt_or_say_that_they_are_gone(tiny_folder, tmp_path):
    with exo.load(tiny_folder, ranks=2) as model:
        cache, plain = model.prefill(ids(30)), Plain(tiny_folder)
        plain.extend(ids(30))
        cache.evict([4, 9])
        plain.evict([4, 9])
        cache.extend([1, 2, 3], edits=[exo.Ablate(1, site="mlp_output")])
        plain.extend([1, 2, 3], ablated)
        cache.rewind(1)
        plain.rewind(1)
        cache.save(tmp_path / "cache")
        restored, hooked = model.restore(tmp_path / "cache"), model.prefill("Hi", edits=[exo.Hook(0, abs)])
        fork = cache.fork()
        options = {"max_tokens": 400, "edits": [exo.Hook(0, lambda x: x)], **GREEDY}
        expected = cache.fork().generate(**options)
        noise = exo.Hook(0, lambda x: x + np.random.normal(size=x.shape))
        noisy = {"max_tokens": 200, "edits": [noise], "seed": 1, **GREEDY}
        undisturbed = model.generate(ids(5), **noisy)
        with steps_slowed():
            stream, other = fork.stream(**options), model.stream(ids(5), **noisy)
            for each in (stream, other) * 3:
                next(each)
            os.kill(model.ranks[1].pid, signal.SIGKILL)

        with pytest.warns(exo.RestartWarning):
            reply = stream.result()
        assert (reply.text, fork.tokens) == (expected.text, plain.tokens + expected.tokens)
        assert_close(other.result().logprobs, undisturbed.logprobs)
        assert cache.positions == plain.positions
        assert_close(cache.keys(3), plain.keys(3))
        assert_close(cache.logits(), logits := plain.next_logits(ablated))
        assert cache.generate(max_tokens=5, **GREEDY).tokens == greedy(plain, 5, logits) == reply.tokens[:5]
        for handle, why in [(restored, "restored from a file"), (hooked, "a Hook ran in it")]:
            with pytest.raises(exo.RequestError, match=f"This cache is gone: a rank .* was lost.*{why}"):
                handle.extend([1])
            assert "gone" in repr(handle)


@pytest.mark.slow
def test_a_rank_that_is_lost_during_a_save_or_a_compress_changes_nothing(tiny_folder, tmp_path, monkeypatch):
    original, losses = file.found_by, []

    def found_then_lost(*arguments):
        found = original(*arguments)
        if losses:
            os.kill(model.ranks[losses.pop()].pid, signal.SIGKILL)
        return found

    with exo.load(tiny_folder) as model:
        cache = model.prefill(ids(30))
        cache.rewind(2)
        fork = cache.fork()
        monkeypatch.setattr(file, "found_by", found_then_lost)
        losses.append(0)
        cache.save(tmp_path / "cache")
        assert_close(model.restore(tmp_path / "cache").keys(3), cache.keys(3))
        losses.append(0)
        fork.compress("key_norm", keep=10)
        assert len(fork) == 10


@pytest.mark.slow
@pytest.mark.ranks_in_processes
def test_a_hook_that_loops_or_crashes_is_not_replayed_and_uses_up_no_restart(tiny_folder):
    def loop(x):
        while True:
            pass

    with exo.load(tiny_folder, ranks=2, step_timeout=3, restarts=1) as model:
        expected = model.generate(ids(10), max_tokens=600, **GREEDY)
        innocent = model.stream(ids(10), max_tokens=600, **GREEDY)
        stuck = model.stream(ids(10), edits=[exo.Hook(-1, loop)])
        eventually(lambda: "stalled" in model._repr_mimebundle_()["text/plain"])
        with pytest.raises(exo.RankError, match=r"(?s)Rank 1 on localhost stalled.*not run again"):
            stuck.result()
        assert innocent.result().tokens == expected.tokens

        with pytest.raises(exo.RankError, match="Hook or Read ran on that rank, so it is not run again"):
            model.trace(ids(10), edits=[exo.Hook(-1, lambda x: os._exit(3))])
        assert model.generate(ids(10), max_tokens=5, **GREEDY).tokens == expected.tokens[:5]


def test_a_cache_is_freed_when_its_process_is_killed(tiny_folder):
    service = Service()
    environment = os.environ | {"EXO_JUPYTER_SOCKET": str(service.submit(service.listen()).result())}

    def run(code):
        program = f"import os, time, exo_jupyter as exo\nmodel = exo.load({str(tiny_folder)!r})\n{code}"
        return subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, text=True
        )

    try:
        count = "print(len(model.caches()), flush=True)"
        assert (
            run(f"held = model.prefill('Hi'), model.prefill('Ho')\n{count}\nos.kill(os.getpid(), 9)").stdout
            == "2\n"
        )
        assert run(count).stdout == "0\n"
    finally:
        service.close().result(30)
