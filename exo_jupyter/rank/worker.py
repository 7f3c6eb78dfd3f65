"""What a rank does once it has joined its peers: load its shard, then serve until it is told to exit."""

import gc
import traceback
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from exo_jupyter.engines.base import Engine, OnProgress, Peers, Shard, TensorShare
from exo_jupyter.engines.checkpoint import identity
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.errors import Failure, LoadError
from exo_jupyter.protocol.files import read_json
from exo_jupyter.protocol.messages.rank import AdapterFolder, Assign, Progress, Serve, ShardReady
from exo_jupyter.protocol.messages.step import Exit
from exo_jupyter.rank.adapters import default_tokenizer, load_adapters, read_from
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.distributed.executor import SingleRankExecutor
from exo_jupyter.rank.distributed.pipeline_parallel import PipelineParallelExecutor
from exo_jupyter.rank.distributed.tensor_parallel import TensorParallelEngine, TensorParallelWorker
from exo_jupyter.rank.distributed.transports.base import Transport
from exo_jupyter.rank.event_loop import EventLoop
from exo_jupyter.rank.llm.command_stream import CommandStream
from exo_jupyter.rank.llm.draft_model import load_draft
from exo_jupyter.rank.llm.handlers import RequestHandlers
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.model_runner import ModelRunner, RankPosition
from exo_jupyter.rank.runtime.confinement import network_remedy
from exo_jupyter.rank.runtime.manager_link import ManagerLink
from exo_jupyter.rank.runtime.vitals import Vitals
from exo_jupyter.rank.text_worker.messages import Load
from exo_jupyter.rank.text_worker.process import spawn
from exo_jupyter.rank.text_worker.supervisor import TextWorker
from exo_jupyter.text.decoding import TokenDecoder
from exo_jupyter.text.generation_config import Defaults, read_defaults


def serve(assign: Assign, link: ManagerLink, transport: Transport | None, vitals: Vitals) -> None:
    """Rank 0 runs the event loop, and the others execute its commands. A lone rank has no `transport`."""
    with vitals.working():
        checkpoint = Checkpoint(Path(assign.folder), bits=assign.bits, description=assign.description)
    if transport and transport.rank:
        _serve_shard(assign, checkpoint, link, transport, vitals, None)
        return
    load = tokenizer_of(checkpoint, assign.adapters, assign.limits.vocab_size, assign.trust_remote_code)
    with closing(TextWorker(load, spawn, assign.step_timeout)) as text:  # it loads while the weights do
        vitals.text_worker = lambda: text.pid
        _serve_shard(assign, checkpoint, link, transport, vitals, text)


def _serve_shard(
    assign: Assign,
    checkpoint: Checkpoint,
    link: ManagerLink,
    transport: Transport | None,
    vitals: Vitals,
    text: TextWorker | None,
) -> None:
    rank, size = (transport.rank, transport.size) if transport else (0, 1)
    collectives = Collectives(transport, vitals) if transport and assign.portion else None
    layers, is_last = range(assign.start, assign.stop), rank == (0 if collectives else size - 1)

    def report(activity: str, done: int, total: int) -> None:
        vitals.progress += 1
        link.send(Progress(activity, done, total))
        if text:
            text.check_load()  # a faulty tokenizer need not wait for all the weights

    with vitals.working():
        if text:
            defaults_of(checkpoint, None)  # nor need a faulty generation config
        adapters = {each.name: read_from(each, checkpoint) for each in assign.adapters}
        digests = {} if rank else {name: each.digest for name, each in adapters.items()}
        engine = _load_engine(checkpoint, assign, collectives, report)
        vitals.device_memory = engine.device_memory
        load_adapters(engine, adapters, report)
        told = range(0) if collectives and rank else layers  # in a tensor split, rank 0 speaks for all
        outline = identity.identified_layers(checkpoint, told, is_last, engine.describe, report)
        inputs = _load_inputs(checkpoint, assign, text, vitals, report) if text else None
        draft = load_draft(assign, vitals, report)
    link.send(vitals.heartbeat())  # so that the first picture of the model shows its real memory
    has_template = bool(inputs and inputs.has_chat_template)
    gc.collect()
    gc.freeze()  # what is loaded stays, and looking through it again would hold up a step
    weight_bytes = engine.weight_bytes + (draft.weight_bytes if draft else 0)
    link.send(
        ShardReady(
            weight_bytes=weight_bytes, has_chat_template=has_template, layers=outline, adapters=digests
        )
    )

    if collectives and rank:
        TensorParallelWorker(engine, collectives).follow(vitals)
        return
    engine = TensorParallelEngine(engine, collectives, vitals) if collectives else engine
    runner = ModelRunner(engine, checkpoint, RankPosition(rank, layers, is_last), vitals, link.fetch_hooks)
    pipeline = PipelineParallelExecutor(runner, transport) if transport and not collectives else None
    if inputs and text:
        whole = link.receive()
        assert isinstance(whole, Serve)
        facts, run_ahead = [layer.facts for layer in whole.layers], size == 1 and engine.asynchronous
        commands = CommandStream(assign.limits, facts, link.tell_of_attempt, run_ahead=run_ahead)
        handlers = RequestHandlers(
            inputs, commands, checkpoint, whole.layers, whole.provenance, draft, assign.adapters
        )
        executor = pipeline or SingleRankExecutor(runner, run_ahead=run_ahead)
        EventLoop(link, executor, commands, handlers, vitals, text).run()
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


def _watched(decoder: TokenDecoder, vitals: Vitals) -> TokenDecoder:
    """A model's own decoder may hang, which must count as this rank's stall."""

    def decode(ids: Sequence[int]) -> str:
        with vitals.working():
            return decoder.decode(ids)

    return TokenDecoder(decode, decoder.entry, decoder.known, decoder.size)


def _load_inputs(
    checkpoint: Checkpoint, assign: Assign, text: TextWorker, vitals: Vitals, report: OnProgress
) -> InputProcessor:
    report("loading the tokenizer", 0, 0)
    loaded, size = text.wait_until_loaded(), assign.limits.vocab_size
    if loaded.table:
        decoder = TokenDecoder.of(loaded.table, size)
    else:
        from exo_jupyter.rank.text_worker.jobs import load_vocabulary  # with all that renders templates

        decoder = _watched(load_vocabulary(text.load), vitals)
    defaults = defaults_of(checkpoint, loaded.end_token).with_card(assign.sampling)
    return InputProcessor(
        text, decoder, defaults, assign.limits.context, loaded.answer_ends, loaded.has_chat_template
    )


def tokenizer_of(
    checkpoint: Checkpoint, adapters: Sequence[AdapterFolder], size: int, trust_remote_code: bool
) -> Load:
    tuned, model_type = default_tokenizer(adapters, checkpoint), checkpoint.written["model_type"]
    return Load(str(checkpoint.folder), model_type, size, trust_remote_code, str(tuned) if tuned else None)


def defaults_of(checkpoint: Checkpoint, tokenizer_end: int | None) -> Defaults:
    file = checkpoint.folder / "generation_config.json"
    return read_defaults(checkpoint.written, read_json(file) if file.exists() else None, tokenizer_end)
