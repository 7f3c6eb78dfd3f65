"""Kernels find the Manager for as long as the server runs."""

import shutil
import socket
import tempfile

import pytest

from exo_jupyter.client.rpc.connection import Connection
from exo_jupyter.cluster.service import Service
from exo_jupyter.protocol.messages.client import Listing, ListModels
from tests.support.processes import eventually


@pytest.fixture
def path(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")  # as TMPDIR may say
    service = Service()
    yield (path := service.submit(service.listen()).result())
    service.close().result(30)
    assert not path.parent.exists()


def connect(path):
    with socket.socket(socket.AF_UNIX) as link:
        return not link.connect_ex(str(path)) and Connection(link.dup())


def test_the_socket_is_not_where_a_log_out_deletes_it_and_returns_if_a_cleaner_does(path):
    assert not path.is_relative_to("/dev/shm")
    earlier = connect(path)
    shutil.rmtree(path.parent)
    later = eventually(lambda: connect(path))
    assert [each.ask(ListModels(), Listing).models for each in (earlier, later)] == [(), ()]
    assert path.parent.stat().st_mode & 0o777 == 0o700


def test_it_does_not_return_into_a_directory_that_others_can_enter(path, caplog):
    path.parent.chmod(0o755)
    path.unlink()
    eventually(lambda: "is not private" in caplog.text)
    assert not path.exists()
