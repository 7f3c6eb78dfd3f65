"""What a host with an NVIDIA GPU reports, and what the doctor makes of it."""

import asyncio

import psutil
import pytest

from exo_jupyter import Host
from exo_jupyter.agent import host_report
from exo_jupyter.cluster import doctor
from exo_jupyter.cluster.hosts.agent_pool import PooledHost
from exo_jupyter.plugins import mlx

GB = 10**9
CARD = {"total_memory": 80 * GB, "free_memory": 50 * GB}
MAC = {"max_recommended_working_set_size": 10**6}


@pytest.fixture
def report_of(tmp_path, monkeypatch):
    def report(packages, info, wanted=()):
        (tmp_path / "mlx").mkdir()
        (tmp_path / "mlx/__init__.py").touch()
        (tmp_path / "mlx/core.py").write_text(f"gpu = 0\ndef device_info(device): return {info}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr(mlx, "installed_version", dict.fromkeys(packages, "1.0").get)
        return host_report.inspect(wanted)

    return report


def test_a_card_that_is_partly_in_use_keeps_its_size(report_of):
    report = report_of(["mlx-cuda-13"], CARD)
    assert (report.gpu, report.total_memory, report.free_memory) == (True, 80 * GB, 46 * GB)


@pytest.mark.parametrize("wanted", [["cpu"], ["cpu", "mlx"]])
def test_a_rank_beside_the_card_needs_the_machines_own_memory(report_of, wanted):
    report = report_of(["mlx-cuda-13"], dict.fromkeys(CARD, 10**6 * GB), wanted)
    assert (report.total_memory, report.engines["mlx"].gpu) == (psutil.virtual_memory().total, "CUDA")
    assert report.gpu == ("mlx" in wanted)


def test_a_mac_offers_what_metal_may_use(report_of):
    report = report_of(["mlx-metal"], MAC)
    assert (report.gpu, report.free_memory) == (True, 900_000)
    assert report.total_memory > GB


@pytest.mark.parametrize(
    ("packages", "info", "fix"),
    [
        (["mlx-cuda-13"], {}, "uninstall mlx-cpu mlx-cuda-13"),
        (["mlx-cuda-13"], CARD, None),
        (["mlx"], {}, None),
    ],
)
def test_the_doctor_warns_of_an_incomplete_cuda_install(report_of, packages, info, fix):
    report = report_of(packages, info)
    checks = asyncio.run(doctor._other_engines(Host("localhost"), PooledHost(None, report, 0), report))
    assert [fix in check.fix for check in checks if check.name == "mlx"] == ([True] if fix else [])
