"""Declares the tinygrad engine."""

import shutil
import sys

from exo_jupyter.plugins.declaration import EngineCosts, EngineDeclaration, Lack


def _check() -> Lack | None:
    if shutil.which("clang"):
        return None
    install = "xcode-select --install" if sys.platform == "darwin" else "sudo apt-get install clang"
    return Lack("clang is not on the PATH", install)


ENGINE = EngineDeclaration(
    summary="Llama-style decoders, as the worked example of a plug-in",
    engine="exo_jupyter.engines.tinygrad.engine:TinygradEngine",
    survey="exo_jupyter.engines.tinygrad.survey:survey",
    max_threads=1,
    requires=("tinygrad",),
    extra="tinygrad",
    check=_check,
    costs=EngineCosts(process_bytes=200e6),
)
