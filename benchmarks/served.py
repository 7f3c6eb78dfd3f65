"""An `exo-jupyter serve` for a benchmark, with a key of its own and no saved hosts."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Served:
    url: str
    environment: dict[str, str]  # in which a script finds it

    def run(self, code: str) -> str:
        """What a script prints, in which `exo` is connected to the server."""
        script = [sys.executable, "-c", f"import exo_jupyter as exo; exo.connect()\n{code}"]
        return subprocess.check_output(script, env=self.environment, text=True).strip()


@contextlib.contextmanager
def served() -> Iterator[Served]:
    command = [sys.executable, "-m", "exo_jupyter.commands.cli", "serve", "--port", "0"]
    with tempfile.TemporaryDirectory() as config:
        # As for an installed package, the first run leaves its modules compiled.
        environment = os.environ | {"XDG_CONFIG_HOME": config, "PYTHONDONTWRITEBYTECODE": ""}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield Served(re.search(r"http://\S+/", server.stdout.readline())[0], environment)
            finally:
                server.terminate()
