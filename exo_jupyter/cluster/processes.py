"""The processes of one job, here and on other hosts, and what can be told from the way that they end."""

import asyncio
import shutil
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from exo_jupyter.agent.programs import prepare_ranks, python_module
from exo_jupyter.agent.scratch import private_directory
from exo_jupyter.cluster.hosts.crew import Crew
from exo_jupyter.cluster.hosts.faults import HostError
from exo_jupyter.cluster.log import Log
from exo_jupyter.cluster.owned import OwnedProcess, describe_exit
from exo_jupyter.cluster.watchdog import Verdict
from exo_jupyter.protocol.agent import Exited, Run
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.plans import PlannedRank

EXIT_SECONDS = 2.0


class Processes(ABC):
    """Whoever makes one must `stop` it.

    Attributes:
        launcher: What is blamed when no rank is.
        scratch: A private folder, which the first local process takes over and removes as it ends.
    """

    launcher = "The launcher"

    def __init__(self, ranks: Sequence[PlannedRank], crew: Crew, log: Log) -> None:
        self._ranks = ranks
        self._hosts = [rank.host for rank in ranks]
        self._crew = crew
        self._log = log
        self.scratch = private_directory()
        self._local: list[OwnedProcess] = []
        self._waits: list[asyncio.Task[None]] = []  # each ends with the process that it waits for
        self._ends: list[Verdict] = []  # in the order in which they came

    @abstractmethod
    def start(self, ticket: bytes) -> None: ...

    @abstractmethod
    async def postmortem(self, first_lost: int | None) -> Verdict:
        """One death brings on all the others. `first_lost` is the rank whose connection closed first."""

    async def end_within(self, seconds: float) -> bool:
        """Whether any part has ended by then."""
        return bool((await asyncio.wait(self._waits, timeout=seconds, return_when="FIRST_COMPLETED"))[0])

    async def stop(self, *, gently: bool) -> None:
        """Ends the local ones. A remote host ends its own when the crew is closed."""
        if gently:
            await asyncio.gather(*(process.exits_within(EXIT_SECONDS) for process in self._local))
        await asyncio.gather(*(process.stop(gently=gently) for process in self._local))
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _wait_for(self, ending: Coroutine[Any, Any, Verdict]) -> None:
        async def note() -> None:
            self._ends.append(await ending)

        self._waits.append(asyncio.create_task(note()))

    async def _run_locally(self, process: OwnedProcess, rank: int | None) -> Verdict:
        return exit_verdict(rank, await process.exits_within(None))

    async def _run_remotely(self, request: Run) -> Verdict:
        first = request.ranks[0]
        link = self._crew.members[self._hosts[first]].link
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
        if request.daemon_arguments is None:
            return verdict
        return Verdict(first, f"lost Open MPI's daemon, which {describe_exit(ended.code)}", verdict.kind)

    def _ranks_on(self, host: str) -> tuple[int, ...]:
        return tuple(rank for rank, each in enumerate(self._hosts) if each == host)


class DirectProcesses(Processes):
    """Every rank is started as it is, under a keeper: here by the Manager, elsewhere by the host's agent."""

    def start(self, ticket: bytes) -> None:
        for host in dict.fromkeys(self._hosts):
            ranks = self._ranks_on(host)
            if host != LOCALHOST:
                self._wait_for(self._run_remotely(Run(ranks, ticket, self._ranks[ranks[0]].threads)))
                continue
            for rank in ranks:
                self._start_here(rank, ticket, private_directory() if self._local else self.scratch)

    async def postmortem(self, first_lost: int | None) -> Verdict:
        """The others outlive a rank, so the first to end is the cause. An agent reports only once."""
        if not self._ends and not await self.end_within(EXIT_SECONDS):
            return exit_verdict(first_lost, None)
        return self._ends[0]

    def _start_here(self, rank: int, ticket: bytes, scratch: Path) -> None:
        process = OwnedProcess(scratch, partial(self._log.add_output, rank=rank))
        self._local.append(process)
        environment = prepare_ranks(scratch, ticket, self._ranks[rank].threads, rank)
        process.start(python_module("exo_jupyter.rank"), environment)
        self._wait_for(self._run_locally(process, rank))


def exit_verdict(rank: int | None, code: int | None) -> Verdict:
    if code is None:
        return Verdict(rank, "ended abruptly")
    hint = ", which is also how the system ends a process when memory runs out" if code == -9 else ""
    return Verdict(rank, describe_exit(code) + hint, "killed" if code < 0 else "ended")
