"""Relaunches on one machine, and slow ranks that need none."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.conformance import checkpoints
from tests.support import faulty
from tests.support.delays import launches_held, steps_slowed
from tests.support.losses import kill_rank, lose_rank
from tests.support.processes import eventually, shorten_timeouts

pytestmark = pytest.mark.ranks_in_threads

PROMPT = list(range(20))


@pytest.fixture(scope="module")
def faulty_folder(tmp_path_factory):
    return faulty.write_faulty(tmp_path_factory.mktemp("recovery") / "faulty")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
@pytest.mark.ranks_in_processes
def test_requests_in_flight_carry_on_with_nothing_lost_or_doubled(tiny_folder):
    # Random bytes: characters are split across tokens, and the stop string's start is often held back.
    options = {"max_tokens": 300, "ignore_eos": True, "temperature": 1.0, "repetition_penalty": 1.1}
    options["stop"] = "\ufffd" * 30 + "never"
    with exo.load(tiny_folder, ranks=2) as model, ThreadPoolExecutor() as threads:
        expected = list(threads.map(lambda seed: model.generate(PROMPT, seed=seed, **options), range(2)))
        scores = model.score(PROMPT * 150)

        streams = [model.stream(PROMPT, seed=seed, **options) for seed in range(2)]
        doomed = model.stream(PROMPT, ignore_eos=True)
        scoring = threads.submit(model.score, PROMPT * 150)
        chunks = [next(streams[0]) for _ in range(5)]
        with launches_held():
            kill_rank(model, 1)
            doomed.cancel()
            assert (doomed.result().finish_reason, model.status) == ("cancelled", "restarting")
        late = model.stream(PROMPT, seed=0, **options)

        with pytest.warns(exo.RestartWarning, match=r"Rank 1 on localhost was killed.*\(1 of 2\)"):
            chunks += streams[0]
        assert "".join(chunk.text for chunk in chunks) == expected[0].text
        for stream, reply in zip([*streams, late], [*expected, expected[0]], strict=True):
            found = stream.result()
            assert (found.tokens, found.text) == (reply.tokens, reply.text)
            assert found.usage.prompt_tokens == reply.usage.prompt_tokens
        np.testing.assert_allclose(scoring.result(), scores, atol=1e-4)
        assert (model.status, loading.listing()[0].restarts) == ("ready", 1)


def test_losses_that_no_request_explains_end_in_failed(tiny_folder):
    with exo.load(tiny_folder, restarts=1) as model:
        lose_rank(model)
        os.kill(model.ranks[0].pid, signal.SIGKILL)
        eventually(lambda: model.status == "failed")
        with pytest.raises(exo.RankError, match="failed after 1 restart"):
            model.generate(PROMPT)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
@pytest.mark.ranks_in_processes
def test_a_request_that_crashes_a_rank_fails_alone_and_uses_up_no_restart(faulty_folder):
    options = {"max_tokens": 200, "ignore_eos": True, "temperature": 1.0, "seed": 0}
    with exo.load(faulty_folder, trust_remote_code=True, restarts=1) as model:
        innocent = model.stream(PROMPT, **options)
        next(innocent)
        with pytest.raises(exo.RankError, match=r"(?s)signal 11.*running only this request") as raised:
            model.generate([1, faulty.CRASHES])
        with pytest.warns(exo.RestartWarning, match="1 of 1"):
            reply = innocent.result()
        assert (raised.value.code, reply.tokens) == ("rank_crashed", model.generate(PROMPT, **options).tokens)

        with launches_held():
            kill_rank(model)
            assert "was killed by signal 9" in (info := loading.listing()[0]).last_loss
        assert (info.status, info.restarts) == ("restarting", 3)


@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
def test_a_pause_outlasts_a_rank_and_changes_no_token(tiny_folder):
    options = {"max_tokens": 300, "ignore_eos": True, "temperature": 1.0, "seed": 0}
    with exo.load(tiny_folder) as model:
        with steps_slowed():
            stream, doomed = (model.stream(PROMPT, **options) for _ in range(2))
            next(stream)
            stream.pause()
            doomed.pause()
            lose_rank(model)
        before = repr(stream)
        expected = model.generate(PROMPT, **options)
        assert (stream.paused, repr(stream)) == (True, before)
        assert before.startswith("<Stream paused")
        assert [request.paused for request in loading.listing()[0].running] == [True, True]
        doomed.cancel()
        assert (doomed.result().finish_reason, doomed.paused) == ("cancelled", False)
        stream.resume()
        assert (stream.paused, stream.result().tokens) == (False, expected.tokens)


@pytest.mark.slow
@pytest.mark.ranks_in_processes
@pytest.mark.exhaustive
def test_a_slow_rank_is_pointed_at_and_never_declared_dead(faulty_folder, monkeypatch):
    shorten_timeouts(monkeypatch)  # so that a dawdling step outlasts the silence that would end a rank
    options = {"max_tokens": 2, "ignore_eos": True}
    with exo.load(faulty_folder, split=[2, 1, 1], trust_remote_code=True, restarts=0) as model:
        assert loading.listing()[0].slowest_rank is None
        model.generate([1, faulty.CRAWLS], max_tokens=60, ignore_eos=True)
        eventually(lambda: model.ranks[1].compute_seconds > 3 and model.ranks[0].wait_seconds > 3)
        first, slow, last = model.ranks
        assert loading.listing()[0].slowest_rank == 1
        assert min(first.wait_seconds, last.wait_seconds) > slow.wait_seconds

        prompt = [1, faulty.DAWDLES]
        reply = model.generate(prompt, **options)
    with exo.load(checkpoints.write_random(faulty_folder.with_name("healthy"))) as healthy:
        assert reply.tokens == healthy.generate(prompt, **options).tokens


def test_the_plans_context_and_budget_are_enforced(tmp_path):
    folder = checkpoints.write_random(tmp_path / "tight", hidden=512, layers=8, context=8192)
    needs = [sum(rank.memory for rank in exo.plan(folder, context=context).ranks) for context in (512, 768)]
    hosts = [exo.Host("localhost", memory=sum(needs) // 2)]
    assert exo.plan(folder, hosts=hosts).context == 512
    with pytest.raises(exo.LoadError, match=r"localhost needs .* What would fit: context=512"):
        exo.load(folder, hosts=hosts, context=2048)

    with exo.load(folder, hosts=hosts) as model:
        with pytest.raises(exo.RequestError, match="2,000 tokens, but the context holds 512"):
            model.generate([1] * 2000)
        assert not exo.plan(folder, hosts=hosts, name="second").fits

        # There is room for one such cache, so the second gets no token until the first has finished.
        first, second = (model.stream([n] * 400, max_tokens=30, ignore_eos=True) for n in (1, 2))
        next(second)
        assert "length" in repr(first)
