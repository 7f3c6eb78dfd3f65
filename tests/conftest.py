import gc
import importlib.util
import os
import signal
import sys
from types import SimpleNamespace

# Before NumPy is imported: on small arrays a second thread only spins, and the other worker needs its core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# At exit MLX clears up after the thread that imported it. If that were a rank's, this one would crash.
import mlx.core  # noqa: F401
import pytest
from ipywidgets import Widget

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.client.rpc import connection
from exo_jupyter.conformance import checkpoints
from exo_jupyter.engines.torchless import import_transformers

pytest_plugins = ["tests.support.in_process", "tests.support.seeds"]

if importlib.util.find_spec("torch"):  # this process may run the torch engine, and its reference
    import_transformers(with_torch=True)

sys.modules["rfc3987_syntax"] = None  # slow to import: see support/jupyter.py

# Run from a JupyterLab terminal, the tests would otherwise use that server's Manager, and unload its models.
os.environ.pop("EXO_JUPYTER_SOCKET", None)
os.environ.pop("EXO_JUPYTER_KEY_FILE", None)  # or they would rotate its key
# A shell starts a background job with interrupts ignored, and the tests' own would then be too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide the imports and the tests from the garbage collector, or each `gc.collect()` takes seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _no_saved_hosts(tmp_path_factory):
    """The hosts that the user has saved must never be contacted."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random 4-layer Llama named "tiny". With ignore_eos it generates for as long as a test likes."""
    return checkpoints.write_random(tmp_path_factory.mktemp("models") / "tiny", context=200_000)


@pytest.fixture(scope="module", autouse=True)
def _a_client_of_its_own():
    """Each file starts as it would alone, with a new Manager and no widgets.

    Timing decides which files share a worker, so whatever one left to the next would fail only at times.
    """
    at_exit = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "atexit", SimpleNamespace(register=at_exit.append))
        patch.setattr(connection, "_shared", None)
        patch.setattr(loading, "_recent", [])
        yield
        Widget.close_all()
        left = exo.models() if connection._shared else []
        for close in at_exit:
            close()
    assert left == []
