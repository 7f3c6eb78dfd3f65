import pytest

from exo_jupyter.config.load_options import load_options
from exo_jupyter.server.code import _keywords


@pytest.mark.parametrize("hosts", ["slurm", ["slurm"]])
def test_the_code_for_another_day_tells_the_allocation_from_a_host(monkeypatch, hosts):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    assert _keywords(load_options({"source": "a/b", "hosts": hosts})) == [f"hosts={hosts!r}"]
