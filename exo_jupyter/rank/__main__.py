"""The life of a rank: greet the Manager, join the group, load a shard, serve, exit."""

import faulthandler
import os
import traceback
from pathlib import Path

import msgspec

from exo_jupyter.engines.checkpoint import identity
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import Failure, LoadError
from exo_jupyter.protocol.messages.agent import TICKET_VARIABLE, TMPDIR_VARIABLE
from exo_jupyter.protocol.messages.rank import Assign, Hello, Progress, Serve, ShardReady, Ticket
from exo_jupyter.protocol.version import VERSION
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.distributed.executor import Executor, SingleRankExecutor
from exo_jupyter.rank.distributed.pipeline_parallel import PipelineParallelExecutor
from exo_jupyter.rank.distributed.tensor_parallel import (
    TensorParallelEngine,
    TensorParallelExecutor,
    TensorParallelWorker,
)
from exo_jupyter.rank.distributed.transports.base import Transport
from exo_jupyter.rank.distributed.transports.joining import Joining
from exo_jupyter.rank.llm.handlers import RequestHandlers
from exo_jupyter.rank.llm.model_runner import ModelRunner, RankPosition
from exo_jupyter.rank.loading import load_engine, load_inputs
from exo_jupyter.rank.runtime.command_stream import CommandStream
from exo_jupyter.rank.runtime.confinement import network_remedy
from exo_jupyter.rank.runtime.event_loop import EventLoop
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals


def main() -> None:
    launcher = os.getppid()
    faulthandler.enable()  # a crash in native code leaves a traceback in the log
    path = Path(os.environ[TICKET_VARIABLE])
    ticket = msgspec.msgpack.decode(path.read_bytes(), type=Ticket)
    vitals, joining = Vitals(), Joining(ticket, path.parent)
    link = ManagerLink(ticket, joining.rank, vitals, launcher)
    try:
        link.send(Hello(joining.size, os.getpid(), VERSION, joining.listen()))
        assign = link.receive()
        assert isinstance(assign, Assign)
        transport = joining.join(assign, vitals)
        # The scratch directory was for joining. MLX keeps compiled code in TMPDIR, and has to execute it.
        os.environ["TMPDIR"] = os.environ[TMPDIR_VARIABLE]
        _serve(assign, link, transport, vitals)
        if transport:
            transport.close()
    except BaseException as error:
        link.send(_last_word(error))
        link.close()
        os._exit(1)  # an ordinary exit would wait in MPI_Finalize for ranks that are waiting for this one
    os._exit(0)


def _serve(assign: Assign, link: ManagerLink, transport: Transport | None, vitals: Vitals) -> None:
    rank, size = (transport.rank, transport.size) if transport else (0, 1)
    collectives = Collectives(transport, vitals) if transport and assign.portion else None
    layers, is_last = range(assign.start, assign.stop), rank == (0 if collectives else size - 1)

    def report(activity: str, done: int, total: int) -> None:
        vitals.progress += 1
        link.send(Progress(activity, done, total))

    with vitals.working():
        checkpoint = Checkpoint(Path(assign.folder), bits=assign.bits, description=assign.description)
        inputs = load_inputs(checkpoint, assign, report) if rank == 0 else None
        engine = load_engine(checkpoint, assign, collectives, report)
        told = range(0) if collectives and rank else layers  # in a tensor split, rank 0 speaks for all
        outline = identity.identified_layers(checkpoint, told, is_last, engine.describe, report)
    link.send(vitals.heartbeat())  # so that the first picture of the model shows its real memory
    has_template = bool(inputs and inputs.vocabulary.has_chat_template)
    link.send(ShardReady(engine.weight_bytes, has_template, outline))

    if collectives and rank:
        TensorParallelWorker(engine, collectives).follow(vitals)
        return
    engine = TensorParallelEngine(engine, collectives, vitals) if collectives else engine
    runner = ModelRunner(engine, RankPosition(rank, layers, is_last), vitals, link.fetch_hooks)
    executor = _executor(runner, transport, collectives)
    if inputs:
        serve = link.receive()
        assert isinstance(serve, Serve)
        commands = CommandStream(assign.limits, run_ahead=size == 1 and engine.asynchronous)
        handlers = RequestHandlers(inputs, commands, identity.outline(checkpoint, serve.layers))
        EventLoop(link, executor, commands, handlers, vitals).run()
    elif isinstance(executor, PipelineParallelExecutor):
        executor.follow()


def _executor(runner: ModelRunner, transport: Transport | None, collectives: Collectives | None) -> Executor:
    if collectives:
        return TensorParallelExecutor(runner, collectives)
    return PipelineParallelExecutor(runner, transport) if transport else SingleRankExecutor(runner)


def _last_word(error: BaseException) -> Failure:
    if isinstance(error, LoadError):
        return Failure.of(error)
    return Failure("rank", "".join(traceback.format_exception(error)).rstrip() + network_remedy(error))


if __name__ == "__main__":
    main()
