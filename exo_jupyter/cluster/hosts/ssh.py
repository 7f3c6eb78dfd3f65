"""Runs a command on a host with the user's own ssh, and says what a failure means."""

import math
import os
import platform
import re
import shlex
import sys
from collections.abc import Sequence

from exo_jupyter.cluster.hosts.errors import HostError, Part, local_network_fix
from exo_jupyter.protocol.hosts import LOCALHOST, Host
from exo_jupyter.protocol.timeouts import SCALE_VARIABLE, timeouts

PRIVATE_ENVIRONMENT = ".local/share/exo-jupyter/env"  # under the remote home; made by `%exo hosts setup`
_NOT_INSTALLED = "exo-jupyter is not installed"

# ssh takes the first value of each option, so a host's own ssh_options win over these.
_OPTIONS = {
    "BatchMode": "yes",  # nobody could answer a prompt
    "ServerAliveCountMax": 3,  # so a silent host is given up after four of ServerAliveInterval
    "ControlMaster": "no",  # a shared connection would outlive the model; one that exists is still used
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
}
# One line, and no backslash or "!": the login shell, which may be fish or csh, must pass it on unchanged.
_START_AGENT = (
    # A Python that setup built on stands for the environment that it made.
    f'own="$HOME/{PRIVATE_ENVIRONMENT}"; '
    'grep -qsxF -e "$1" "$own/stands-for" && set -- "$own/bin/python" "$@"; '
    'for python; do case "$python" in "~/"*) python="$HOME/${python#??}";; esac; '
    '"$python" -P -c "import exo_jupyter" 2>/dev/null && exec "$python" -P -m exo_jupyter.agent --remote; '
    f'done; echo "{_NOT_INSTALLED}" >&2; exit 127'
)
_INCOMPLETE = "ModuleNotFoundError|ImportError|No module named"
_FIXES = {
    "Could not resolve hostname": "Check the spelling, or give its address or an alias from ~/.ssh/config.",
    "IDENTIFICATION HAS CHANGED": (
        "Its host key has changed. If you know why, remove the old one with `ssh-keygen -R`."
    ),
    "Host key verification failed": "Run `{ssh}` once in a terminal, and accept its host key.",
    "Permission denied|Too many authentication": (
        "Log-in must work without a password: run `ssh-copy-id {address}`, or add your key with `ssh-add`. "
        "If your user name there is another, write it as name@host."
    ),
    "Connection refused": (
        "Start its ssh server (on a Mac: Settings, Sharing, Remote Login), or give the right port."
    ),
    "timed out|No route to host|unreachable|not responding|Host is down": (
        "Check that it is on, awake and on the same network."
    ),
    "Bad configuration|unknown option|command-line": "Mend its ssh_options, or ~/.ssh/config.",
    _INCOMPLETE: "Its installation is incomplete. Run `%exo hosts setup {address}`.",
}


def ssh_command(host: Host, script: str, arguments: Sequence[str] = ()) -> list[str]:
    """Runs `script` in sh on `host`. The host's name and `arguments` stay data on both sides."""
    waits = {"ConnectTimeout": timeouts().connect, "ServerAliveInterval": timeouts().connection / 4}
    settings = _OPTIONS | {name: math.ceil(seconds) for name, seconds in waits.items()}
    if scale := os.environ.get(SCALE_VARIABLE):
        script = f"export {SCALE_VARIABLE}={float(scale)}; {script}"
    options = [word for name, value in settings.items() for word in ("-o", f"{name}={value}")]
    remote = "exec " + shlex.join(["sh", "-c", script, "sh", *arguments])
    return ["ssh", *host.ssh_options, "-T", "-x", *options, "--", host.address, remote]


def agent_command(host: Host) -> list[str]:
    pythons = (
        [host.python] if host.python else [f"~/{PRIVATE_ENVIRONMENT}/bin/python", sys.executable, "python3"]
    )
    return ssh_command(host, _START_AGENT, pythons)


def explain(host: Host, said: str) -> HostError:
    """From what ssh and the remote shell wrote to stderr."""
    if _NOT_INSTALLED in said:
        where = f"for {host.python}" if host.python else "in any Python that was tried"
        fix = (
            f"Run `%exo hosts setup {host.address}`, or name the Python that has it with python= (--python)."
        )
        return HostError(host.address, f"{_NOT_INSTALLED} there {where}", fix, "Python")
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    ssh = shlex.join(["ssh", *host.ssh_options, host.address])
    for pattern, fix in _FIXES.items():
        if found := next((line for line in lines if re.search(pattern, line)), None):
            problem = found.removeprefix("ssh: ").strip("@ .")[:300]
            part: Part = "Python" if pattern == _INCOMPLETE else "ssh"
            remedy = fix.format(ssh=ssh, address=host.address)
            remedy += local_network_fix(problem, [LOCALHOST] if platform.system() == "Darwin" else [])
            return HostError(host.address, problem, remedy, part)
    last = lines[-1].rstrip(".")[:300] if lines else "the connection closed"
    return HostError(host.address, last, f"Check that `{ssh}` works in a terminal.")
