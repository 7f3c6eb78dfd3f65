"""What a stranger on the hosts' network can reach, and what they can read there."""

import contextlib
import socket
import threading
import warnings

import numpy as np
import psutil
import pytest
import zmq

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.wire import encode
from tests.campaign.faults import job_processes
from tests.support.caches import GREEDY, assert_close, ids
from tests.support.lab import UCX_OVER_TCP
from tests.support.listening import listening
from tests.support.processes import eventually

PROMPT = ids(60)
TEXT = "The patient's name is Kaspar Hauser."


@pytest.fixture
def manager(lab):
    with lab.manager() as running:
        yield running
    eventually(lambda: not job_processes(lab))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write_random(
        tmp_path_factory.mktemp("exposure") / "secret",
        hidden=96,
        num_attention_heads=6,
        num_key_value_heads=3,
    )


def hosts_of(lab):
    return [exo.Host(machine.address, python=machine.python) for machine in lab.workers]


@contextlib.contextmanager
def repeatedly(action):
    done = threading.Event()

    def repeat():
        while not done.wait(0.02):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def ports(lab, manager):
    """Of every process of ours, on every machine."""
    ours = [psutil.Process(manager.process.pid), *(process for _, process in job_processes(lab))]
    return {(each, *port) for each in lab.machines for port in listening(ours, each.namespaces.pid)}


def in_clear(frames, model_folder, residual):
    weights = (model_folder / "model.safetensors").read_bytes()
    signs = {
        "text": [TEXT.encode()],
        "tokens": [encode(PROMPT)[3:23]],
        "activations": [row.tobytes()[:32] for rows in residual for row in rows[:4]],
        "weights": [weights[at : at + 32] for at in range(len(weights) // 2, len(weights) - 32, 100_000)],
    }
    return {what for what, samples in signs.items() if any(sample in frames for sample in samples)}


def use(model):
    """Returns each layer's activations, which crossed between hosts."""
    model.generate(TEXT, max_tokens=3, **GREEDY)
    trace = model.trace(PROMPT, capture=["residual"])
    return [trace.residual[layer] for layer in range(model.n_layers)]


@pytest.mark.parametrize("strategy", ["pipeline", pytest.param("tensor", marks=pytest.mark.exhaustive)])
def test_by_default_strangers_get_nowhere_and_read_nothing(lab, manager, folder, strategy):
    seen, strangers = set(), contextlib.ExitStack()

    def knock():
        """At each port that opens, one stranger says nothing and another talks nonsense."""
        for found in ports(lab, manager) - seen:
            seen.add(found)
            for said in (b"", b"GET / HTTP/1.1\r\n\r\n" * 20):
                with contextlib.suppress(OSError), lab.desk.entered():
                    strangers.enter_context(socket.create_connection(found[2:], 5)).sendall(said)

    for machine in lab.workers:
        machine.clear_caches()  # so that the weights travel too
    options = {"hosts": hosts_of(lab), "ranks": 3, "threads": 1, "restarts": 0, "strategy": strategy}
    with strangers, lab.captured() as frames, repeatedly(knock), warnings.catch_warnings(action="error"):
        model = exo.load(folder, **options)
        residual = use(model)
    with model:
        assert model.transport == "encrypted"
        assert len(frames) > (folder / "model.safetensors").stat().st_size
        assert in_clear(frames, folder, residual) == set()

        assert seen >= ports(lab, manager)  # and those of the moment, as far as they were caught
        assert all((protocol, address) == ("tcp", machine.ip) for machine, protocol, address, _ in seen)
        ((machine, _, address, port),) = ports(lab, manager)
        assert machine == lab.desk
        with lab.desk.entered(), zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
            stranger.linger = 0
            with stranger.get_monitor_socket(
                zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            ) as events:
                stranger.connect(f"tcp://{address}:{port}")
                assert events.poll(30_000)
                assert events.recv_multipart()[0][:2] == np.uint16(zmq.EVENT_DISCONNECTED).tobytes()
        assert_close(model.logits(PROMPT), Plain(folder).extend(PROMPT))


@pytest.mark.parametrize("transport", ["mpi", pytest.param("ucx", marks=pytest.mark.exhaustive)])
def test_an_open_transport_says_once_what_it_exposes_and_that_is_so(lab, folder, transport):
    """It also proves that the capture and the list of ports can find what the default must not have."""
    options = {"hosts": hosts_of(lab), "ranks": 3, "threads": 1, "transport": transport}
    with lab.manager(UCX_OVER_TCP) as manager:
        with pytest.warns(UserWarning, match="listens on every interface") as warned:
            model, again = (exo.load(folder, **options) for _ in range(2))
        with model:
            assert again == model
            assert (len(warned), model.transport) == (1, transport)
            assert "0.0.0.0" in {address for _, _, address, _ in ports(lab, manager)}
            with lab.captured() as frames:
                residual = use(model)
            assert in_clear(frames, folder, residual) == {"tokens", "activations"}
            assert_close(model.logits(PROMPT), Plain(folder).extend(PROMPT))
    eventually(lambda: not job_processes(lab))
    assert [list(machine.path("/dev/shm").iterdir()) for machine in lab.workers] == [[], [], []]
