"""Installs a package that declares engines into a folder, for this process and those that it starts."""

import os

import pytest

from exo_jupyter.plugins.registry import GROUP, rediscover

HEADER = "from exo_jupyter.plugins.declaration import *\n"
# The cpu engine under another name, which says that it has only the core.
LIKE_CPU = 'engine="exo_jupyter.engines.cpu.engine:CpuEngine", survey="exo_jupyter.engines.cpu.survey:survey"'


def declaring(fields=LIKE_CPU):
    return f"{HEADER}ENGINE = EngineDeclaration({fields})\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(package, engine, source)` lays out what pip would, and returns the folder of its metadata."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def install(package, engine, source, requires=()):
        module = f"{package}_{abs(hash(tmp_path))}"  # so that no other test has imported it
        info = site / f"{package}-1.0.dist-info"
        info.mkdir()
        needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
        files = {
            site / f"{module}.py": source.replace("MODULE", module),
            info / "METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n{needs}",
            info / "WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any\n",
            info / "entry_points.txt": f"[{GROUP}]\n{engine} = {module}:ENGINE\n",
        }
        files[info / "RECORD"] = "".join(f"{path.relative_to(site)},,\n" for path in files)
        for path, text in files.items():
            path.write_text(text)
        rediscover()
        return info

    yield install
    site.rename(tmp_path / "uninstalled")
    rediscover()
