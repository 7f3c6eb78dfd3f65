"""Whom the encrypted transport lets in, and what it makes of a connection that misbehaves."""

import contextlib
import os
import socket
import ssl
import struct
from unittest import mock

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exo_jupyter.cluster.ranks.credentials import new_credentials
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.transports import Place
from exo_jupyter.rank.distributed.transports import connecting
from exo_jupyter.rank.distributed.transports.connecting import Connector
from exo_jupyter.rank.distributed.transports.sockets import SocketTransport
from tests.rank.distributed.transports.conformance import receive
from tests.support.listening import listening
from tests.support.processes import eventually
from tests.support.ranks import connectors, in_thread, in_threads, joined, scratch_folder

AS_RANK_1 = struct.pack("!HH", 1, 0)


@pytest.fixture
def scratch():
    with scratch_folder() as folder:
        yield folder


def answer_to(port, context=None, says=AS_RANK_1):
    """What a rank that waits at `port` tells a caller before it hangs up."""
    link = socket.create_connection(("127.0.0.1", port), 30)
    with (
        contextlib.suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(link) if context else link as link,
    ):
        link.sendall(says)
        return link.recv(100)
    return b""


def trusting_anyone(credentials=None, folder=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if credentials:
        (folder / "own.pem").write_bytes(credentials)
        context.load_cert_chain(folder / "own.pem")
    return context


def test_callers_without_the_launchs_key_are_turned_away_and_hold_nothing_up(scratch, tmp_path):
    credentials = new_credentials()
    first, second = connectors("ab", scratch, credentials)
    endpoints, port = [first.endpoint, second.endpoint], first.endpoint.port
    assert {each for each in listening([psutil.Process()], os.getpid()) if each[2] == port} == {
        ("tcp", "127.0.0.1", port)
    }
    waiting = in_thread(joined, first, 0, endpoints)
    with socket.create_connection(("127.0.0.1", port)):  # it says nothing
        assert answer_to(port, says=AS_RANK_1 * 100)[:4] != struct.pack("!HH", 0, 1)
        assert answer_to(port, trusting_anyone()) == b""
        assert answer_to(port, trusting_anyone(new_credentials(), tmp_path)) == b""
        with_the_key = trusting_anyone(credentials, tmp_path)
        assert answer_to(port, with_the_key, says=struct.pack("!HH", 1, 2)) == b""  # meant for another rank
        assert answer_to(port, with_the_key, says=struct.pack("!HH", 7, 0)) == struct.pack("!HH", 0, 7)
        assert not waiting.done()
        group = [joined(second, 1, endpoints), waiting.result(30)]
    group[0].send(0, b"hello")
    assert receive(group[1], 1) == b"hello"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    assert list(scratch.iterdir()) == []
    in_threads(SocketTransport.close, group)


def test_a_rank_does_not_talk_to_another_launch(scratch, capsys, monkeypatch):
    (theirs, their_second), (_, ours) = connectors("ab", scratch), connectors("ab", scratch)
    endpoints = [theirs.endpoint, their_second.endpoint]
    waiting = in_thread(joined, theirs, 0, endpoints)
    with monkeypatch.context() as patch:  # or it would go on calling for ever
        patch.setattr(connecting, "time", mock.Mock(**{"sleep.side_effect": StopIteration}))
        with pytest.raises(StopIteration):
            ours._call(0, theirs.endpoint)
    assert "CERTIFICATE_VERIFY_FAILED" in capsys.readouterr().err
    in_threads(SocketTransport.close, [joined(their_second, 1, endpoints), waiting.result(30)])
    assert ours._made.empty()


def test_an_address_that_a_host_no_longer_has_is_named(scratch):
    with pytest.raises(LoadError, match=r"cannot listen at 192\.0\.2\.1.*interface="):
        Connector(0, [Place("a", "192.0.2.1"), Place("b", "192.0.2.2")], new_credentials(), scratch)


@contextlib.contextmanager
def facing_a_bare_socket():
    ours, theirs = socket.socketpair()
    transport = SocketTransport(0, 2, [1])
    transport.attach(1, ours)
    with theirs:
        yield transport, theirs
    transport.close()


@given(st.lists(st.binary(max_size=40), max_size=6), st.integers(1, 30))
def test_messages_are_the_same_however_the_stream_is_cut(messages, piece):
    stream, arrived = b"".join(struct.pack("!BQ", 0, len(each)) + each for each in messages), []
    with facing_a_bare_socket() as (transport, peer):
        for begin in range(0, len(stream), piece):
            peer.sendall(stream[begin : begin + piece])
            arrived += iter(lambda: transport.poll(1), None)
    assert arrived == messages


def test_a_message_that_is_cut_off_is_never_delivered_and_its_sender_falls_silent(capsys):
    with facing_a_bare_socket() as (transport, peer):
        peer.sendall(struct.pack("!BQ", 0, 100) + bytes(99))
        peer.close()
        eventually(lambda: transport.longest_silence() >= (1, 1.0))
        transport.send(1, b"nobody hears this")
        assert transport.poll(1) is None
    assert "The connection to rank 1 has ended" in capsys.readouterr().err
