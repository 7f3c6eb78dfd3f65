"""A real Slurm on the lab's machines: the controller on the desk, and a node on each of them."""

import contextlib
import re
import secrets
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.lab.disks import KERNEL_CACHE
from tests.support.lab.namespaces import tool
from tests.support.processes import descendants, eventually

_TOOLS = ("slurmctld", "slurmd", "munged", "salloc", "sbatch", "scancel", "scontrol", "squeue", "srun")
_CONFIG = "/run/slurm/slurm.conf"  # every machine has a /run of its own

# Nothing here uses control groups, which the lab's machines share with the real one.
_SETTINGS = """
ClusterName=lab
SlurmctldHost=desk(10.77.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu
MpiDefault=none
NodeName=DEFAULT CPUs=4 RealMemory=4000 Gres=gpu:fake:2
"""


def missing_programs():
    if missing := [name for name in _TOOLS if not tool(name)]:
        return f"these tests need {', '.join(missing)}: install slurmctld, slurmd, slurm-client and munge"
    return None


class Slurm:
    """node1 is the desk. It, node2 and node3 share the desk's Python path, as on a cluster; node4 does not.

    Attributes:
        nodes: The machines, by Slurm's names, which are not their host names and do not resolve.
        environment: What Slurm's commands need on the desk.
    """

    def __init__(self, lab):
        self._lab = lab
        self.nodes = {"node1": lab.desk, "node2": lab.lab, "node3": lab.attic, "node4": lab.studio}
        self.environment = {"SLURM_CONF": _CONFIG}

    def __enter__(self):
        lines = [f"NodeName={name} NodeHostname={m.name} NodeAddr={m.ip}" for name, m in self.nodes.items()]
        files = {
            "slurm.conf": "\n".join([_SETTINGS, *lines, "PartitionName=all Nodes=ALL Default=YES\n"]),
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # version 2 would ask systemd for a scope
            "gres.conf": "".join(f"Name=gpu Type=fake File=/dev/{name}\n" for name in ("null", "zero")),
            "munge.key": secrets.token_hex(32),
        }
        with contextlib.ExitStack() as self._cleanup:
            for machine in self.nodes.values():
                self._prepare(machine, files)
            for machine in self.nodes.values():
                eventually(machine.path("/run/munge/munge.socket.2").exists)
            controller = self._start(self._lab.desk, "slurmctld", "-D", "-c")
            eventually(lambda: "is UP" in self.run("scontrol", "ping", check=False))
            self._lab.desk.fixtures.update(each.pid for each in descendants(controller.pid))
            for name, machine in self.nodes.items():
                self._start_node(name, machine)
            eventually(lambda: self.run("scontrol", "show", "nodes").count("State=IDLE ") == len(self.nodes))
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def run(self, *argv, **options):
        """The output of a command on the desk."""
        return self._lab.desk.run(*argv, environment=self.environment, **options).stdout

    @contextlib.contextmanager
    def allocation(self, *options):
        """Yields the job's id."""
        salloc = self._lab.desk.run("salloc", "--no-shell", *options, environment=self.environment)
        job = int(re.search(r"Granted job allocation (\d+)", salloc.stderr)[1])
        try:
            yield job
        finally:
            self.run("scancel", job, check=False)

    def steps(self):
        return self.run("squeue", "--steps", "--noheader", "--format=%N").split()

    def _prepare(self, machine, files):
        for folder in ("slurm/state", "slurm/spool", "munge"):
            machine.path(f"/run/{folder}").mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            machine.path(f"/run/slurm/{name}").write_text(text)
            machine.path(f"/run/slurm/{name}").chmod(0o600)
        passwd = machine.path("/etc/passwd")
        if not (users := passwd.read_text()).startswith("root:"):  # Slurm wants one name for its user
            self._cleanup.callback(passwd.write_text, users)
            passwd.write_text(re.sub(r"^\w+", "root", users))
        paths = ("--key-file=/run/slurm/munge.key", "--seed-file=/run/munge/seed")
        self._start(machine, "munged", "--foreground", "--force", *paths)

    def _start_node(self, name, machine):
        slurmd = ("slurmd", "-D", "-c", "-N", name)
        if name in ("node2", "node3"):
            mount = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
            venvs = Path(machine.python).parents[1], sys.prefix
            slurmd = ("unshare", "--mount", "sh", "-c", mount, "sh", *venvs, *slurmd)
            # A step has the desk's HOME, where this machine would find no kernels and compile them again.
            kernels = self._lab.desk.home / KERNEL_CACHE
            machine.run("mkdir", "-p", kernels.parent)
            machine.run("ln", "-sfT", machine.home / KERNEL_CACHE, kernels)
        self._start(machine, *slurmd)

    def _start(self, machine, *argv):
        with machine.path("/run/slurm/log").open("a") as log:
            process = machine.popen(
                *argv,
                environment=self.environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        machine.fixtures.add(process.pid)
        self._cleanup.callback(_stop, machine, process)
        return process


def _stop(machine, process):
    children = descendants(process.pid)
    process.kill()
    process.wait()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    machine.fixtures -= {process.pid, *(child.pid for child in children)}
    machine.path("/run/munge/munge.socket.2").unlink(missing_ok=True)
