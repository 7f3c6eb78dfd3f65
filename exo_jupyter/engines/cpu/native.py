"""The kernels as machine code: compiled by Numba once, then kept on disk.

Numba's own cache would miss a change in any file but the entry point's, and reading it means importing
Numba, which takes longer than loading a small model. So the object code is stored here, under a hash
of everything that went into it.
"""

import ctypes
import hashlib
import logging
import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm

from exo_jupyter.engines.base import OnProgress
from exo_jupyter.engines.cpu.target import CompileTarget
from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.files import own_cache

_ENTRY = "exo_jupyter_run"
_DIGEST_BYTES = 32
_log = logging.getLogger(__name__)


class Kernels:
    """Loads the kernels' entry point, `kernels.entry.run`. Any thread may call it: it releases the GIL."""

    def __init__(self, report: OnProgress) -> None:
        target = CompileTarget.current()
        path = cache_file(target)
        code = _read(path)
        if code is None:
            report("compiling kernels", 0, 0)
            code = _compile(target)
            _write(path, code)
        self._library = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        self._library.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._library.finalize_object()
        # Numba's calling convention puts the places for a result and an exception before the arguments.
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 6)
        entry = prototype(self._library.get_function_address(_ENTRY))
        unused = ctypes.byref(ctypes.c_void_p())  # it returns nothing, and kernels raise nothing
        self.run: Callable[[int, int, int, int, int, int], object] = partial(entry, unused, unused)


def cache_file(target: CompileTarget) -> Path:
    return own_cache() / "kernels" / f"{_fingerprint(target)}.bin"


def _fingerprint(target: CompileTarget) -> str:
    here = Path(__file__).parent
    options = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    digest = hashlib.sha256(repr((target, options, version("numba"), version("llvmlite"))).encode())
    for source in [
        here / "native.py",
        here / "records.py",
        here / "storage.py",
        here / "target.py",
        *sorted(here.glob("kernels/*.py")),
    ]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _compile(target: CompileTarget) -> bytes:
    from exo_jupyter.engines.cpu.kernels.entry import run
    from exo_jupyter.engines.cpu.kernels.language import llvm_source
    from exo_jupyter.engines.cpu.kernels.tile import tile_source

    source, name = llvm_source(run)
    module = llvm.parse_assembly(source)
    module.get_function(name).name = _ENTRY
    module.link_in(llvm.parse_assembly(tile_source(target)))
    return bytes(target.machine().emit_object(module))


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    """Ranks that compile at once each rename a whole file into place, so they need no lock."""
    try:
        write_whole(path, hashlib.sha256(code).digest() + code, private=True)
    except OSError as error:
        _log.warning(
            "Kernels will be compiled at every load (%s). Set XDG_CACHE_HOME to a writable folder.", error
        )
