"""One machine of the lab: running things on it, watching them, and breaking it."""

import contextlib
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.lab.disks import KERNEL_CACHE, MODEL_CACHE
from tests.support.lab.namespaces import Namespaces, tool
from tests.support.lab.sshd import Sshd
from tests.support.lab.switch import Switch
from tests.support.processes import alive


@dataclass(eq=False)
class Machine:
    name: str
    address: str  # what a user at the desk types
    ip: str
    python: str = field(repr=False)
    home: Path = field(repr=False)  # the same path on the machine and in the test process
    environment: dict = field(repr=False)
    namespaces: Namespaces = field(repr=False)
    switch: Switch = field(repr=False)
    sshd: Sshd | None = field(repr=False)
    fixtures: set = field(default_factory=set, repr=False)  # the ids of processes that are the lab's own
    powered: bool = False
    throttled: bool = False

    def popen(self, *argv, environment=None, cwd=None, **options):
        """Start a process here, at home. `environment` adds variables; `options` are Popen's."""
        return subprocess.Popen(**self._invocation(argv, environment, cwd, options))

    def run(self, *argv, environment=None, cwd=None, check=True, **options):
        """Run a process here to its end, with its output captured as text."""
        options = {"capture_output": True, "text": True, "timeout": 120} | options
        done = subprocess.run(**self._invocation(argv, environment, cwd, options))
        assert not (check and done.returncode), f"{argv} on {self.name}: {done.returncode}\n{done.stderr}"
        return done

    def _invocation(self, argv, environment, cwd, options):
        command = self.namespaces.command(tool("env"), f"--chdir={cwd or self.home}", *argv)
        silence = {} if "input" in options else {"stdin": subprocess.DEVNULL}
        return {"args": command, "env": self.environment | (environment or {})} | silence | options

    def path(self, path):
        """Where the test process finds what this machine has at `path`, such as its /tmp or /dev/shm."""
        return Path(f"/proc/{self.namespaces.pid}/root{self.home / path}")

    def processes(self):
        """All that runs here, less the listening sshd and the process of `Lab.manager`."""
        listener = {self.sshd.process.pid} if self.sshd and self.sshd.process else set()
        return alive(sorted(self.namespaces.members() - self.fixtures - listener))

    def entered(self):
        """While in this context, the sockets and threads that this thread makes are on this network."""
        return self.namespaces.entered()

    def power_off(self):
        """The link goes first, so that no other machine hears a connection close."""
        self.switch.unplug(self.name)
        self.namespaces.kill_members()
        self.powered = False
        if self.sshd:
            self.sshd.reap()
            self.namespaces.configure("sh", "-c", "umount --lazy /dev/shm && mount -t tmpfs tmpfs /dev/shm")

    def power_on(self):
        if not self.powered:
            self.switch.plug(self.name, self.namespaces)
            if self.sshd:
                self.sshd.start(self.namespaces)
            self.powered = True

    def throttle(self, bits_per_second):
        """Limit the link in each direction; None lifts the limit."""
        self.switch.throttle(self.name, self.namespaces, bits_per_second)
        self.throttled = bool(bits_per_second)

    @contextlib.contextmanager
    def limit_disk(self, size):
        """An empty model cache with room for `size` bytes. Yields where the test process finds it."""
        self.namespaces.configure("mount", "-t", "tmpfs", f"-osize={size}", "tmpfs", self.home / MODEL_CACHE)
        try:
            yield self.path(MODEL_CACHE)
        finally:
            self.namespaces.configure("umount", "--lazy", self.home / MODEL_CACHE)

    @contextlib.contextmanager
    def login_shell(self, shell):
        passwd = self.path("/etc/passwd")
        usual = passwd.read_text()
        passwd.write_text(usual.replace("/bin/bash", str(shell)))
        try:
            yield
        finally:
            passwd.write_text(usual)

    def clear_caches(self):
        """Empty ~/.cache. The real caches that are mounted in it cannot be seen from here, and stay whole."""
        mounted = [self.home / MODEL_CACHE, self.home / KERNEL_CACHE]
        kept = {self.home / ".cache", *mounted, (self.home / KERNEL_CACHE).parent}
        for entry in {entry for folder in kept for entry in folder.iterdir()} - kept:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
