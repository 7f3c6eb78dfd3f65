"""What a rank does once it has joined its peers: load its shard, then serve until it is told to exit."""

import traceback
from pathlib import Path

from exo_jupyter.engines.base import Engine, OnProgress, Peers, Shard, TensorShare
from exo_jupyter.engines.checkpoint import identity
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.errors import Failure, LoadError
from exo_jupyter.protocol.files import read_json
from exo_jupyter.protocol.messages.rank import Assign, Progress, Serve, ShardReady
from exo_jupyter.protocol.messages.step import Exit
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.distributed.executor import SingleRankExecutor
from exo_jupyter.rank.distributed.pipeline_parallel import PipelineParallelExecutor
from exo_jupyter.rank.distributed.tensor_parallel import TensorParallelEngine, TensorParallelWorker
from exo_jupyter.rank.distributed.transports.base import Transport
from exo_jupyter.rank.event_loop import EventLoop
from exo_jupyter.rank.llm.command_stream import CommandStream
from exo_jupyter.rank.llm.handlers import RequestHandlers
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.model_runner import ModelRunner, RankPosition
from exo_jupyter.rank.llm.tokenizer import load_tokenizer
from exo_jupyter.rank.runtime.confinement import network_remedy
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals
from exo_jupyter.text.generation_config import Defaults, read_defaults
from exo_jupyter.text.vocabulary import Vocabulary


def serve(assign: Assign, link: ManagerLink, transport: Transport | None, vitals: Vitals) -> None:
    """Rank 0 runs the event loop, and the others execute its commands. A lone rank has no `transport`."""
    rank, size = (transport.rank, transport.size) if transport else (0, 1)
    collectives = Collectives(transport, vitals) if transport and assign.portion else None
    layers, is_last = range(assign.start, assign.stop), rank == (0 if collectives else size - 1)

    def report(activity: str, done: int, total: int) -> None:
        vitals.progress += 1
        link.send(Progress(activity, done, total))

    with vitals.working():
        checkpoint = Checkpoint(Path(assign.folder), bits=assign.bits, description=assign.description)
        inputs = _load_inputs(checkpoint, assign, report) if rank == 0 else None
        engine = _load_engine(checkpoint, assign, collectives, report)
        told = range(0) if collectives and rank else layers  # in a tensor split, rank 0 speaks for all
        outline = identity.identified_layers(checkpoint, told, is_last, engine.describe, report)
    link.send(vitals.heartbeat())  # so that the first picture of the model shows its real memory
    has_template = bool(inputs and inputs.vocabulary.has_chat_template)
    link.send(ShardReady(weight_bytes=engine.weight_bytes, has_chat_template=has_template, layers=outline))

    if collectives and rank:
        TensorParallelWorker(engine, collectives).follow(vitals)
        return
    engine = TensorParallelEngine(engine, collectives, vitals) if collectives else engine
    runner = ModelRunner(engine, RankPosition(rank, layers, is_last), vitals, link.fetch_hooks)
    pipeline = PipelineParallelExecutor(runner, transport) if transport and not collectives else None
    if inputs:
        whole = link.receive()
        assert isinstance(whole, Serve)
        commands = CommandStream(assign.limits, run_ahead=size == 1 and engine.asynchronous)
        handlers = RequestHandlers(inputs, commands, identity.outline(checkpoint, whole.layers))
        EventLoop(link, pipeline or SingleRankExecutor(runner), commands, handlers, vitals).run()
    elif pipeline:
        pipeline.follow()
    if collectives:
        collectives.broadcast(Exit())


def last_word(error: BaseException) -> Failure:
    """What a rank tells the Manager of the error that ends it."""
    if isinstance(error, LoadError):
        return Failure.of(error)
    return Failure("rank", "".join(traceback.format_exception(error)).rstrip() + network_remedy(error))


def _load_engine(checkpoint: Checkpoint, assign: Assign, peers: Peers | None, report: OnProgress) -> Engine:
    report(f"starting the {assign.engine} engine", 0, 0)
    layers = range(assign.start, assign.stop)
    share = TensorShare(assign.portion, peers) if assign.portion and peers else None
    shard = Shard(layers, assign.dtype, assign.threads, assign.trust_remote_code, share, assign.cache_bits)
    return make_engine(assign.engine, checkpoint, shard, report)


def _load_inputs(checkpoint: Checkpoint, assign: Assign, report: OnProgress) -> InputProcessor:
    report("loading the tokenizer", 0, 0)
    vocabulary, defaults = load_vocabulary(checkpoint, assign.limits.vocab_size, assign.trust_remote_code)
    return InputProcessor(vocabulary, defaults.with_card(assign.sampling), assign.limits.context)


def load_vocabulary(
    checkpoint: Checkpoint, size: int, trust_remote_code: bool
) -> tuple[Vocabulary, Defaults]:
    config, file = checkpoint.written, checkpoint.folder / "generation_config.json"
    tokenizer = load_tokenizer(checkpoint.folder, config["model_type"], trust_remote_code)
    defaults = read_defaults(config, read_json(file) if file.exists() else None, tokenizer.eos_token_id)
    return Vocabulary(tokenizer, size, config["model_type"]), defaults
