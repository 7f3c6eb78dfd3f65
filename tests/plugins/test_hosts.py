"""What a host lacks of this machine's engines, and what setup would send it."""

import importlib.metadata
import shutil

import pytest
from msgspec.structs import replace

import exo_jupyter as exo
from exo_jupyter.cluster.hosts import packages
from exo_jupyter.cluster.hosts.engines import engines_of
from exo_jupyter.protocol.messages.agent import HostEngine
from tests.multi_host.test_setup import facts_like_this_machine
from tests.support.engines import needs
from tests.support.macs import LINUX, ON_LINUX
from tests.support.plugins import declaring, install  # noqa: F401

# ruff: noqa: F811

A_MAC = {"platform_system": "Darwin", "sys_platform": "darwin", "platform_machine": "arm64"}


def for_pip(engines):
    return packages.choose_package_set(facts_like_this_machine(markers=dict(A_MAC)), engines).requirements


def test_what_setup_sends_has_the_entry_points_of_our_engines_and_of_outside_ones(install, tmp_path):
    install("abacus", "beads", declaring(), requires=["exo-jupyter", "hypothesis>=6"])
    engines = packages.optional_engines(None)
    files = packages.own_files() | packages.outside_files(engines, facts_like_this_machine())
    (host := tmp_path / "host").mkdir()
    for name, path in files.items():
        if ".dist-info/" in name:
            (host / name).parent.mkdir(exist_ok=True)
            shutil.copy(path, host / name)
    found = importlib.metadata.distributions(path=[str(host)])
    points = {point.name for each in found for point in each.entry_points.select(group="exo_jupyter.engines")}
    assert points == {"beads", "cpu", "mlx", "tinygrad", "torch"}
    assert any(name.startswith("abacus_") for name in files)
    assert "hypothesis>=6" in for_pip(engines)
    assert not [each for each in for_pip(engines) if each.startswith(("exo", "abacus"))]


def test_an_editable_package_is_left_out_and_the_host_is_told_why(install):
    info = install("abacus", "beads", declaring())
    assert "%exo hosts setup lab" in engines_of(exo.Host("lab"), LINUX, LINUX)["beads"].remedy
    (info / "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    assert "beads" not in [each.name for each in packages.optional_engines(None)]
    assert "without -e" in engines_of(exo.Host("lab"), LINUX, LINUX)["beads"].remedy
    with pytest.raises(exo.LoadError, match=r"beads engine: .*without -e"):
        packages.optional_engines(["beads"])


@needs("torch")
@pytest.mark.slow
def test_a_host_gets_this_machines_release_of_torch_unless_it_is_left_out():
    pin = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"
    assert [pin in for_pip(packages.optional_engines(each)) for each in (None, [])] == [True, False]


def test_a_running_server_sees_a_package_come_and_go(install, tmp_path):
    info = install("abacus", "beads", declaring())
    having = replace(LINUX, engines=ON_LINUX | {"beads": HostEngine()})
    assert "beads" in engines_of(exo.Host("lab"), having, having)
    info.rename(tmp_path / "removed")
    assert "beads" not in engines_of(exo.Host("lab"), LINUX, LINUX)
    (tmp_path / "removed").rename(info)
    assert "beads" in engines_of(exo.Host("lab"), having, having)


def test_a_host_with_other_model_code_lacks_only_the_engine_that_runs_it():
    here = replace(LINUX, engines=ON_LINUX | {"torch": HostEngine()}, packages={"transformers": "5.9"})
    engines = engines_of(exo.Host("lab"), replace(here, packages={"transformers": "5.8"}), here)
    assert engines["torch"].lack == "its transformers is 5.8, and this machine's is 5.9"
    assert not engines["cpu"].lack
