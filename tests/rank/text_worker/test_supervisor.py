"""A job that crashes the text worker, hangs or swells fails alone."""

import json
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from exo_jupyter.conformance.checkpoints import END, START
from exo_jupyter.protocol.errors import LoadError, RequestError
from exo_jupyter.protocol.llm.requests import Constraint, Text
from exo_jupyter.rank.runtime.futures import Cancelled, Request
from exo_jupyter.rank.text_worker import jobs, supervisor
from exo_jupyter.rank.text_worker.messages import Encode, Load, Prepare, Prepared
from exo_jupyter.rank.text_worker.supervisor import JOB_BYTES, JOBS_PER_CLIENT, RemoteMatcher, TextWorker
from tests.support.text_worker import run_all, text_worker_in_thread
from tests.text.chat_formats import vocabulary_of


class Bench:
    """A worker whose tokenizer misbehaves on cue, with a clock and a memory that the cues move."""

    def __init__(self):
        self.late, self.memory, self.begun, self.load_error = 0.0, 0, [], None
        self.go_on, self.pace = threading.Event(), 0.0  # the seconds that pass at each look at the clock

    def spawn(self, connection):
        vocabulary = vocabulary_of(None)
        encode = vocabulary.encode

        def misbehave(prompt, context):
            self.begun.append(prompt.text)
            if prompt.text == "crash" or (self.begun == ["unlucky"]):
                connection.shutdown(socket.SHUT_RDWR)
            self.memory += 2 * JOB_BYTES * (prompt.text == "swell")
            is_first_try = prompt.text == "bystander" and self.begun.count("bystander") == 1
            if is_first_try or prompt.text in ("hang", "swell", "slow"):
                self.go_on.wait()
            return encode(prompt, context)

        def load(_):
            if self.load_error:
                raise self.load_error
            return vocabulary

        vocabulary.encode = misbehave
        return text_worker_in_thread(connection, load)

    def now(self):
        self.late += self.pace
        return time.monotonic() + self.late

    def encode(self, text, request=None):
        return self.worker.run(request or request_of(0), Encode(Text(text), 99), list[int])

    def run(self, *coroutines):
        return run_all(self.worker, coroutines)


def request_of(client):
    return Request(0, lambda outputs: None, client)


@pytest.fixture
def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=bench.now))
    monkeypatch.setattr(supervisor, "resident_bytes", lambda pid: bench.memory)
    bench.worker = TextWorker(Load("", "", 300, False), bench.spawn)
    bench.worker.wait_until_loaded()
    yield bench
    bench.worker.close()
    bench.go_on.set()


@pytest.mark.parametrize(("cue", "told"), [("crash", "crashed"), ("swell", "2 GiB")])
def test_the_culprit_fails_and_the_jobs_beside_it_do_not(bench, cue, told):
    before, culprit, after = bench.run(*map(bench.encode, ["bystander", cue, "b"]))
    assert (before, after) == ([START, *b"bystander"], [START, *b"b"])
    assert isinstance(culprit, RequestError)
    assert told in str(culprit)
    assert (bench.begun.count(cue), bench.run(bench.encode("c"))) == (2, [[START, *b"c"]])


def test_the_job_that_has_run_too_long_fails_at_once(bench):
    async def later():
        while not bench.begun:
            await bench.encode("a")
        bench.pace = 0.5
        while bench.worker.generation == 1:
            await bench.encode("b")
        bench.pace = 0.0
        return await bench.encode("c")

    culprit, ids = bench.run(bench.encode("hang"), later())
    assert ("over 60 s" in str(culprit), ids, bench.begun.count("hang")) == (True, [START, *b"c"], 1)


def test_a_lone_job_outlasts_one_loss_of_its_worker(bench):
    assert bench.run(bench.encode("unlucky")) == [[START, *b"unlucky"]]
    assert bench.worker.generation == 2


def test_a_clients_slow_jobs_hold_up_only_its_own_and_a_cancel_ends_their_wait(bench):
    requests = [request_of(1) for _ in range(3 * JOBS_PER_CLIENT)]

    async def other():
        while bench.begun.count("slow") < JOBS_PER_CLIENT:
            await bench.encode("a", request_of(2))
        ids = await bench.encode("a", request_of(2))
        for request in requests:
            request.cancel()
        return ids

    *slow, ids = bench.run(*(bench.encode("slow", request) for request in requests), other())
    assert (ids, {type(each) for each in slow}) == ([START, *b"a"], {Cancelled})
    bench.go_on.set()
    bench.run(bench.encode("last", request_of(1)))
    assert bench.begun.count("slow") == JOBS_PER_CLIENT


def test_a_matcher_goes_on_in_the_next_worker_and_is_forgotten_with_its_reply(bench, monkeypatch):
    request, ends, workers = request_of(0), frozenset([END]), []
    monkeypatch.setattr(jobs, "Jobs", lambda load, kind=jobs.Jobs: workers.append(kind(load)) or workers[-1])
    job = Prepare(None, 99, Constraint("schema", json.dumps({"const": "xyz"})), ends, 0)
    (prepared,) = bench.run(bench.worker.run(request, job, Prepared))
    matcher = RemoteMatcher(bench.worker, prepared.grammar, ends)
    bench.run(matcher.consume(request, b'"x'))
    bench.run(bench.encode("crash"))
    assert bench.run(matcher.consume(request, b"y")) == [None]
    assert (int.from_bytes(matcher.mask.allowed, "little"), len(workers[-1].matchers)) == (1 << ord("z"), 1)
    del matcher
    bench.run(bench.encode("a"))
    assert workers[-1].matchers == {}


def test_a_worker_that_cannot_be_replaced_fails_the_jobs_and_is_tried_again(bench):
    bench.load_error = LoadError("The files are gone.")
    assert "failed: The files are gone. Try again" in str(*bench.run(bench.encode("crash")))
    assert "failed: The files are gone. Try again" in str(*bench.run(bench.encode("a")))
    bench.load_error = None
    assert bench.run(bench.encode("a")) == [[START, *b"a"]]
