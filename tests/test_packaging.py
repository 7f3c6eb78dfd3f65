"""The package as users get it: in a fresh environment, away from the checkout, with neither MPI nor Node."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from exo_jupyter.protocol.version import VERSION

ROOT = Path(__file__).parents[1]
WIDGETS = """
from exo_jupyter.notebook.widgets.saved_widget import bundle
for name in ("chat", "inspector"):
    esm, css = bundle(name)
    assert "as default" in esm and ".exo-button" in css, name
"""
# This environment has no pytest, which nothing but the suite's own tests may need.
SUITE = """
from importlib.resources import files
from exo_jupyter.conformance import checkpoints, plain, suite_for
print(*sorted(each.name for each in (files("exo_jupyter.conformance") / "parts").glob("*.py")))
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def bin_folder(tmp_path_factory):
    environment = tmp_path_factory.mktemp("packaging") / "env"
    run(sys.executable, "-m", "venv", environment)
    return environment / "bin"


@pytest.fixture(scope="module")
def without_node(tmp_path_factory):
    """An environment whose PATH has every usual program but Node's."""
    folder = tmp_path_factory.mktemp("path")
    programs = {path.name: path for each in reversed(os.get_exec_path()) for path in Path(each).glob("*")}
    for name in programs.keys() - {"node", "nodejs", "npm", "npx", "corepack", "yarn", "jlpm"}:
        (folder / name).symlink_to(programs[name].absolute())
    return os.environ | {"PATH": str(folder)}


def wheel(pip, folder, environment):
    """Of a copy of the working tree: a build there would replace the bundles under the browser's tests."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "tree" / name)
    run(pip, "wheel", "--no-deps", "--wheel-dir", folder, folder / "tree", env=environment)
    return next(folder.glob("exo_jupyter-*.whl"))


def share(source, target, prefix):
    """A script is rewritten for its new environment. Other files are linked, and bring their bytecode."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        return
    if target.parent == prefix / "bin" and (script := source.read_bytes()).startswith(b"#!"):
        target.write_bytes(script.replace(os.fsencode(sys.prefix), os.fsencode(prefix)))
        shutil.copymode(source, target)
        return
    try:
        os.link(source, target)
    except OSError:  # they are on different file systems
        shutil.copy2(source, target)
    if source.suffix == ".py" and (compiled := Path(importlib.util.cache_from_source(source))).is_file():
        share(compiled, Path(importlib.util.cache_from_source(target)), prefix)


def copy_dependencies(requirements, extra, prefix, seen):
    """Those that are declared and no others, from this environment. pip would fetch them for a minute."""
    for need in map(Requirement, requirements or ()):
        if need.marker and not need.marker.evaluate({"extra": extra}):
            continue
        package = metadata.distribution(need.name)
        for file in () if (package.name, "") in seen else package.files:
            source = Path(os.path.normpath(file.locate()))
            if source.is_file():  # a RECORD may name bytecode that was never written
                share(source, prefix / source.relative_to(sys.prefix), prefix)
        for each in {"", *need.extras}:
            if (package.name, each) not in seen:
                seen.add((package.name, each))
                copy_dependencies(package.requires, each, prefix, seen)


def git_url(pip, folder, environment):
    """pip builds a wheel from it, and installs that."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    copy_dependencies(declared, "", pip.parents[1], set())
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [pytest.param(wheel, marks=pytest.mark.exhaustive), git_url])
def test_an_installed_copy_generates_and_has_its_extensions_and_widgets(
    bin_folder, without_node, source, tiny_folder, tmp_path
):
    pip = bin_folder / "pip"
    package = source(pip, tmp_path, without_node)
    run(
        pip,
        "install",
        "--no-compile",  # most of what is installed is never imported
        "--constraint",
        ROOT / "constraints.txt",
        package,
        env=without_node | {"PYTHONPATH": ""},
    )

    (tmp_path / "empty").mkdir()
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "JUPYTER"))}
    outside = {"cwd": tmp_path, "env": bare | {"PATH": str(tmp_path / "empty")}}
    listing = run(bin_folder / "jupyter-server", "extension", "list", **outside)
    assert [line for line in listing.splitlines() if "exo_jupyter" in line and "OK" in line], listing

    # That environment has no JupyterLab, so this one's looks at it.
    shared = bin_folder.parent / "share" / "jupyter"
    lab = Path(sys.executable).with_name("jupyter-labextension")
    listing = re.sub(r"\x1b\[\d+m", "", run(lab, "list", env=bare | {"JUPYTER_PATH": str(shared)}))
    assert re.search(
        rf"{re.escape(str(shared))}/labextensions\n(.+\n)*? +exo-jupyter v{VERSION} enabled +OK", listing
    ), listing
    sidebar = shared / "labextensions" / "exo-jupyter"
    assert (
        sidebar / json.loads((sidebar / "package.json").read_text())["jupyterlab"]["_build"]["load"]
    ).is_file()

    run(bin_folder / "python", "-c", WIDGETS, **outside)

    parts = sorted(each.name for each in (ROOT / "exo_jupyter/conformance/parts").glob("*.py"))
    assert run(bin_folder / "python", "-c", SUITE, **outside).split() == parts

    assert "deepseek-v3.2-4bit" in run(bin_folder / "exo-jupyter", "catalog", **outside)

    generate = ("generate", tiny_folder, "Hi", "--raw", "--max-tokens", "12")
    expected = run(Path(sys.executable).with_name("exo-jupyter"), *generate)
    assert expected.strip()
    assert run(bin_folder / "exo-jupyter", *generate, "--ranks", "2", **outside) == expected
