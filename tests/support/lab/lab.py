"""The lab as a whole: which machines there are, and how the desk reaches each."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from tests.support.lab import disks
from tests.support.lab.machine import Machine
from tests.support.lab.manager import manager_on
from tests.support.lab.namespaces import SYSTEM_PATH, Namespaces, tool
from tests.support.lab.sshd import Sshd, make_key
from tests.support.lab.switch import Switch

UCX_OVER_TCP = {"UCX_TLS": "tcp,self"}  # the machines share a kernel, so UCX would try shared memory
# A sitecustomize.py. Measuring an engine's speed takes seconds, for each host and number of threads.
MADE_UP_SPEED = (
    "import os, sys\nif 'exo_jupyter.engines.speed' in sys.orig_argv: os.write(1, b'1e9'); os._exit(0)"
)

_TOOLS = ("sshd", "ssh", "ssh-keygen", "ip", "tc", "nft", "unshare", "nsenter", "mount")
_OF_THE_PROCESSOR = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "NUMBA_CPU_")  # which the machines share
_OF_THE_REAL_MACHINE = ("XDG_", "SSH_", "HF_HOME", "EXO_JUPYTER_SOCKET")


def missing_requirement():
    """Why there can be no lab here, or None."""
    if sys.platform != "linux":
        return "the lab is made of Linux namespaces"
    if os.geteuid():
        return "the lab needs root"
    if sys.prefix == sys.base_prefix:
        return "the lab needs a virtual environment to share among its machines"
    if missing := [name for name in _TOOLS if not tool(name)]:
        return f"the lab needs {', '.join(missing)}: install openssh-server, iproute2 and nftables"
    return None


class Lab:
    """The desk, which runs Jupyter, and three workers on a network that leads nowhere else.

    Every worker differs in something: `studio` has another user, `lab` is an alias in the desk's ssh config
    with another port and has its Python off the PATH, and `attic` is plain. The temporary folder and those
    in `private` can be seen from the desk alone. The machines in `unmeasured` invent their engines' speed.
    """

    def __init__(self, private=(), unmeasured=()):
        self._unmeasured = unmeasured
        self._private = private
        self.machines = []

    def __enter__(self):
        if reason := missing_requirement():
            raise RuntimeError(reason)
        with contextlib.ExitStack() as self._cleanup:
            # Not under /tmp, which may be in memory, and which each worker replaces.
            self._root = Path(tempfile.mkdtemp(prefix="exo-lab-", dir="/var/tmp"))
            self._switch = Switch(self._root)
            self._cleanup.callback(self._switch.namespaces.close)
            self._switch.start()
            self.desk = self._add_desk()
            self.studio = self._add_worker("studio", "venvs/exo", user="me")
            self.lab = self._add_worker("lab", "miniforge/envs/ml", port=2222, on_path=False, alias=True)
            self.attic = self._add_worker("attic", "opt/python")
            self.workers = [self.studio, self.lab, self.attic]
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def add_bare_machine(self, name):
        """A machine with sshd and python3, and nothing of this project. It is not one of `workers`."""
        return self._add_worker(name, None)

    def manager(self, environment=None):
        """A context in which this process's client talks to a Manager on the desk."""
        return manager_on(self.desk, environment)

    def partition(self, a, b=None):
        """Silently drop what passes between `a` and `b`, or between `a` and all the others."""
        self._switch.cut(a.name, b and b.name)

    def captured(self):
        """A context with a bytearray, which at its end is filled with every frame between the machines."""
        return self._switch.captured()

    def heal(self):
        self._switch.heal()

    def repair(self):
        """Undo every partition, power cut and throttle."""
        self.heal()
        for machine in self.machines:
            machine.power_on()
            if machine.throttled:
                machine.throttle(None)

    def _add_desk(self):
        folder = self._root / "desk"
        disks.furnish(folder, "root")
        self._desk_key = make_key(folder / "home/.ssh/id_ed25519")
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_OF_THE_REAL_MACHINE) and not name.lower().endswith("_proxy")
        }
        environment["PATH"] = f"{Path(sys.executable).parent}:{SYSTEM_PATH}"
        environment |= self._speed_settings(folder)
        mounts = disks.desk_mounts(folder)
        return self._start(folder, "root", "localhost", sys.executable, environment, mounts, None)

    def _add_worker(self, name, venv, user="root", port=22, on_path=True, alias=False):
        folder = self._root / name
        disks.furnish(folder, user)
        (folder / "home/.ssh/authorized_keys").write_text(self._desk_key)
        python = folder / venv / "bin/python" if venv else _link_base_python(folder / "bin")
        environment = {key: value for key, value in os.environ.items() if key.startswith(_OF_THE_PROCESSOR)}
        environment["PATH"] = f"{python.parent}:{SYSTEM_PATH}" if on_path else SYSTEM_PATH
        environment |= self._speed_settings(folder)
        mounts = disks.worker_mounts(folder, venv and folder / venv, self._private)
        address = name if user == "root" else f"{user}@{name}"
        sshd = Sshd(folder, port, environment)
        machine = self._start(folder, user, address, python, environment, mounts, sshd)
        self._introduce(machine, port, alias)
        return machine

    def _speed_settings(self, folder):
        if folder.name not in self._unmeasured:
            return {}
        (folder / "site").mkdir()
        (folder / "site/sitecustomize.py").write_text(MADE_UP_SPEED)
        return {"PYTHONPATH": str(folder / "site")}

    def _start(self, folder, user, address, python, environment, mounts, sshd):
        name, home, ip = folder.name, folder / "home", f"10.77.0.{len(self.machines) + 1}"
        namespaces = Namespaces(name, mounts, inside=self._switch.namespaces)
        if sshd:
            self._cleanup.callback(sshd.reap)
        self._cleanup.callback(namespaces.close)
        self._switch.attach(name, namespaces, ip)
        environment = environment | {"HOME": str(home), "USER": user, "LOGNAME": user}
        machine = Machine(name, address, ip, str(python), home, environment, namespaces, self._switch, sshd)
        machine.power_on()
        self.machines.append(machine)
        return machine

    def _introduce(self, machine, port, alias):
        """Only the desk knows the workers' names and keys, so they cannot reach one another by ssh."""
        ssh = self.desk.home / ".ssh"
        if alias:
            _append(ssh / "config", f"Host {machine.name}\n  HostName {machine.ip}\n  Port {port}\n")
        else:
            _append(self._root / "desk/etc/hosts", f"{machine.ip} {machine.name}\n")
        names = [name if port == 22 else f"[{name}]:{port}" for name in (machine.name, machine.ip)]
        _append(ssh / "known_hosts", f"{','.join(names)} {machine.sshd.public_key}")


def _link_base_python(folder):
    folder.mkdir()
    (folder / "python3").symlink_to(Path(sys.executable).resolve())
    return folder / "python3"


def _append(file, text):
    with file.open("a") as opened:
        opened.write(text)
    file.chmod(0o600)  # ssh refuses a config that others may write
