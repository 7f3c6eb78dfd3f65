"""The processes of a job on the `mpi` or `ucx` transport: mpirun here, and a daemon on each other host."""

import asyncio
import re
import time
from collections.abc import Sequence

from exo_jupyter.agent.programs import confined, prepare_ranks
from exo_jupyter.cluster.hosts.crew import Crew, Wiring
from exo_jupyter.cluster.launcher import daemon_request, mpirun_command, with_host_names
from exo_jupyter.cluster.log import Log
from exo_jupyter.cluster.owned import OwnedProcess
from exo_jupyter.cluster.processes import EXIT_SECONDS, Processes, exit_verdict
from exo_jupyter.cluster.watchdog import Verdict
from exo_jupyter.protocol.agent import Run
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.plans import PlannedRank
from exo_jupyter.protocol.transports import TransportPlan

_SIGNAL = re.compile(r"process rank (\d+) with PID.*?exited on\s+signal (\d+)", re.DOTALL)
_STATUS = re.compile(r"Process name: \[\S+,(\d+)\]\s+Exit code:\s+(\d+)")
_ABORT = "due to process rank"


class MpiProcesses(Processes):
    launcher = "mpirun"

    def __init__(
        self,
        ranks: Sequence[PlannedRank],
        crew: Crew,
        log: Log,
        transport: TransportPlan,
        wiring: Wiring | None,
    ) -> None:
        super().__init__(ranks, crew, log)
        self._transport, self._wiring = transport, wiring
        self._began = time.time()

    def start(self, ticket: bytes) -> None:
        scratch = self.scratch
        mpirun = OwnedProcess(scratch, lambda line: self._read(line, ticket))
        self._local.append(mpirun)
        pythons = {host: self._crew.members[host].report.python for host in self._hosts}
        command = mpirun_command(self._hosts, pythons, self._wiring, scratch, self._transport.name)
        threads = next((rank.threads for rank in self._ranks if rank.host == LOCALHOST), 1)
        environment = prepare_ranks(scratch, ticket, threads)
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

    def _read(self, line: str, ticket: bytes) -> None:
        if request := daemon_request(line):
            first, arguments = request
            run = Run(self._ranks_on(self._hosts[first]), ticket, self._ranks[first].threads, arguments)
            self._wait_for(self._run_remotely(run))
        else:
            self._log.add_tagged(with_host_names(line, self._hosts))
