"""Asks Slurm about a job's nodes, starts a step on one, and says what a failure means."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from exo_jupyter.agent.programs import python_module
from exo_jupyter.cluster.hosts.errors import HostError, SlurmError, update_advice
from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.messages.agent import CANNOT_CONNECT
from exo_jupyter.protocol.timeouts import SCALE_VARIABLE

START_SECONDS = 60  # for a step, and for its Python on a busy shared file system
STOP_SECONDS = 3  # for a step to end by itself: if srun is killed first, Slurm keeps trying to report to it

_QUERY_SECONDS = 30
_FAILED = "exo-jupyter tunnel failed: "
# srun sends its environment to the node in clear, so it gets only variables that are known to hold no secret.
# That also drops the SLURM_* and SRUN_* of the step that Jupyter runs in, which srun would take as options.
_PASSED_ON = re.compile(
    r"SLURM_CONF(_SERVER)?|PATH|HOME|USER|LOGNAME|LANG|LC_\w+|LD_LIBRARY_PATH|XDG_CACHE_HOME"
    r"|PYTHON(PATH|HOME|USERBASE|NOUSERSITE)|HF_HOME|HF_HUB_CACHE|HF_MODULES_CACHE|CUDA_HOME|CUDA_PATH"
    rf"|(MLX|NUMBA|OPENBLAS|OMPI_MCA|UCX)_\w+|{SCALE_VARIABLE}"
)
_STATE = re.compile(r"^\s+JobState=(\w+)", re.MULTILINE)
_RESOURCES = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S* Mem=(\d+)(.*)", re.MULTILINE)
_GPUS = re.compile(r"[=,]gpu(?::[\w.+-]+)?:(\d+)\(")
_NEW_JOB = "Start Jupyter in a new allocation, or set SLURM_JOB_ID to a running job of yours."


@dataclass(frozen=True)
class NodeResources:
    """What a job holds on one node."""

    memory: int  # bytes; 0 where Slurm does not allot memory
    gpus: int


def read_job(job: int) -> dict[str, NodeResources]:
    """Its nodes, in Slurm's order. Raises SlurmError unless it is running."""
    shown = _scontrol("--details", "show", "job", str(job))
    # The id of an array's last task also stands for the whole array.
    records = re.split(r"^(?=JobId=)", shown, flags=re.MULTILINE)
    record = next((each for each in records if each.startswith(f"JobId={job} ")), "")
    if not (state := _STATE.search(record)):
        raise SlurmError(f"Slurm has no job {job}, so that allocation has probably ended", _NEW_JOB)
    if state[1] in ("PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING"):
        raise SlurmError(f"Slurm job {job} is not running ({state[1]})", "Wait until `squeue` shows it as R.")
    if state[1] != "RUNNING":
        raise SlurmError(f"Slurm job {job} has ended ({state[1]})", _NEW_JOB)
    resources = {
        node: NodeResources(int(mebibytes) * 2**20, sum(map(int, _GPUS.findall(rest))))
        for nodes, mebibytes, rest in _RESOURCES.findall(record)
        for node in _expanded(nodes)
    }
    if not resources:
        fix = f"Check that `scontrol --details show job {job}` lists them."
        raise SlurmError(f"Slurm does not say which nodes job {job} has", fix)
    return resources


def read_node(job: int, node: str) -> NodeResources:
    if not (held := read_job(job).get(node)):
        fix = f"`scontrol show job {job}` lists its nodes, and hosts='slurm' takes them all."
        raise SlurmError(f"it is not a node of Slurm job {job}", fix)
    return held


def start_step(job: int, node: str, task: Sequence[str]) -> "subprocess.Popen[bytes]":
    """One task with all that the job holds on `node`, shared with Jupyter's step and with other models'."""
    gpus = read_node(job, node).gpus
    command = [
        *("srun", f"--jobid={job}", f"--nodelist={node}", "--nodes=1", "--ntasks=1"),
        "--job-name=exo-jupyter",
        *("--overlap", "--whole", "--mem=0", "--cpu-bind=none"),
        # By default a step asks for the whole job's --gpus, or gets one task's. --gres fails in both cases.
        *([f"--gpus={gpus}"] if gpus else []),
        *("--mpi=none", "--export=ALL", "--chdir=/", "--", *task),
    ]
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_environment())
    except OSError as error:
        raise _cannot_run("srun", error) from None


def agent_command(host: Host) -> list[str]:
    return python_module("exo_jupyter.cluster.hosts.tunnel", str(host.slurm_job), host.address, _python(host))


def node_advice(node: str) -> str:
    return f"Check its state with `scontrol show node {node}`."


def as_line(error: SlurmError) -> str:
    """For `explain` to find."""
    return f"{_FAILED}{error.problem}\t{error.fix}"


def explain(host: Host, said: str) -> HostError:
    """From what the tunnel, srun and the step wrote to stderr."""
    address = host.address
    if found := re.search(rf"{_FAILED}(.*)\t(.*)", said):
        return HostError(address, found[1], found[2], "Slurm")
    if found := re.search(rf"{CANNOT_CONNECT} \S+", said):
        fix = "Start Jupyter on a node of the job, or let the nodes through this machine's firewall."
        return HostError(address, found[0], fix, "Slurm")
    if "execve()" in said:
        return HostError(address, f"it cannot run {_python(host)}", update_advice(host), "Python")
    if found := re.search(r"(ModuleNotFoundError|ImportError|No module named).*", said):
        problem = f"{_python(host)} there lacks exo-jupyter or a part of it ({found[0][:300].rstrip(')')})"
        return HostError(address, problem, update_advice(host), "Python")
    if re.search(r"oom.kill|Out Of Memory|exceeded memory limit", said):
        fix = "Ask Slurm for more with --mem, or give a smaller context."
        return HostError(address, f"Slurm job {host.slurm_job} ran out of memory there", fix, "Slurm")
    errors = re.findall(r"^(?:srun|slurmstepd)\S*: (?:error|fatal): (.*)", said, re.MULTILINE)
    problem = errors[0].strip("*. ")[:300] if errors else "its step ended"
    trial = f"srun --jobid={host.slurm_job} --overlap -N1 -n1 -w {address} hostname"
    return HostError(address, problem, f"Try again. If it recurs, check that `{trial}` works.", "Slurm")


def _python(host: Host) -> str:
    """Absolute, since a cluster's nodes share the home directory, and the step does not start in it."""
    python = host.python or sys.executable
    return os.path.join(os.path.expanduser("~"), python.removeprefix("~/")) if "/" in python else python


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}


def _expanded(nodes: str) -> list[str]:
    return _scontrol("show", "hostnames", nodes).split() if re.search(r"[\[,]", nodes) else [nodes]


def _scontrol(*arguments: str) -> str:
    fix = "Check that `scontrol ping` finds its controller."
    try:
        done = subprocess.run(
            ["scontrol", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=_environment(),
            timeout=_QUERY_SECONDS,
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"Slurm did not answer within {_QUERY_SECONDS} s", fix) from None
    except OSError as error:
        raise _cannot_run("scontrol", error) from None
    if done.returncode and "Invalid job id" not in done.stderr:
        reason = done.stderr.strip().rpartition("\n")[2][:300]
        raise SlurmError(f"Slurm cannot be asked about the job ({reason})", fix)
    return done.stdout


def _cannot_run(program: str, error: OSError) -> SlurmError:
    return SlurmError(
        f"Slurm's {program} cannot be run on this machine ({error.strerror})",
        "Start Jupyter with Slurm's commands on its PATH.",
    )
