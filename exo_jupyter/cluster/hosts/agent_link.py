"""Talks to one host's agent: over ssh, through Slurm, or as a child process on this machine."""

import asyncio
import contextlib
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TypeVar

import msgspec

from exo_jupyter.agent.programs import python_module
from exo_jupyter.cluster.hosts import slurm, ssh
from exo_jupyter.cluster.hosts.errors import HostError, RefusedError, update_advice
from exo_jupyter.cluster.process_tree import ProcessTree, describe_exit
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.errors import Failure
from exo_jupyter.protocol.hosts import Host, is_local
from exo_jupyter.protocol.messages.agent import GREETING, AgentReply, AgentRequest
from exo_jupyter.protocol.timeouts import ANSWER_SECONDS, timeouts
from exo_jupyter.protocol.wire import FRAME_HEADER, frame, receive_frame

_BUFFER_BYTES = 2**22
_KILLED_FIX = "Try again. If nobody ended it, memory may have run out: unload models or close programs."

Expected = TypeVar("Expected")
_decoder: msgspec.msgpack.Decoder[AgentReply] = msgspec.msgpack.Decoder(AgentReply)


class AgentLink:
    """Starts a host's agent, and asks it one thing at a time.

    Whoever makes one must `close` it. The agent also ends when this process does, as its input closes.

    Attributes:
        on_line: Receives what ssh or srun, the agent and the agent's processes write to stderr.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.on_line: Callable[[str], None] = lambda line: None
        self._said: deque[str] = deque(maxlen=30)
        self._greeted = False
        self._process = ProcessTree(self._note)  # ssh, the Slurm tunnel, or this machine's agent
        self._writer: asyncio.StreamWriter | None = None
        self._next_beat: asyncio.TimerHandle | None = None
        self._turn = asyncio.Lock()

    async def open(self, environment: Mapping[str, str] | None = None) -> None:
        """Start the agent. Raises HostError, also if the host runs other code than this machine does."""
        address = self.host.address
        if is_local(self.host):
            command = python_module("exo_jupyter.agent")
        else:
            command = (slurm if self.host.slurm_job else ssh).agent_command(self.host)
        ours, theirs = socket.socketpair()
        with theirs:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=_BUFFER_BYTES)
            try:
                self._process.start(command, environment, stream=theirs.fileno())
            except FileNotFoundError:
                if command[0] == sys.executable:
                    problem = f"Jupyter's Python, {sys.executable}, is gone"
                    raise HostError(address, problem, "Restart Jupyter.", "Python") from None
                raise HostError(address, "this machine has no ssh", "Install OpenSSH's client.") from None
        if not is_local(self.host):
            self._keep_alive()
        async with self._explained(ANSWER_SECONDS + (slurm.START_SECONDS if self.host.slurm_job else 0)):
            await self._reader.readuntil(GREETING.encode())
            found = (await self._reader.readline()).decode(errors="replace").strip()
        self._greeted = True
        self._said.clear()  # a banner or a log-in script explains nothing that happens later
        if not is_local(self.host) and found != build():
            problem = f"it has exo-jupyter {found[:40]}, and this machine has {build()}"
            fix = f"{update_advice(self.host)} If you updated this machine, restart Jupyter first."
            raise HostError(address, problem, fix, "versions")

    async def ask(
        self, request: AgentRequest, expected: type[Expected], seconds: float | None = ANSWER_SECONDS
    ) -> Expected:
        """The agent's answer. Raises HostError if the host is lost, and RefusedError if it refuses."""
        assert self._writer
        async with self._turn, self._explained(seconds):
            self._writer.write(frame(request))
            await self._writer.drain()
            reply = _decoder.decode(await receive_frame(self._reader))
        if isinstance(reply, Failure):
            raise RefusedError(self.host.address, reply.message)
        assert isinstance(reply, expected)
        return reply

    async def close(self, patience: float = 0.0) -> None:
        """Give the agent `patience` seconds to end what it runs, and to confirm that by exiting."""
        if self.host.slurm_job:
            patience = max(patience, slurm.STOP_SECONDS)
        if self._next_beat:
            self._next_beat.cancel()
        try:
            if self._writer and self._process.running and patience:
                with contextlib.suppress(OSError):
                    self._writer.write_eof()
                await self._process.exits_within(patience)
        finally:
            if self._writer:
                self._writer.transport.abort()
            await self._process.stop()  # with srun, a ProxyCommand or a measurement

    def _keep_alive(self) -> None:
        assert self._writer
        if not self._writer.is_closing():
            self._writer.write(FRAME_HEADER.pack(0))
            self._next_beat = asyncio.get_running_loop().call_later(timeouts().keep_alive, self._keep_alive)

    def _note(self, line: str) -> None:
        self._said.append(line)
        self.on_line(line)

    @contextlib.asynccontextmanager
    async def _explained(self, seconds: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            problem = f"it did not answer within {seconds:.0f} s"
            raise HostError(
                self.host.address, problem, "Check that it is not frozen or overloaded."
            ) from None
        except (EOFError, ConnectionError, asyncio.LimitOverrunError):
            raise self._explain(await self._process.exits_within(0.5)) from None

    def _explain(self, code: int | None) -> HostError:
        """Why the conversation ended. `code` is how the process on this machine did."""
        address = self.host.address
        killed = code is not None and code < 0
        if is_local(self.host):
            problem = (
                f"exo-jupyter's agent process {'stopped answering' if code is None else describe_exit(code)}"
            )
            if killed or not self._said:
                return HostError(address, problem, _KILLED_FIX, "Python")
            fix = f"Install exo-jupyter again with `{sys.executable} -m pip`, and restart Jupyter."
            return HostError(address, f"{problem} ({self._said[-1][:300]})", fix, "Python")
        if code is not None and killed:
            return HostError(address, f"this machine's connection to it {describe_exit(code)}", _KILLED_FIX)
        if self.host.slurm_job:
            return slurm.explain(self.host, "\n".join(self._said))
        if self._greeted and not self._said:  # so the log-in works, and ssh saw nothing wrong
            return HostError(
                address, "exo-jupyter's agent process there ended abruptly", _KILLED_FIX, "Python"
            )
        return ssh.explain(self.host, "\n".join(self._said))
