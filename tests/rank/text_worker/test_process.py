"""The worst texts and schemas, given to a real rank and its text worker."""

import os
import signal

import psutil
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance.checkpoints import START, write_random
from tests.support.schemas import chain_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_random(tmp_path_factory.mktemp("text-worker") / "texts", context=2048)
    with exo.load(folder, hosts=[exo.Host("localhost", memory="400MB")], restarts=0) as model:
        yield model


def worker_of(model):
    (worker,) = psutil.Process(model.ranks[0].pid).children()
    return worker


def peak_of(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_two_million_characters_are_tokenised_within_the_memory(model):
    text = "Some words, and 1 more.\n " * 80_000
    assert model.tokenize(text) == [START, *text.encode()]
    rank, worker = model.ranks[0], worker_of(model)
    assert peak_of(rank.pid) + peak_of(worker.pid) < 400e6
    assert rank.memory > psutil.Process(rank.pid).memory_info().rss + worker.memory_info().rss / 2


def test_a_huge_addition_to_a_cache_is_refused_without_being_tokenised(model):
    with pytest.raises(exo.RequestError, match="2,100,000 characters, which is at least 420,000 tokens"):
        model.prefill("Hi").extend("x" * 2_100_000)


def test_the_longest_chain_of_references_works_and_a_longer_one_is_refused(model):
    assert model.generate("Hi", schema=chain_of(1000), max_tokens=3).tokens
    with pytest.raises(exo.RequestError, match="chain of 2,000"):
        model.generate("Hi", schema=chain_of(2000))


@pytest.mark.exhaustive
def test_a_reply_keeps_to_its_schema_when_the_worker_is_killed(model):
    options = {"schema": {"type": "string", "pattern": "^[a-z]{150}$"}, "temperature": 1.0, "seed": 1}
    expected, worker = model.generate("Hi", **options), worker_of(model)
    stream = model.stream("Hi", **options)
    next(stream)
    worker.suspend()
    assert len(model.generate([1, 2], max_tokens=3, ignore_eos=True).tokens) == 3  # ids need no worker
    waiting = model.stream("Hi", max_tokens=1)  # with two jobs lost, neither is known to be the culprit
    model.generate([1, 2], max_tokens=1)
    worker.kill()
    assert (stream.result().text, waiting.result().usage.prompt_tokens) == (expected.text, 3)


def test_the_worker_ends_with_its_rank(model):
    worker = worker_of(model)
    os.kill(model.ranks[0].pid, signal.SIGKILL)
    assert psutil.wait_procs([worker], timeout=20)[0] or worker.status() == psutil.STATUS_ZOMBIE
