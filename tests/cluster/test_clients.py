"""How the Manager tells its clients apart, and what it does about one that stops reading."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from exo_jupyter.client.rpc.connection import Connection
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.cluster import session
from exo_jupyter.cluster.deployment.request_log import OWN_CLIENT, RequestLog
from exo_jupyter.cluster.owners import Owner
from exo_jupyter.cluster.service import Service
from exo_jupyter.config.load_options import load_options
from exo_jupyter.protocol.llm.requests import Finished, Generate, Text
from exo_jupyter.protocol.llm.sampling_params import Sampling
from exo_jupyter.protocol.messages.client import Describe, Described, Load, ManagerCall, ModelRef
from exo_jupyter.protocol.wire import frame
from exo_jupyter.server.v1.completion_request import read_completion_request
from exo_jupyter.server.v1.output_queue import OutputQueue
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

KERNEL = """
import os, signal
import exo_jupyter as exo
from exo_jupyter.client.loading import listing

model = exo.get("tiny")
options = {"max_tokens": 12, "ignore_eos": True, "temperature": 1.0, "seed": 0, "top_logprobs": 100}
held = model.stream("Hi", ignore_eos=True)
held.pause()
streams = [model.stream("Hi", **options) for _ in range(64)]
model.status  # the Manager has them all
os.kill(os.getpid(), signal.SIGSTOP)
print({len(each.result().tokens) for each in streams}, len({each.result().text for each in streams}))
print([request.paused for request in listing()[0].running])
"""


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(session, "_MOST_UNREAD_BYTES", 2**16)
    service = Service()
    yield service
    service.close().result(30)


def attached(service, folder):
    connection = Connection(service.connect())
    load = Load(load_options({"source": folder, "name": "tiny"}), "never", {})
    return ModelProxy(connection, connection.ask(load, Described).info)


def test_each_kernel_and_each_address_and_user_is_a_client(service, tiny_folder, monkeypatch):
    kernels, clients, submit = [attached(service, tiny_folder) for _ in range(2)], [], RequestLog.submit
    monkeypatch.setattr(RequestLog, "submit", lambda *given: clients.append(given[-2]) or submit(*given))

    async def post(address, user):
        body = json.dumps({"model": "tiny", "prompt": "Hi", "max_tokens": 1, "user": user}).encode()
        deployment = service.manager.find(ModelRef("tiny"))
        with OutputQueue(service, deployment, read_completion_request(body), address, Owner()) as outputs:
            return [batch async for batch in outputs]

    for _ in range(2):
        for kernel in kernels:
            kernel.tokenize(Text("Hi"))
        for caller in [("127.0.0.1", "ann"), ("127.0.0.1", "bo"), ("127.0.0.2", "ann")]:
            asyncio.run(post(*caller))
    assert (len({OWN_CLIENT, *clients}), clients[:5]) == (6, clients[5:])


def test_a_stopped_kernels_streams_pause_and_go_on_when_it_does(service, tiny_folder):
    model = attached(service, tiny_folder)
    environment = os.environ | {"EXO_JUPYTER_SOCKET": str(service.submit(service.listen()).result())}

    def tokens_after_other_work():
        model.ask(Generate(Text("Ho"), Sampling(seed=0), 20, ignore_eos=True), Finished)
        return model.info().generated_tokens

    kernel = subprocess.Popen(
        [sys.executable, "-c", KERNEL], env=environment, stdout=subprocess.PIPE, text=True
    )
    with kernel:
        try:
            assert os.WIFSTOPPED(os.waitpid(kernel.pid, os.WUNTRACED)[1])
            eventually(lambda: [request.paused for request in model.info().running] == [True] * 20)
            assert tokens_after_other_work() + 20 == tokens_after_other_work()
            kernel.send_signal(signal.SIGCONT)
            assert kernel.communicate(timeout=60)[0] == "{12} 1\n[True]\n"
        finally:
            kernel.kill()


def test_the_calls_of_a_client_that_reads_nothing_are_left_unread(service):
    calls = frame(ManagerCall(0, Describe(ModelRef("x" * 1000)))) * 10_000  # each answer repeats the name
    with service.connect() as link:
        link.settimeout(0.5)
        sent = 0
        with contextlib.suppress(TimeoutError):
            while sent < len(calls):
                sent += link.send(calls[sent : sent + 2**16])
    assert sent < len(calls) / 4
