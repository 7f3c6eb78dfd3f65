import pytest

import exo_jupyter as exo
from exo_jupyter.client.rpc import connection
from exo_jupyter.cluster.service import Service


def test_a_kernel_whose_code_is_newer_than_its_servers_is_told_to_restart_that(monkeypatch):
    service = Service()
    monkeypatch.setattr(connection, "build", lambda: f"{exo.__version__}+updated")
    with (
        service.connect() as link,
        pytest.raises(exo.ExoError, match=r"updated, but .* restart the server"),
    ):
        connection.Connection(link)
    service.close().result(30)
