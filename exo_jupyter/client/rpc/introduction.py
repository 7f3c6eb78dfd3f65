"""Tells the Manager who this process is, so that the sidebar can say whose a request or a cache is."""

import os
import re
import sys

from exo_jupyter.protocol.messages.client import Introduce

_CONNECTION_FILE = re.compile(r"kernel-([\w-]+)\.json$")  # as Jupyter names it on a kernel's command line


def introduction() -> Introduce:
    kernel = next((found[1] for each in sys.argv if (found := _CONNECTION_FILE.search(each))), "")
    script = sys.argv[0] if sys.argv and not sys.argv[0].startswith("-") else ""
    # What a notebook starts inherits the variable, and is that notebook's work too.
    path = os.environ.get("JPY_SESSION_NAME") or (f"Kernel {kernel[:8]}" if kernel else script or "Python")
    return Introduce(os.path.basename(path).encode(errors="replace").decode(), kernel)
