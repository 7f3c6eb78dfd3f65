"""How engines are found and listed, and what becomes of a package that declares one badly."""

import subprocess
import sys
from importlib.metadata import version

import pytest

import exo_jupyter as exo
from exo_jupyter.commands import cli
from exo_jupyter.config.load_options import load_options
from tests.support.plugins import LIKE_CPU, declaring, install  # noqa: F401

# ruff: noqa: F811

OURS = ["cpu", "mlx", "tinygrad", "torch"]


def listed(package):
    (engine,) = (each for each in exo.list_engines() if each.package == package)
    return engine


def test_listing_and_the_hosts_report_import_no_model_code():
    script = (
        "import sys, exo_jupyter as exo; from exo_jupyter.agent import host_report; "
        "print(*(each.name for each in exo.list_engines())); host_report.inspect(); print(*sys.modules)"
    )
    names, modules = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert names.split() == OURS
    heavy = {"exo_jupyter.engines", "mlx", "numba", "tinygrad", "torch", "transformers"}
    assert not heavy & {*modules.split()}


def test_the_list_says_what_each_engine_can_do(capsys):
    engines = {each.name: each for each in exo.list_engines()}
    assert (engines["mlx"].available, engines["mlx"].reason) == (True, None)
    assert ["gradients" in engines[name].capabilities for name in OURS] == [False, True, False, True]
    assert cli.main(["engines"]) == 0
    assert "transformers' own model code" in capsys.readouterr().out


def test_tinygrad_says_that_it_needs_clang(monkeypatch):
    monkeypatch.setenv("PATH", "")
    tinygrad = exo.list_engines()[2]
    assert (tinygrad.available, "clang" in repr(tinygrad)) == (False, True)
    assert tinygrad.install.endswith(("apt-get install clang", "xcode-select --install"))


def test_a_missing_requirement_comes_with_the_line_that_installs_it(install):
    install(
        "abacus", "beads", declaring(f"{LIKE_CPU}, requires=('no-such-beads',), extra='all', summary='<b>'")
    )
    engine = listed("abacus")
    assert (engine.available, engine.reason) == (False, "no-such-beads is not installed")
    assert (sys.executable in engine.install, engine.install.split()[-1]) == (True, "'abacus[all]==1.0'")
    assert engine.install in str(exo.list_engines())
    assert "&lt;b&gt;" in engine._repr_html_()


@pytest.mark.parametrize(
    ("requirement", "reason"),
    [
        ("numpy<1; extra == 'all'", f"it needs numpy<1, not {version('numpy')}"),
        ("numpy>=1; extra == 'all'", None),
        ("numpy<1; extra == 'other'", None),
        ("numpy<1; python_version > '3'", None),
    ],
)
def test_a_library_that_is_installed_must_have_a_version_that_the_extra_allows(install, requirement, reason):
    install("abacus", "beads", declaring(f"{LIKE_CPU}, requires=('numpy',), extra='all'"), [requirement])
    engine = listed("abacus")
    assert (engine.reason, "abacus[all]" in str(engine.install)) == (reason, bool(reason))


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("beads", "import no_such_module", "abacus raised ModuleNotFoundError .*no_such_module"),
        ("beads", "raise SystemExit('no')", "abacus raised SystemExit"),
        ("beads", "ENGINE = 3", "abacus is not an EngineDeclaration"),
        ("beads", declaring(f"{LIKE_CPU}, capabilities=('flight',)"), "'flight' is not one of the capab"),
        ("beads", declaring(f"{LIKE_CPU}, requires='numpy'"), "requires must be tuple"),
        ("beads", declaring(f"{LIKE_CPU}, costs=3"), "costs must be"),
        ("beads", declaring(f"{LIKE_CPU}, auto=True"), "auto must be"),
        ("two,beads", declaring(), "abacus needs another name"),
    ],
)
def test_a_broken_declaration_is_named_and_harms_no_other_engine(install, name, source, reason):
    install("abacus", name, source)
    assert not listed("abacus").available
    with pytest.raises(exo.LoadError, match=f"The {name} engine cannot be used: .*{reason}"):
        load_options({"source": "lab/toy", "engine": name})
    assert exo.list_engines()[1].available


@pytest.mark.parametrize("field", ["check=lambda: 1 / 0", "check=lambda: 'no'", "gpu=lambda: 'big'"])
def test_a_check_that_fails_makes_only_its_engine_unavailable(install, field):
    install("abacus", "beads", declaring(f"{LIKE_CPU}, {field}"))
    assert listed("abacus").reason.startswith(f"its {field.partition('=')[0]} function ")


def test_two_packages_cannot_share_a_name_and_none_can_take_one_of_ours(install):
    for package, name in [("abacus", "beads"), ("soroban", "beads"), ("impostor", "mlx")]:
        install(package, name, declaring())
    with pytest.raises(exo.LoadError, match=r"(?=.*abacus)(?=.*soroban).* each declare"):
        load_options({"source": "lab/toy", "engine": "beads"})
    mlx = {each.package: each.available for each in exo.list_engines() if each.name == "mlx"}
    assert mlx == {"exo-jupyter": True, "impostor": False}


@pytest.mark.parametrize("engine", ["bead", 3, ["cpu", None], [["cpu"]]])
def test_an_unknown_engine_is_refused_with_the_known_names(install, engine):
    install("abacus", "beads", declaring())
    with pytest.raises(exo.LoadError, match="'auto', 'cpu', 'mlx', 'tinygrad', 'torch', 'beads', not "):
        load_options({"source": "lab/toy", "engine": engine})
