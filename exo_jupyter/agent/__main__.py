"""A host's agent: answers requests on its standard streams until they close."""

import contextlib
import os
import sys
import traceback

import msgspec

from exo_jupyter.agent import host_report, link_benchmark, remote_job, storage
from exo_jupyter.agent.awake import awake
from exo_jupyter.agent.engine_speed import speed
from exo_jupyter.agent.leases import Leases
from exo_jupyter.agent.lifeline import Lifeline
from exo_jupyter.agent.model_store import ModelStore, hub_cache
from exo_jupyter.agent.mpi_check import try_mpi
from exo_jupyter.protocol.build import build
from exo_jupyter.protocol.errors import ExoError, Failure
from exo_jupyter.protocol.messages import agent as messages
from exo_jupyter.protocol.messages.agent import GREETING, AgentReply, AgentRequest, Data, Digest, Done
from exo_jupyter.protocol.wire import frame


class Agent:
    def __init__(self, lifeline: Lifeline) -> None:
        self._lifeline = lifeline
        self._store: ModelStore
        self._leases = Leases(hub_cache())  # until it exits, and so for as long as its ranks run

    def answer(self, request: AgentRequest) -> AgentReply:
        match request:
            case messages.InspectHost(engines):
                return host_report.inspect(engines)
            case messages.MeasureSpeed():
                return speed(request)
            case messages.TryMpi():
                return try_mpi()
            case messages.Listen():
                return link_benchmark.listen(request)
            case messages.TimeLink():
                return link_benchmark.time_link(request)
            case messages.Tether():
                return self._lifeline.tether(request)
            case messages.TakeStock(manifest, prune):
                self._leases.take(manifest.source, wait=True)
                self._store = ModelStore(manifest, self._lifeline.remote)
                return self._store.stock(prune=prune)
            case messages.ReadFile(file, offset, length):
                return Data(self._store.read(file, offset, length))
            case messages.WriteFile(file, offset, data):
                self._store.write(file, offset, data)
            case messages.Hash(file):
                return Digest(self._store.digest(file))
            case messages.Verify(file, sha256):
                return Digest(self._store.verify(file, sha256))
            case messages.Commit(file, sha256):
                return Digest(self._store.commit(file, sha256))
            case messages.ListStored():
                return storage.list_stored()
            case messages.RemoveStored(name):
                return storage.remove_stored(name)
            case messages.FindDownloads(sources):
                return storage.find_downloads(sources)
            case messages.RunJob():
                return remote_job.run(request, self._lifeline)
        return Done()


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    lifeline = Lifeline(remote="--remote" in sys.argv)
    agent = Agent(lifeline)
    decoder: msgspec.msgpack.Decoder[AgentRequest] = msgspec.msgpack.Decoder(AgentRequest)
    # A remote host cannot be woken for the next request, so it stays awake even while its ranks idle.
    wakefulness = awake() if lifeline.remote else contextlib.nullcontext()
    with wakefulness, contextlib.suppress(EOFError, BrokenPipeError):
        # Only a remote host's build is compared, and finding it reads every source file.
        replies.write(f"\n{GREETING}{build() if lifeline.remote else ''}\n".encode())
        replies.flush()
        while True:
            request = decoder.decode(lifeline.receive())
            try:
                reply = agent.answer(request)
            except ExoError as error:
                reply = Failure.of(error)
            except Exception:
                reply = Failure("load", traceback.format_exc().rstrip())
            replies.write(frame(reply))
            replies.flush()
            if isinstance(request, messages.RunJob):
                break
    os._exit(0)


if __name__ == "__main__":
    main()
