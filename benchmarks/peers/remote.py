"""An object that lives in a process of the peers' environment, whose packages cannot be mixed with ours."""

import os
import pickle
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

from benchmarks.peers.folders import ENVIRONMENT

PYTHON = ENVIRONMENT / "bin" / "python"

_ROOT = Path(__file__).parents[2]
# CI=true turns off the telemetry of OpenVINO and NNCF, should its package be installed after all.
_VARIABLES = {"CI": "true", "HF_HUB_OFFLINE": "1", "PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}


class Remote:
    """Calls `name` of this package, such as "openvino:OpenVINO". The result's methods become this one's."""

    def __init__(self, name: str, *arguments: object) -> None:
        self._name, self._log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [PYTHON, "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=_ROOT,
            env=os.environ | _VARIABLES,
        )
        self._call(f"{__package__}.{name}", *arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def close(self) -> None:
        with self._process, self._log:
            self._process.kill()

    def _call(self, name: str, *arguments: object) -> Any:
        pickle.dump((name, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            status = self._process.wait()
            self._log.seek(0)
            raise RuntimeError(
                f"{self._name} ended with status {status}:\n{self._log.read()[-4000:]}"
            ) from None
