"""Launchers start the processes of a job's ranks: directly, or through mpirun for `mpi` and `ucx`."""

import asyncio
import os
import re
import shlex
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from exo_jupyter.agent.programs import confined, mpi_program, prepare_ranks, python_module
from exo_jupyter.agent.scratch import private_directory
from exo_jupyter.cluster.hosts.agent_pool import AgentPool, Wiring
from exo_jupyter.cluster.hosts.errors import HostError
from exo_jupyter.cluster.model_log import ModelLog
from exo_jupyter.cluster.process_tree import ProcessTree, describe_exit
from exo_jupyter.cluster.ranks.watchdog import Verdict
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.messages.agent import Exited, RunJob
from exo_jupyter.protocol.plans import PlannedRankInfo
from exo_jupyter.protocol.timeouts import EXIT_SECONDS
from exo_jupyter.protocol.transports import TransportName, TransportPlan

MPIRUN_VARIABLE = "EXO_JUPYTER_MPIRUN"

_MARK = "exo-daemon-request"
# What comes before the first option is shell code, which would start the daemon at this machine's path.
# How many words it has depends on the user's login shell.
_STUB = (
    'host=$1; for word; do case "$word" in --*) break;; esac; shift; done; '
    f'printf "%s\\n" "{_MARK} $host $*"; exec sleep 2147483647\n'
)
_NODE = re.compile(r"exo-node-(\d+)")
_SIGNAL = re.compile(r"process rank (\d+) with PID.*?exited on\s+signal (\d+)", re.DOTALL)
_STATUS = re.compile(r"Process name: \[\S+,(\d+)\]\s+Exit code:\s+(\d+)")
_ABORT = "due to process rank"


class Launcher(ABC):
    """Starts the processes of one job's ranks, tells why they ended, and stops them. It must be stopped.

    Attributes:
        name: What is blamed when no rank is.
        scratch: A private folder, which the first local process takes over and removes as it ends.
    """

    name = "The launcher"

    def __init__(
        self,
        ranks: Sequence[PlannedRankInfo],
        transport: TransportPlan,
        pool: AgentPool,
        wiring: Wiring | None,
        log: ModelLog,
    ) -> None:
        self._ranks = ranks
        self._transport = transport
        self._wiring = wiring
        self._began = time.time()
        self._hosts = [rank.host for rank in ranks]
        self._pool = pool
        self._log = log
        self.scratch = private_directory()
        self._local: list[ProcessTree] = []
        self._waits: list[asyncio.Task[None]] = []  # each ends with the process that it waits for
        self._ends: list[Verdict] = []  # in the order in which they came

    @abstractmethod
    def start(self, rendezvous: bytes) -> None:
        """Begin to start every rank, each of which is given `rendezvous` to reach the Manager."""

    @abstractmethod
    async def postmortem(self, first_lost: int | None) -> Verdict:
        """Find the one death that brought on the others. `first_lost`'s connection was the first to close."""

    async def end_within(self, seconds: float) -> bool:
        """Whether any part has ended by then."""
        return bool((await asyncio.wait(self._waits, timeout=seconds, return_when="FIRST_COMPLETED"))[0])

    async def stop(self, *, gently: bool) -> None:
        """Ends the local ones. A remote host ends its own when the pool is closed."""
        if gently:
            await asyncio.gather(*(process.exits_within(EXIT_SECONDS) for process in self._local))
        await asyncio.gather(*(process.stop(gently=gently) for process in self._local))
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _wait_for(self, ending: Coroutine[Any, Any, Verdict]) -> None:
        async def note() -> None:
            self._ends.append(await ending)

        self._waits.append(asyncio.create_task(note()))

    async def _run_locally(self, process: ProcessTree, rank: int | None) -> Verdict:
        return exit_verdict(rank, await process.exits_within(None))

    async def _run_remotely(
        self, host: str, rendezvous: bytes, daemon_arguments: tuple[str, ...] | None = None
    ) -> Verdict:
        ranks = self._ranks_on(host)
        first, link = ranks[0], self._pool.members[host].link
        request = RunJob(
            ranks=ranks,
            rendezvous=rendezvous,
            threads=self._ranks[first].threads,
            daemon_arguments=daemon_arguments,
        )
        link.on_line = partial(self._log.add_tagged, rank=first)
        try:
            ended = await link.ask(request, Exited, None)
        except HostError as error:
            return Verdict(first, f"was lost with its host: {error.problem}", "host lost")
        except LoadError as error:
            return Verdict(first, f"cannot start. {str(error).rstrip('.')}", "host lost")
        if ended.code is None:
            what = "was ended by its host, which had lost contact with this machine"
            return Verdict(first, what, "host lost")
        verdict = exit_verdict(ended.rank, ended.code)
        if daemon_arguments is None:
            return verdict
        return Verdict(first, f"lost Open MPI's daemon, which {describe_exit(ended.code)}", verdict.kind)

    def _ranks_on(self, host: str) -> tuple[int, ...]:
        return tuple(rank for rank, each in enumerate(self._hosts) if each == host)


class DirectLauncher(Launcher):
    """Starts each rank as a process of its own: here itself, and elsewhere through the host's agent."""

    def start(self, rendezvous: bytes) -> None:
        for host in dict.fromkeys(self._hosts):
            if host == LOCALHOST:
                for rank in self._ranks_on(host):
                    self._start_here(rank, rendezvous, private_directory() if self._local else self.scratch)
            else:
                self._wait_for(self._run_remotely(host, rendezvous))

    async def postmortem(self, first_lost: int | None) -> Verdict:
        """Blame the first process to end, since the others outlive a rank. An agent reports only once."""
        if not self._ends and not await self.end_within(EXIT_SECONDS):
            return exit_verdict(first_lost, None)
        return self._ends[0]

    def _start_here(self, rank: int, rendezvous: bytes, scratch: Path) -> None:
        process = ProcessTree(partial(self._log.add_output, rank=rank), scratch)
        self._local.append(process)
        environment = prepare_ranks(scratch, rendezvous, self._ranks[rank].threads, rank)
        process.start(python_module("exo_jupyter.rank"), environment)
        self._wait_for(self._run_locally(process, rank))


class MpiLauncher(Launcher):
    """Starts the ranks through mpirun here. On each other host, the agent starts Open MPI's daemon.

    mpirun never runs ssh itself, but a stub that prints the arguments meant for each daemon. So every host
    has its own Python path, user and ssh settings, and mpirun never sees a name that a user typed.
    """

    name = "mpirun"

    def start(self, rendezvous: bytes) -> None:
        scratch = self.scratch
        mpirun = ProcessTree(lambda line: self._read(line, rendezvous), scratch)
        self._local.append(mpirun)
        pythons = {host: self._pool.members[host].report.python for host in self._hosts}
        command = mpirun_command(self._hosts, pythons, self._wiring, scratch, self._transport.name)
        threads = next((rank.threads for rank in self._ranks if rank.host == LOCALHOST), 1)
        environment = prepare_ranks(scratch, rendezvous, threads)
        mpirun.start(confined(command) if self._transport.confined else command, environment)
        self._wait_for(self._run_locally(mpirun, None))

    async def postmortem(self, first_lost: int | None) -> Verdict:
        code = None if self._host_lost() else await self._local[0].exits_within(EXIT_SECONDS)
        # mpirun exits with 0 when it loses a daemon; its host knows why.
        if (daemons := self._waits[1:]) and not self._host_lost():
            await asyncio.wait(daemons, timeout=EXIT_SECONDS)
        if lost := self._host_lost():
            return lost
        if code is not None and code < 0:
            return exit_verdict(None, code)
        said, remote = self._log.tail(None, self._began), [end for end in self._ends if end.rank is not None]
        if found := _SIGNAL.search(said):
            return exit_verdict(int(found[1]), -int(found[2]))
        if killed := next((end for end in remote if end.kind == "killed"), None):
            return killed
        if (found := _STATUS.search(said)) and first_lost in (None, int(found[1])):
            return exit_verdict(int(found[1]), int(found[2]))
        # mpirun may have heard first from a rank that aborted because its neighbour was gone.
        if code is None or found or (first_lost is not None and _ABORT in said):
            return exit_verdict(first_lost, None) if first_lost is not None else remote[0]
        return exit_verdict(None, code)

    def _host_lost(self) -> Verdict | None:
        return next((end for end in self._ends if end.kind == "host lost"), None)

    def _read(self, line: str, rendezvous: bytes) -> None:
        if request := daemon_request(line):
            first, arguments = request
            self._wait_for(self._run_remotely(self._hosts[first], rendezvous, arguments))
        else:
            self._log.add_tagged(with_host_names(line, self._hosts))


def make_launcher(
    ranks: Sequence[PlannedRankInfo],
    transport: TransportPlan,
    pool: AgentPool,
    wiring: Wiring | None,
    log: ModelLog,
) -> Launcher:
    """The launcher that `transport` needs. A single rank has no peers, and so needs no mpirun."""
    kind = DirectLauncher if transport.name == "encrypted" or len(ranks) == 1 else MpiLauncher
    return kind(ranks, transport, pool, wiring, log)


def exit_verdict(rank: int | None, code: int | None) -> Verdict:
    if code is None:
        return Verdict(rank, "ended abruptly", "ended")
    hint = ", which is also how the system ends a process when memory runs out" if code == -9 else ""
    return Verdict(rank, describe_exit(code) + hint, "killed" if code < 0 else "ended")


def mpirun_command(
    hosts: Sequence[str],
    pythons: Mapping[str, str],
    wiring: Wiring | None,
    scratch: Path,
    transport: TransportName,
) -> list[str]:
    """The command that starts every rank. `hosts` has an entry for each."""
    btl = "self,sm,tcp" if len(set(hosts)) > 1 else "self,sm"  # without tcp, ranks open no port
    command = [
        os.environ.get(MPIRUN_VARIABLE) or mpi_program("mpirun"),
        *("--output", "tag", "--map-by", ":OVERSUBSCRIBE"),
        *("--bind-to", "none"),  # by default a rank is pinned to one core
        *(_ucx_options() if transport == "ucx" else ["--mca", "pml", "ob1", "--mca", "btl", btl]),
    ]
    if wiring:
        (scratch / "stub").write_text(_STUB)
        command += [
            *("--prtemca", "plm_ssh_agent", f"/bin/sh {scratch}/stub"),
            *("--prtemca", "plm_ssh_no_tree_spawn", "1"),
            *("--prtemca", "plm_ssh_num_concurrent", str(len(hosts) + 1)),
            *("--prtemca", "routed_radix", str(len(hosts) + 1)),  # every daemon talks to mpirun directly
            *("--prtemca", "prte_if_include", wiring.control.subnets),
            *("--mca", "btl_tcp_if_include", wiring.data.subnets, "--mca", "btl_tcp_disable_family", "6"),
            # In pieces, so that on a slow link the ranks' pings get through between them.
            *("--mca", "btl_tcp_rdma_pipeline_frag_size", str(2**19)),
        ]
    parts = []
    for host, ranks in groupby(hosts):
        count = len(list(ranks))
        node = LOCALHOST if host == LOCALHOST else f"exo-node-{hosts.index(host)}"
        rank = python_module("exo_jupyter.rank", python=pythons[host])
        parts += [":", "--host", f"{node}:{count}", "-n", str(count), "--wdir", "/", *rank]
    return command + parts[1:]


def _ucx_options() -> list[str]:
    return [
        *("--mca", "pml", "ucx", "--mca", "btl", "self"),
        # Open MPI would decline UCX where it finds no RDMA device.
        *("--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"),
        *(word for name in ucx_settings() for word in ("-x", name)),
    ]


def ucx_settings() -> list[str]:
    """The names of UCX's own variables that are set on this machine. They hold for every host."""
    return [name for name in os.environ if name.startswith("UCX_")]


def daemon_request(line: str) -> tuple[int, tuple[str, ...]] | None:
    """If `line` is the stub's: the first rank of the host that it is for, and the daemon's arguments."""
    if not line.startswith(_MARK):
        return None
    _, node, *arguments = shlex.split(line.removesuffix(")"))  # for sh and ksh, that code opens a subshell
    found = _NODE.fullmatch(node)
    assert found
    # Unless told to stay, the daemon leaves its reaper's session, where nothing could end it.
    return int(found[1]), ("--leave-session-attached", *(word for word in arguments if word != "--daemonize"))


def with_host_names(line: str, hosts: Sequence[str]) -> str:
    return _NODE.sub(lambda found: hosts[int(found[1])] if int(found[1]) < len(hosts) else found[0], line)
