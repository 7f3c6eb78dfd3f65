"""The transport never shows in a result."""

import sys
from pathlib import Path

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.engines.base import Segment, Shard, TensorShare
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.messages.step import Begin, Exit, Step, StepSegment
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.distributed.pipeline_parallel import PipelineParallelExecutor
from exo_jupyter.rank.distributed.tensor_parallel import TensorParallelEngine, TensorParallelWorker
from exo_jupyter.rank.llm.model_runner import ModelRunner, RankPosition
from exo_jupyter.rank.runtime.vitals import Vitals
from tests.support.caches import GREEDY, assert_close, ids
from tests.support.memory_transport import MemoryTransport
from tests.support.processes import eventually
from tests.support.ranks import in_threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="UCX and the cpu engine need Linux")

PROMPT = ids(100)


def load_engine(folder, layers, share=None):
    return make_engine(
        "cpu", Checkpoint(Path(folder)), Shard(layers, "float32", share=share), lambda *_: None
    )


def pipeline_in_memory(folder, ranks):
    def run(transport):
        layers, last = ranks[transport.rank].layers, transport.rank == len(ranks) - 1
        runner = ModelRunner(
            load_engine(folder, layers), None, RankPosition(transport.rank, layers, last), Vitals(), None
        )
        pipeline = PipelineParallelExecutor(runner, transport)
        if transport.rank:
            return pipeline.follow()
        pipeline.issue(Begin(0, 0))
        pipeline.issue(Step((StepSegment(0, 0, tuple(PROMPT), "logits", tuple(range(len(PROMPT)))),)))
        (outcome,) = eventually(pipeline.poll).outcomes
        pipeline.issue(Exit())
        return outcome.values.floats()

    return run


def tensor_split_in_memory(folder, ranks):
    def run(transport):
        vitals = Vitals()
        collectives = Collectives(transport, vitals)
        own = load_engine(folder, range(4), TensorShare(ranks[transport.rank].portion, collectives))
        if transport.rank:
            return TensorParallelWorker(own, collectives).follow(vitals)
        (logits,) = TensorParallelEngine(own, collectives, vitals).forward(
            [Segment(0, 0, PROMPT, range(len(PROMPT)))]
        )
        collectives.broadcast(Exit())
        return logits

    return run


@pytest.mark.parametrize("strategy", [pytest.param("pipeline", marks=pytest.mark.exhaustive), "tensor"])
@pytest.mark.slow
def test_every_transport_gives_the_same_bits(tiny_folder, strategy):
    options = {"strategy": strategy, "ranks": 2, "threads": 1}
    results = {}
    for transport in ("mpi", "encrypted", "ucx"):
        with exo.load(tiny_folder, transport=transport, **options) as model:
            assert model.transport == transport
            reply = model.generate(PROMPT, max_tokens=20, **GREEDY)
            results[transport] = model.logits(PROMPT), reply.tokens, reply.logprobs
            ranks = model.ranks if strategy == "pipeline" else inner(model).info().ranks
    assert_close(results["mpi"][0], Plain(tiny_folder).extend(PROMPT))
    np.testing.assert_equal(results["encrypted"], results["mpi"])
    np.testing.assert_equal(results["ucx"], results["mpi"])

    group = MemoryTransport.group(2, strategy)
    run = (pipeline_in_memory if strategy == "pipeline" else tensor_split_in_memory)(tiny_folder, ranks)
    np.testing.assert_array_equal(in_threads(run, group)[0], results["mpi"][0])
    in_threads(MemoryTransport.close, group)
